"""Paged keys are read where they lie, with the results of the same keys gathered."""

import pytest
import torch
from torch.testing import assert_close

from flash_attn_func._backends import native_cpu, selection
from flash_attn_func._backends.paging import run_gathered
from flash_attn_func._problem import Inputs, Layout, Options, Outputs, Problem

from ...support.cases import offsets_of, restride
from ...support.tools import randn

pytestmark = pytest.mark.usefixtures("at_each_width", "on_native_cpu")

QUERIES, KEYS = (3, 1, 70, 2, 20), (150, 150, 131, 0, 5)


def paged(page_size, terms=1, samples=(), dim=16, dtype=torch.float64, strides="", **options):
    """The first two sequences share only their first page. What no sequence uses is poison."""
    pages = max(KEYS) // page_size + 2
    blocks = len(KEYS) * pages
    table = torch.randperm(blocks, dtype=torch.int32).view(1, len(KEYS), pages)
    table[0, 1, 0] = table[0, 0, 0]
    is_used = torch.zeros(blocks, page_size, 1, 1, dtype=torch.bool)
    for row, length in zip(table[0], KEYS, strict=True):
        key = torch.arange(length)
        is_used[row[key // page_size], key % page_size] = True
        row[-(-length // page_size) :] = 2**31 - 1

    def pool():
        values = randn(*[1] * len(samples), blocks, page_size, 2, dim, dtype=dtype)
        return restride(values.where(is_used, torch.nan), strides)

    def for_each_sample(tensor):
        return tensor.expand(*samples, *tensor.shape)

    inputs = [
        Inputs(randn(*samples, 1, sum(QUERIES), 4, dim, dtype=dtype), pool(), pool())
        for _ in range(terms)
    ]
    layout = Layout(
        cu_seqlens_q=for_each_sample(offsets_of(QUERIES)[None]),
        cu_seqlens_k=for_each_sample(offsets_of(KEYS)[None]),
        block_table=for_each_sample(table),
        seeds=for_each_sample(torch.tensor([7])) if "dropout_p" in options else None,
    )
    return Problem(tuple(inputs), layout, Options(max(QUERIES), max(KEYS), **options))


def assert_like_gathered(problem):
    assert native_cpu.BACKEND.declines(problem) is None
    results = native_cpu.run_native(problem)
    assert not any(result.isnan().any() for result in results.values())
    assert_close(results, run_gathered(problem, native_cpu.run_native), atol=0, rtol=0)


@pytest.mark.parametrize("terms", [1, 2, 4])
@pytest.mark.parametrize("page_size", [1, 5, 16, 100, 256])
def test_page_sizes(page_size, terms):
    assert_like_gathered(paged(page_size, terms))


@pytest.mark.parametrize("strides", ["heads first", "last stride", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pools_of_any_layout(dtype, strides):
    assert_like_gathered(paged(12, dim=19, dtype=dtype, strides=strides))


@pytest.mark.parametrize(
    "options", [{"window_left": 40, "window_right": 0}, {"dropout_p": 0.3, "softcap": 2.0}]
)
def test_options(options):
    assert_like_gathered(paged(16, terms=2, **options))


def test_samples_with_one_pool_and_tables_that_begin_alike():
    problem = paged(16, samples=(3,))
    table = problem.layout.block_table.clone()
    table[1, 0, 0, 1:4] = table[1, 0, 1, 1:4]
    assert_like_gathered(problem)
    assert_like_gathered(problem._replace(layout=problem.layout._replace(block_table=table)))


def test_samples_with_a_pool_each():
    problem = paged(16, samples=(2,))
    k, v = (torch.cat([pool, -pool]) for pool in (problem.k, problem.v))
    assert_like_gathered(problem.with_inputs(k=k, v=v))


def test_only_gradients_of_the_pools_need_the_pages_gathered():
    problem = paged(16)
    problem = problem._replace(cotangents=(Outputs(out=torch.randn_like(problem.q)),))
    assert_like_gathered(problem._replace(needs=frozenset("q")))
    of_pools = problem._replace(needs=frozenset("qkv"))
    assert native_cpu.BACKEND.declines(of_pools) == "it does not add gradients into pages"
    assert selection.why_not("native_cpu", of_pools) is None
    with pytest.raises(ValueError, match="do not fit together"):
        native_cpu.run_native(of_pools)


def test_pools_and_tables_that_do_not_fit_are_an_error():
    problem = paged(16)
    short_table = problem.layout._replace(block_table=problem.layout.block_table[:, :3])
    for unfit in (problem.with_inputs(v=problem.v[:9]), problem._replace(layout=short_table)):
        with pytest.raises(ValueError, match="do not fit together"):
            native_cpu.run_native(unfit)
