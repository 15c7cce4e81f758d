"""Work and memory follow the visible pairs when sparse options are combined. Nothing is timed."""

import sys
from functools import partial

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flash_attn_func as fa
from flash_attn_func._backends import selection

from ..support.cases import offsets_of
from ..support.compare import curvatures, gradients, tangents
from ..support.tools import Calls, assert_like_reference, qkv, randn, run_python
from .native_cpu.counting import calls_in

on_each_backend = pytest.mark.parametrize("backend", ["aten_cpu", "tiled"])


class Written(TorchDispatchMode):
    """Counts the elements that torch's operators write."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.elements += sum(t.numel() for t in tree_leaves(results) if torch.is_tensor(t))
        return results


def sparse_options(name, length):
    token = torch.arange(length)
    window, padding = {"window_size": (64, 0)}, {"attn_mask": token < length - 100}
    return {
        "window, key mask": window | padding,
        "window, query mask": window | {"attn_mask": padding["attn_mask"][:, None]},
        "window, interleaved segments": window | {"q_segment_ids": token % 2},
        "window, distant offsets": window | {"q_offset": torch.tensor([0, length // 2])},
        "segments, key mask": padding | {"q_segment_ids": token // 128},
        "segments with holes": {"q_segment_ids": (token // 128).where(token % 50 > 0, -1)},
        "segments interleaved in pairs": {"q_segment_ids": token // 256 * 2 + token % 2},
    }[name]


SPARSE = (
    "window, key mask",
    "window, query mask",
    "window, interleaved segments",
    "window, distant offsets",
    "segments, key mask",
    "segments with holes",
    "segments interleaved in pairs",
)


@on_each_backend
@pytest.mark.parametrize("name", SPARSE)
def test_work_is_linear_in_length(name, backend, monkeypatch):
    module = selection.load(backend)
    run = module.run

    def written(length):
        counter = Written()

        def counted(problem):
            with counter:
                return run(problem)

        monkeypatch.setattr(module, "run", counted)
        with fa.use_backend(backend):
            tensors = qkv(length, heads=1, kv_heads=1, dim=2, dtype=torch.float32)
            fa.flash_attn_func(*tensors, **sparse_options(name, length))
        return counter.elements

    assert 0 < written(4 * 2304) <= 4.4 * written(2304)


def native_growth(options_at, length):
    """Of each pass of a step, for four times the length."""

    def work(length):
        tensors = qkv(length, heads=1, kv_heads=1, dim=2, dtype=torch.float32, requires_grad=True)
        return calls_in(lambda: fa.flash_attn_func(*tensors, **options_at(length)).sum().backward())

    return [long / short for long, short in zip(work(4 * length), work(length), strict=True)]


@pytest.mark.parametrize("name", SPARSE)
def test_the_fused_kernels_work_is_linear_in_length(name):
    assert all(3 < growth <= 4.4 for growth in native_growth(partial(sparse_options, name), 1536))


def test_the_count_sees_quadratic_work():
    assert min(native_growth(lambda length: {}, 128)) > 10


@pytest.mark.parametrize("backend", ["native_cpu", "aten_cpu", "tiled"])
@pytest.mark.parametrize("name", SPARSE)
def test_skipping_changes_no_value(name, backend):
    length = 2100 if "offsets" in name else 700
    tensors = qkv(70 if "offsets" in name else length, length, heads=2, kv_heads=1, dim=2)
    options = sparse_options(name, length)
    if "q_segment_ids" in options:
        options["q_segment_ids"] = options["q_segment_ids"].expand(2, -1)

    def compute(module):
        def attend(*tensors):
            return module.flash_attn_func(*tensors, return_lse=True, **options)

        return attend(*tensors), gradients(attend, tensors)

    with fa.use_backend(backend):
        assert_like_reference(compute)


@pytest.mark.parametrize("ids", [[0] * 4 + [1] * 4 + [2] * 4, [0] * 3 + [1] * 5 + [2] * 3 + [-1]])
@pytest.mark.parametrize("shape", [(2, 4, 12, 12), (1, 1, 1, 12), (2, 1, 12, 1), (1, 4, 12, 12)])
@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.usefixtures("on_each_cpu_path")
def test_derivatives_in_a_mask_that_segments_cut_up(ids, shape, expanded):
    tensors, ids = (*qkv(12), randn(*shape)), torch.tensor(ids).expand(2, -1)

    def compute(module):
        def attend(q, k, v, mask):
            mask = mask.expand(2, 4, 12, 12) if expanded else mask
            return (module.flash_attn_func(q, k, v, attn_mask=mask, q_segment_ids=ids),)

        return [derivative(attend, tensors) for derivative in (gradients, tangents, curvatures)]

    assert_like_reference(compute)


_ADDED_MEBIBYTES = """
import torch
import flash_attn_func as fa
from benchmarks.memory import peak_bytes

