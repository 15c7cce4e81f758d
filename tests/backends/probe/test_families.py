"""A proof is looked up by a call's family, which must settle all that its probe depends on."""

import itertools
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import probe
from flash_attn_func._backends.probe.recipe import family_of, recipes
from flash_attn_func._interface.arguments import dense_request, packed_request
from flash_attn_func._problem import Options

from ...simulators import aten_flash_kernels, simulated_gpu
from ...support.cases import offsets_of
from ...support.probing import halves, planted

WINDOWS = (-1, -1), (-1, 0), (2, 0), (40, 0), (1, 2), (-1, 40)
LENGTHS = (1, 1), (1, 9), (6, 6), (7, 7), (5, 9), (4, 11), (9, 5)


def dense_calls():
    for lengths, window, offset in itertools.product(LENGTHS, WINDOWS, (None, -3, 0, 2, 4, 8, 20)):
        yield dense_request(*halves(*lengths), window_size=window, q_offset=offset)
    for scale, softcap, dropout_p in itertools.product((None, -1, 0, 1, 2), (0, 1, 2), (0, 0.1)):
        yield dense_request(*halves(6), softmax_scale=scale, softcap=softcap, dropout_p=dropout_p)
    yield dense_request(*halves(6), deterministic=True)


def calls_with_other_operands():
    for batch, (heads, kv_heads) in itertools.product((1, 2, 3), ((1, 1), (2, 1), (2, 2), (4, 2))):
        q, k = torch.empty(batch, 6, heads, 8), torch.empty(batch, 7, kv_heads, 8)
        heads_first = k.transpose(1, 2).contiguous().transpose(1, 2)
        for v in (k, heads_first, k[:1].expand_as(k), k[..., :4]):
            yield dense_request(q, k, v)
        for shape, dtype in itertools.product(((7,), (6, 1), (6, 7)), (torch.bool, torch.float32)):
            mask = torch.ones(shape, dtype=dtype)
            yield dense_request(q, k, k, attn_mask=mask)
            yield dense_request(q, k, k, attn_mask=mask.expand(batch, heads, 6, 7))


def packed_calls():
    q, cu_q, cu_k = torch.empty(8, 2, 8), offsets_of([4, 4]), offsets_of([4, 4])
    for keys, longest in itertools.product((cu_q, cu_k), (1, 4, 8)):
        yield packed_request(q, q, q, cu_q, keys, longest, 8)
    for page, table in itertools.product((4, 8, 256, 512), ([[0], [1]], [[0, 1], [1, 0]])):
        pool = torch.empty(2, page, 2, 8)
        yield packed_request(q, pool, pool, cu_q, cu_k, 4, 4, block_table=table)


@pytest.mark.parametrize("calls", [dense_calls, calls_with_other_operands, packed_calls])
def test_a_family_has_one_set_of_recipes(calls):
    problems, found = [request.problem for request in calls()], {}
    for problem in problems:
        assert found.setdefault(family_of(problem), recipes(problem)) == recipes(problem)
    assert len(found) < len(problems)


def test_every_option_that_a_recipe_keeps_parts_families():
    problem = dense_request(*halves(6)).problem
    for name in Options._fields:
        changed = problem.with_options(**{name: 1})
        assert family_of(changed) != family_of(problem) or recipes(changed) == recipes(problem)


def test_a_pass_that_returns_earlier_terms_has_a_family_of_its_own():
    forward = dense_request(*halves(6)).problem
    tangent = forward._replace(inputs=forward.inputs * 2)
    assert family_of(tangent._replace(earlier_terms=(0,))) != family_of(tangent)


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("error", [0.0, 1.0])
def test_a_new_length_finds_its_verdict_without_a_recipe(error):
    with (
        planted(aten_flash_kernels, "forward", lambda out, *rest: (out + error, *rest)),
        simulated_gpu("aten_flash") as launches,
        mock.patch.object(probe, "recipes", wraps=recipes) as found,
    ):
        for keys in range(5, 12):
            fa.flash_attn_func(*halves(1, keys), causal=True, softmax_scale=1 / keys)
    assert found.call_count == 1
    assert len(launches) == (1 if error else 8)
