"""score_mod and mask_mod, as the kernels' hooks."""

import dataclasses
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import flash_attn_func as fa
from flash_attn_func._backends.triton import configs, target

from ...support import dtypes, hidden_pairs
from ...support.cases import Case, offsets_of
from ...support.compare import check, curvatures, gradients, tangents
from ...support.programs import ProgramCase, program_cases, stacks, transformed
from .test_kernels import assert_like_tiled, attention, launches, planned, small


def _with_large_tiles(device, size):
    """The interpreter's time goes by the tile, whatever its size."""
    if device != "cpu":
        return nullcontext()
    tiles = [configs.Config(size, size, 4, 1)]
    return mock.patch.multiple(configs, candidates=lambda *_: tiles, survey_block=lambda _: size)


def test_random_programs_under_random_transforms(device):
    sizes = {"max_length": 40, "max_batch": 2} if device == "cpu" else {"max_length": 400}

    @settings(max_examples=max(5, settings().max_examples // 8))
    @given(program_cases(dtypes=(torch.float32,), device=device, **sizes), stacks(2))
    def agrees(case, stack):
        options = {n: x for n, x in case.case.options.items() if n != "deterministic"}
        case = dataclasses.replace(case, case=dataclasses.replace(case.case, options=options))
        check(case, transformed(stack), "triton")

    agrees()


def test_random_steps_in_every_dtype(device):
    @settings(max_examples=max(3, settings().max_examples // 20))
    @given(dtypes.typed_steps())
    def agrees(drawn):
        dtypes.assert_torchs_values(drawn, "triton", device=device)

    agrees()


@pytest.mark.parametrize("name", dtypes.MASKS)
def test_a_mask_that_float32_would_get_wrong(name, device):
    with _with_large_tiles(device, 128):
        dtypes.assert_torchs_mask(name, "triton", device)


def test_derivatives_in_captures_of_each_dtype(device):
    dtypes.assert_derivatives_in_captures_of_each_dtype("triton", device)
    dtypes.assert_a_gradient_beyond_float32("triton", device)


_DISTANCE = "-", "i", "j"
# A load for each pair, query, key and head, and one of a single number.
_LOADS = "add", ("table", "h", _DISTANCE), ("mul", ("vector", "i"), ("table", "b", "j"))
_SCORE = "add", ("mul", "score", ("add", "gain", ("vector", "h"))), ("mul", _LOADS, "score")
_MASK = "|", ("<", ("|.|", _DISTANCE), ("+", 5, "h")), ("==", ("ids", "j"), "b")
_CROWDED = {
    "dense": {
        "options": {"softcap": 1.5, "dropout_p": 0.1, "return_lse": True, "window_size": (30, 9)},
        "extras": {"slopes": 1, "mask": ("float", (False, True, True, True)), "learnable": True},
        "batch": 2,
        "lengths_q": (12,),
        "lengths_k": (15,),
    },
    "packed": {
        "options": {"return_lse": True},
        "extras": {"trailing": 3},
        "batch": 3,
        "heads": 1,
        "lengths_q": (7, 0, 12),
        "lengths_k": (2, 4, 20),
    },
}


@pytest.mark.parametrize(("name", "derivative"), [("dense", curvatures), ("packed", gradients)])
def test_a_program_among_many_options(device, name, derivative):
    fields = {"heads": 2, "kv_heads": 1, "dim": 8, "v_dim": 8} | _CROWDED[name]
    case = Case(0, torch.float32, device, packing="", strides="heads first", **fields)
    check(ProgramCase(case, _SCORE, _MASK, hides_by_score=("==", "i", 3)), derivative, "triton")


@pytest.mark.parametrize("way", hidden_pairs.WAYS_TO_HIDE)
def test_hidden_pairs_do_not_matter(device, way):
    with _with_large_tiles(device, 128):
        hidden_pairs.assert_hidden_pairs_do_not_matter("triton", way, device=device)


def test_a_long_sum_is_accurate(device):
    with _with_large_tiles(device, 256):
        hidden_pairs.assert_a_long_sum_is_accurate("triton", 1024, device)


def test_rows_without_a_key_give_zeros(device):
    with _with_large_tiles(device, 128):
        hidden_pairs.assert_rows_without_a_key_give_zeros("triton", device=device)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # a GPU's assert would end the process
@pytest.mark.parametrize("name", hidden_pairs.BAD_AT_ONE_PAIR)
def test_a_bad_index_is_an_error(device, name):
    with _with_large_tiles(device, 128):
        hidden_pairs.assert_bad_index_is_an_error("triton", name)


@pytest.mark.parametrize("derivative", [gradients, tangents, curvatures])
def test_only_a_captured_tensor_moves(device, derivative):
    q, k, v = small(device, 5, 9)
    is_near = torch.arange(9, device=device) % 3 != 1

    def biased(table, **options):
        def score_mod(s, b, h, i, j):
            return torch.where(is_near[j], s * table[1:, ::2][h, i - j], s)

        return fa.flash_attn_func(q, k, v, score_mod=score_mod, **options)

    assert_like_tiled(derivative, (torch.randn(3, 18, device=device),), function=biased)


@pytest.mark.parametrize("number", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_huge_scores_keeps_its_total(device, number):
    def score_mod(s, b, h, i, j):
        return torch.where(j < i, s, number)

    assert_like_tiled(gradients, small(device, 5, 9), score_mod=score_mod)


@pytest.mark.parametrize("is_packed", [False, True])
def test_tiles_that_mask_mod_hides_are_skipped(device, is_packed):
    side = configs.survey_block(target.of(torch.device(device)).architecture)
    side *= 1 if device == "cpu" else 2  # the largest tile
    options = {"mask_mod": lambda b, h, i, j: i // side == j // side}
    tensors = small(device, 3 * side, heads=1)
    if is_packed:
        tensors = [torch.cat([x[0, :5], x[0]]) for x in tensors]
        offsets = offsets_of((5, 3 * side)).to(device)
        options |= {"function": fa.flash_attn_varlen_func, "cu_seqlens_q": offsets}
        options |= {"cu_seqlens_k": offsets, "max_seqlen_q": 3 * side, "max_seqlen_k": 3 * side}
    with launches() as log:
        assert_like_tiled(gradients, tensors, **options)
    sweeps = [arguments for name, arguments in log if name in ("forward", "pullback")]
    assert len(sweeps) == 3
    for arguments in sweeps:
        assert planned(arguments["tiling"]) == (3 * side * side, is_packed)


def test_a_captured_gradient_is_declined_when_it_must_be_deterministic(device):
    tensors, gain = small(device, 5, heads=1), torch.ones((), device=device)

    def scaled(q, k, v, gain=gain, **options):
        return fa.flash_attn_func(q, k, v, score_mod=lambda s, b, h, i, j: s * gain, **options)

    assert_like_tiled(gradients, tensors, function=scaled, deterministic=True)
    with pytest.raises(RuntimeError, match="atomics"):
        gradients(attention("triton", scaled, deterministic=True), (*tensors, gain))
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="atomics"):
            gradients(attention("triton", scaled), (*tensors, gain))
    finally:
        torch.use_deterministic_algorithms(False)