def attend(length):
    q, token = torch.randn(1, length, 1, 16), torch.arange(length)
    with fa.use_backend("aten_cpu"):
        fa.flash_attn_func(q, q, q, q_segment_ids=token % 2)
        fa.flash_attn_func(q, q, q, q_segment_ids=token // 128, attn_mask=token < length - 9)

attend(256)
before = peak_bytes("cpu", reset=True)
attend(16384)
print((peak_bytes("cpu") - before) / 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_the_heap_does_not_grow_with_each_block():
    assert float(run_python("-c", _ADDED_MEBIBYTES)) < 120


def paged(module, q, k, v, table, cu_k, longest=64):
    cu_q = offsets_of([1] * len(table))
    return module.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 1, longest, block_table=table)


def test_pages_kept_for_a_backward_pass_are_gathered_at_the_total_length():
    lengths, table = [64] + [3] * 9, torch.arange(160).view(10, 16)
    with Calls() as calls:
        paged(
            fa,
            randn(10, 2, 4, requires_grad=True),
            *randn(2, 160, 4, 2, 4),
            table,
            offsets_of(lengths),
        )
    assert calls.problems["forward"].k.shape[1] == sum(lengths)


@pytest.mark.parametrize("how", ["eager", "vmap", "compile", "make_fx"])
def test_shared_pages_may_hold_more_keys_than_the_pool(how):
    """A program traced at short lengths must serve long ones."""
    tensors, table = (randn(3, 2, 4), *randn(2, 4, 4, 2, 4)), torch.arange(4).expand(3, 4)
    short, long = offsets_of([2, 0, 1]), offsets_of([16, 13, 15])

    def attend(q, k, v, cu_k):
        return paged(fa, q, k, v, table, cu_k)

    def mapped(q, k, v, cu_k):
        return func.vmap(attend, (None, None, None, 0))(q, k, v, torch.stack([short, cu_k]))[1]

    function = mapped if how == "vmap" else attend
    if how == "compile":
        function = torch.compile(attend, backend="aot_eager", fullgraph=True)
    elif how == "make_fx":
        function = make_fx(attend)(*tensors, short)
    for cu_k in (short, long):

        def results(function, cu_k=cu_k):
            return function(*tensors, cu_k), gradients(lambda *t: (function(*t, cu_k),), tensors)

        expected = results(lambda q, k, v, cu_k: paged(fa.reference, q, k, v, table, cu_k))
        assert_close(results(function), expected)


def test_pages_on_a_device_are_gathered_without_a_read():
    """Reading a meta tensor raises."""
    q, k, v = (t.to("meta") for t in (randn(3, 2, 4), *randn(2, 4, 4, 2, 4)))
    table, cu_k = torch.arange(4).expand(3, 4), offsets_of([16, 13, 15], "meta")
    assert paged(fa, q, k, v, table, cu_k).shape == q.shape


def test_a_paged_call_names_too_small_a_max_seqlen():
    tensors, table = (randn(3, 2, 4), *randn(2, 4, 4, 2, 4)), torch.arange(4).expand(3, 4)
    with pytest.raises(ValueError, match=r"max_seqlen_k.* 16"):
        paged(fa, *tensors, table, offsets_of([16, 13, 15]), longest=5)
