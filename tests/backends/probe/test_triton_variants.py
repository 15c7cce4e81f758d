"""A probe makes Triton compile only what the call needs anyway. No kernel is built or run here."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends.probe import isolation, trial
from flash_attn_func._backends.triton import target

from ...support.cases import offsets_of
from ...support.compare import curvatures
from ...support.probing import assert_all_passed, halves

pytest.importorskip("triton", minversion="3.3")

from flash_attn_func._backends.triton import launch

PACKING = {
    "cu_seqlens_q": offsets_of([10, 20]),
    "cu_seqlens_k": offsets_of([25, 25]),
    "max_seqlen_q": 20,
    "max_seqlen_k": 25,
}


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"causal": True, "dropout_p": 0.1, "softcap": 9.0}),
        ({"batch": 1, "heads": 8, "kv_heads": 1}, {"window_size": (5, 0), "return_lse": True}),
        ({"batch": 3}, {"attn_mask": torch.ones(3, 1, 1, 50, dtype=torch.bool), "q_offset": 2}),
        ({"batch": None}, PACKING | {"alibi_slopes": torch.ones(4)}),
    ],
    ids=["dropout", "one kv head", "padding", "packed"],
)
def test_the_probe_and_the_call_use_the_same_binaries(sizes, options):
    variants = {True: set(), False: set()}

    def record(kernel, programs, arguments, device, settings):
        variant = launch.parameters_of(kernel.fn).variant(SimpleNamespace(**arguments), False)
        variants[isolation.is_isolated()].add((kernel.fn.__name__, settings, variant))

    def attend(*tensors):
        function = fa.flash_attn_varlen_func if "cu_seqlens_q" in options else fa.flash_attn_func
        results = function(*tensors, **options)
        return results if isinstance(results, tuple) else (results,)

    with (
        mock.patch.object(launch, "run", record),
        mock.patch.object(target, "of", return_value=target.Target("sm90", 132)),
        mock.patch.object(trial, "require_close"),
        fa.use_backend("triton"),
    ):
        curvatures(attend, halves(30, 50, **sizes))
    assert_all_passed()
    assert variants[True] == variants[False]
