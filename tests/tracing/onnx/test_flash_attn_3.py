"""FlashAttention-3's own options give the eager result in onnxruntime, at other sizes."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from flash_attn_func import flash_attn_3_interface as fa3

from ...support.cases import offsets_of
from .exporting import EXPORTS_EVERYTHING, exported

AXES = {
    "q": {0: "batch", 1: "queries"},
    "cache": {0: "batch", 1: "keys"},
    "used": {0: "batch"},
    "packed": {0: "total"},
    "offsets": {0: "bounds"},
}


def inputs(queries, lengths):
    batch = len(lengths)
    return {
        "q": torch.randn(batch, queries, 2, 4),
        "cache": torch.randn(batch, max(lengths) + 1, 2, 4),
        "used": torch.tensor(lengths, dtype=torch.int32) - 1,
        "packed": torch.randn(sum(lengths), 2, 4),
        "offsets": offsets_of(lengths),
    }


def _varlen(x, **options):
    operands = x.packed, x.packed.cos(), x.packed.sin()
    return fa3.flash_attn_varlen_func(*operands, x.offsets, x.offsets, 16, 16, **options)


def _cached(x, **options):
    return fa3.flash_attn_with_kvcache(x.q, x.cache, x.cache.sin(), cache_seqlens=x.used, **options)


CALLS = {
    "seqused": lambda x: _varlen(x, seqused_q=x.used, seqused_k=x.used // 2, causal=True),
    "dense chunks": lambda x: fa3.flash_attn_func(x.cache, x.q, x.q.cos(), attention_chunk=3),
    "packed chunks": lambda x: _varlen(x, attention_chunk=3),
    "chunks of a cache": lambda x: _cached(x, attention_chunk=3, causal=True),
    "qv and left padding": lambda x: _cached(x, qv=x.q.cos(), cache_leftpad=x.used // 2),
    "combine": lambda x: fa3.flash_attn_combine(
        torch.stack([x.q, x.q.cos()]), torch.stack([x.q[..., 0], x.q[..., 1]])
    )[0],
}
WITH_DYNAMO = CALLS if EXPORTS_EVERYTHING else []


def result_of(name, tensors):
    return [CALLS[name](SimpleNamespace(**tensors))]


@pytest.mark.parametrize(
    ("exporter", "name"), [*product(["torchscript"], CALLS), *product(["dynamo"], WITH_DYNAMO)]
)
def test_like_an_eager_call(exporter, name):
    run = exported(exporter, partial(result_of, name), inputs(3, [4, 6]), AXES)
    for tensors in (inputs(5, [9, 1, 12]), inputs(1, [2])):
        assert_close(run(tensors), result_of(name, tensors))
