"""Paged keys are read where they lie, or else gathered."""

import pytest
import torch

import flash_attn_func as fa

from ...support.cases import Case
from ...support.compare import assert_accurate, check, outputs
from .terms import outputs_and_tangents, separate_tangents
from .test_kernels import launches


def paged(device, dtype, dim, page_size, longest=37, **options):
    return Case(
        seed=0, dtype=dtype, device=device, packing="", strides="heads first",
        batch=3, heads=2, kv_heads=1, dim=dim, v_dim=dim,
        lengths_q=(1, 2, 5), lengths_k=(3, 0, longest),
        options=options, extras={"trailing": 3, "page_size": page_size},
    )  # fmt: skip


# Named, since a test's arguments are pickled for its process.
def scaled_by_position(s, b, h, i, j):
    return s * (b + j % 3)


def with_holes(b, h, i, j):
    return j % 3 != i


def in_place(log):
    """The kernels that were given a table."""
    return [name for name, given in log if "pages" in given and given["pages"].table is not None]


@pytest.mark.parametrize(
    ("page_size", "options"),
    [
        (1, {"window_size": (20, 0)}),
        (5, {"score_mod": scaled_by_position}),
        (64, {"return_lse": True}),
    ],
)
def test_pages_of_any_size(device, page_size, options):
    case = paged(device, torch.float32, 8, page_size, **options)
    with torch.no_grad(), launches() as log:  # pages are copied for a call that may be recorded
        check(case, separate_tangents, "triton")
    assert set(in_place(log)) == {"forward", "tangent"}


def test_a_fused_tangent_reads_pages_in_place(device):
    with torch.no_grad(), launches() as log:
        check(paged(device, torch.float16, 8, 5), outputs_and_tangents, "triton")
    assert in_place(log) == ["fused_tangent"]


@pytest.mark.parametrize(
    ("dim", "options"),
    [(5, {}), (8, {"dropout_p": 0.2}), (8, {"mask_mod": with_holes})],
)
def test_pages_that_it_cannot_read_are_gathered(device, dim, options):
    with launches() as log:
        check(paged(device, torch.float32, dim, 4, longest=9, **options), outputs, "triton")
    assert log
    assert not in_place(log)


def test_a_step_of_decoding_reads_only_the_slots_in_use(device):
    q = torch.randn(2, 1, 4, 8, device=device)
    k, v = torch.randn(2, 2, 21, 2, 8, device=device)
    table, lengths = torch.tensor([[5, 0, 3], [2, 4, 1]], device=device), (16, 3)
    pools = torch.full((2, 6, 7, 2, 8), torch.nan, device=device)
    for row, length in enumerate(lengths):
        key = torch.arange(length, device=device)
        pools[:, table[row, key // 7], key % 7] = torch.stack([k[row, key], v[row, key]])
    with fa.use_backend("triton"), launches() as log:
        out = fa.flash_attn_with_kvcache(
            q, *pools, cache_seqlens=torch.tensor(lengths, device=device), block_table=table
        )
    assert in_place(log) == ["forward"]
    for row, length in enumerate(lengths):
        exact = (x[row : row + 1, :length].double() for x in (q, k, v))
        assert_accurate(out[row : row + 1], fa.reference.flash_attn_func(*exact))
