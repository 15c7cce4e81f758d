"""Which back end gets paged keys, and in what form."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.protocol import Backend

from ..support.cases import offsets_of
from ..support.tools import qkv


@pytest.mark.parametrize(
    ("page_size", "expected"), [(4, ("triton", True)), (5, ("aten_cpu", False))]
)
def test_reading_in_place_beats_gathering_for_an_earlier_back_end(page_size, expected):
    tiled, load, served = selection.load("tiled"), selection.load, []

    def backend(name, features):
        def run(problem):
            served.append((name, problem.layout.block_table is not None))
            return selection.run_on_best(problem.with_options(backend="tiled"))

        def declines(problem):
            is_odd = problem.layout.block_table is not None and problem.k.shape[1] % 2
            return "its pages are even" if is_odd else None

        return Backend(tiled.passes, tiled.features | features, run, declines=declines)

    stand_ins = {
        "aten_cpu": backend("aten_cpu", set()),
        "triton": backend("triton", {"block_table"}),
    }
    tensors = qkv(5, batch=None)[0], *qkv(page_size, batch=4)[1:]
    options = {
        "cu_seqlens_q": offsets_of([2, 3]),
        "cu_seqlens_k": offsets_of([7, 4]),
        "max_seqlen_q": 3,
        "max_seqlen_k": 7,
        "block_table": torch.tensor([[2, 1], [0, 3]]),
    }
    with (
        mock.patch.object(selection, "load", lambda name: stand_ins.get(name) or load(name)),
        mock.patch.dict(registry.AUTOMATIC, cpu=(*stand_ins, "tiled")),
    ):
        out = fa.flash_attn_varlen_func(*tensors, **options)
        assert fa.explain(*tensors, **options).backend == expected[0]
    assert served == [expected]
    assert_close(out, fa.reference.flash_attn_varlen_func(*tensors, **options))
