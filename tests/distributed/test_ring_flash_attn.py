"""The ring-flash-attn package on two ranks, over `patch_flash_attn`, against one process."""

import importlib
import sys
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flash_attn_func as fa

from ..support.compare import assert_accurate
from .ranks import on_ranks

pytestmark = pytest.mark.torchscript  # which that package needs

LENGTH, BOUNDS = 24, (0, 8, 24)


@cache
def ring_package():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flash_attn_2_cuda", None)
        # Its adapter for transformers imports a name that transformers 5 does not have there.
        patch.setitem(sys.modules, "ring_flash_attn.adapters", mock.Mock())
        with fa.patch_flash_attn():
            return importlib.import_module("ring_flash_attn")


def own_tokens(kind, bounds):
    rank, pieces = dist.get_rank(), []
    for tokens in torch.arange(LENGTH).tensor_split(bounds[1:-1]):
        quarters = tokens.chunk(4)
        shares = {
            "ring": [tokens.chunk(2)[rank]],
            "zigzag_ring": [quarters[rank], quarters[3 - rank]],
            "stripe": [tokens[rank::2]],
        }
        pieces += shares[kind]
    return torch.cat(pieces)


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "causal", "packed"),
    [
        ("ring", False, False),
        ("ring", True, False),
        ("zigzag_ring", True, False),
        ("stripe", True, False),
        ("ring", True, True),
        ("zigzag_ring", True, True),
    ],
)
def test_matches_one_process(kind, causal, packed):
    name = "flash_attn_varlen_func" if packed else "flash_attn_func"
    lead, axis = ((), 0) if packed else ((2,), 1)
    q, k, v, dout = (torch.randn(*lead, LENGTH, heads, 8).bfloat16() for heads in (4, 2, 2, 4))
    offsets = torch.tensor(BOUNDS, dtype=torch.int32)
    tokens = own_tokens(kind, BOUNDS if packed else (0, LENGTH))

    def with_gradients(function, tensors, lengths):
        *leaves, cotangent = (x.detach().requires_grad_() for x in tensors)
        out = function(*leaves, *(lengths if packed else ()), causal=causal)
        return out, *torch.autograd.grad(out, leaves, cotangent)

    def one_process(dtype):
        tensors = [x.to(dtype) for x in (q, k, v, dout)]
        results = with_gradients(getattr(fa.reference, name), tensors, (offsets, offsets, 16, 16))
        return [x.index_select(axis, tokens) for x in results]

    shards = [x.index_select(axis, tokens) for x in (q, k, v, dout)]
    actual = with_gradients(getattr(ring_package(), f"{kind}_{name}"), shards, (offsets // 2, 8))
    for results in zip(actual, one_process(torch.float64), one_process(q.dtype), strict=True):
        assert_accurate(*results)
