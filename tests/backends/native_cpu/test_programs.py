"""score_mod and mask_mod in the kernel: hoisting, hidden tiles, threads and builds."""

import gc
import math
import re
from pathlib import Path

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._backends.native_cpu import cache, loading, passes, toolchain
from flash_attn_func._backends.native_cpu.loading import Kernels

from ...support.compare import assert_accurate, curvatures, gradients, outputs
from ...support.forking import run_forked
from ...support.tools import assert_like_reference, qkv, randn
from .passes import every_pass


def _loads_along_every_axis(table):
    """By head, query, key, diagonal and pair, in a function whose slope depends on the score."""

    def score_mod(score, b, h, i, j):
        rows = table[h, 0] + table[b, i] * table[h, j]
        return (score * table[h, j - i]).sin() + rows * table[i % 4, j].tanh()

    return {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: (i + h) // 9 != j // 70}


def _with_loads(module, **options):
    def attend(q, k, v, table, *biases):
        added = dict(zip(("attn_mask", "alibi_slopes"), biases, strict=False))
        mods = _loads_along_every_axis(table)
        return module.flash_attn_func(q, k, v, return_lse=True, **mods, **added, **options)

    return attend


@pytest.mark.usefixtures("on_native_cpu")
def test_every_pass_with_the_other_pointwise_options():
    tensors = *qkv(40, 150), randn(4, 150), randn(40, 150), randn(4) / 9
    options = {"softcap": 3.0, "window_size": (100, 7)}
    assert_like_reference(lambda module: every_pass(_with_loads(module, **options), tensors))


@pytest.mark.usefixtures("on_native_cpu")
@pytest.mark.parametrize(("batch", "heads", "count"), [(1, 1, 3), (2, 4, 2), (2, 4, 7)])
def test_threads_share_a_gradient_and_repeat_bitwise(batch, heads, count, set_threads, monkeypatch):
    schedules, plan = [], passes.plan
    monkeypatch.setattr(passes, "plan", lambda x: schedules.append(plan(x)) or schedules[-1])
    set_threads(count)
    tensors = *qkv(90, batch=batch, heads=heads, kv_heads=min(heads, 2)), randn(4, 90)
    first, *rest = (curvatures(_with_loads(fa), tensors) for _ in range(4))
    for again in rest:
        assert_close(again, first, atol=0, rtol=0)
    assert_close(first, curvatures(_with_loads(fa.reference), tensors))
    assert all(s.copies["captured_0"] >= 0.85 * count for s in schedules if s.copies)


@pytest.mark.usefixtures("on_native_cpu")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("table_axis", [0, None])
def test_packed_samples_with_their_own_table_or_a_shared_one(table_axis, count, set_threads):
    set_threads(count)
    offsets = torch.tensor([0, 70, 70, 75, 99], dtype=torch.int32)
    q, k, v = qkv(100, batch=3)
    table = randn(3, 4, 70) if table_axis == 0 else randn(4, 70)

    def derivatives(module):
        def attend(q, k, v, table):
            mods = _loads_along_every_axis(table)
            return (module.flash_attn_varlen_func(q, k, v, offsets, offsets, 70, 70, **mods),)

        return gradients(func.vmap(attend, (0, None, 0, table_axis)), (q, k[0], v, table))

    assert_like_reference(derivatives)


@pytest.mark.usefixtures("on_native_cpu")
def test_one_query_whose_keys_the_threads_share(set_threads):
    set_threads(3)
    tensors = *qkv(1, 1700, batch=1, heads=2, kv_heads=1), randn(4, 1700)
    assert_like_reference(lambda module: gradients(_with_loads(module), tensors))


@pytest.mark.usefixtures("on_native_cpu", "at_each_width")
def test_a_sparse_mask_that_takes_several_rounds_of_bounds():
    documents = (torch.arange(1100) // 170 % 3).int()
    tensors = qkv(1100, batch=1, heads=2, kv_heads=1, dtype=torch.float32)

    def mask_mod(b, h, i, j):
        return (documents[i] == documents[j]) & ((i - j).abs() < 600 + 70 * h) | (j % 512 == 5)

    expected = fa.reference.flash_attn_func(*(x.double() for x in tensors), mask_mod=mask_mod)
    assert_accurate(fa.flash_attn_func(*tensors, mask_mod=mask_mod), expected)


@pytest.mark.usefixtures("on_native_cpu")
def test_the_buckets_of_t5_fall_where_torch_puts_them():
    def bucket(distance):
        return (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()

    q = torch.zeros(1, 5000, 1, 1)
    _, lse = fa.flash_attn_func(
        q, q[:, :1], q[:, :1], score_mod=lambda s, b, h, i, j: bucket(i + 8), return_lse=True
    )
    assert torch.equal(lse[0, 0].long(), bucket(torch.arange(5000) + 8))


# Reading any row from 128 on, of the keys, the values or the mask's own tensor, kills the process.
_WITH_UNREADABLE_ROWS = """
import ctypes, mmap, torch, flash_attn_func as fa

def guarded(readable):
    size = readable.numel() * 4
    memory = mmap.mmap(-1, 8 * size)
    tensor = torch.frombuffer(memory, dtype=torch.float32).view(-1, *readable.shape[1:])
    tensor[:128] = readable
    start, length = ctypes.c_void_p(tensor.data_ptr() + size), ctypes.c_size_t(7 * size)
    assert ctypes.CDLL(None).mprotect(start, length, 0) == 0
    return tensor

def attend(module, k, v, table):
    mask_mod = lambda b, h, i, j: (table[j, i] > 0) & (j // 64 <= i % 2)
    return module.flash_attn_func(q, k[None], v[None], mask_mod=mask_mod)

q, tensors = torch.randn(1, 128, 1, 128), [*torch.randn(2, 128, 1, 128), torch.randn(128, 128)]
with fa.use_backend("native_cpu"):
    out = attend(fa, *map(guarded, tensors))
torch.testing.assert_close(out, attend(fa.reference, *tensors))
"""


def test_a_hidden_tile_is_neither_read_nor_surveyed_pair_by_pair():
    run_forked("-c", _WITH_UNREADABLE_ROWS)


def _relative_bias(module, length, gain, table, derivative=gradients):
    def attend(q, k, v, table):
        def score_mod(score, b, h, i, j):
            return score + gain * table[(i - j).clamp(0, len(table) - 1)]

        return (module.flash_attn_func(q, k, v, score_mod=score_mod, causal=True),)

    torch.manual_seed(length)
    return derivative(attend, (*qkv(length), table))


@pytest.mark.usefixtures("on_native_cpu")
def test_a_new_number_or_tensor_builds_nothing(monkeypatch):
    _relative_bias(fa, 9, 0.5, randn(4))
    monkeypatch.setattr(cache, "find", None)
    monkeypatch.setattr(cache, "build", None)
    table = randn(60)[::2]
    assert_like_reference(lambda module: _relative_bias(module, 70, -1.25, table))


def test_a_function_that_fails_to_build_runs_on_the_tiled_engine(monkeypatch, tmp_path, caplog):
    attempts, table, kernels = [], randn(4), Kernels()
    kernels.get(toolchain.Variant("double", 1, False))
    monkeypatch.setattr(native_cpu, "kernels", kernels)
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))

    def fail(target, compiler, variant):
        attempts.append(variant)
        raise toolchain.Unavailable("its build failed")

    monkeypatch.setattr(toolchain, "compile_to", fail)
    for _ in range(2):
        assert_like_reference(lambda module: _relative_bias(module, 9, 0.5, table, outputs))
    assert len(attempts) == 1
    assert "declines a function, as its build failed" in caplog.text
    assert {choice.backend for choice in fa.explain(*qkv()).passes.values()} == {"native_cpu"}


def test_a_long_function_announces_its_quicker_build(monkeypatch, tmp_path, caplog):
    tensors, weights = qkv(dtype=torch.float32), torch.randn(3, 32)

    def score_mod(score, b, h, i, j):
        return score + sum(c * (a * score + d).tanh() for a, d, c in weights.T)

    fa.flash_attn_func(*tensors)
    built, compile_to = [], toolchain.compile_to
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(toolchain, "compile_to", lambda *x: (built.append(x[2]), compile_to(*x)))
    assert_like_reference(lambda module: module.flash_attn_func(*tensors, score_mod=score_mod))
    assert "-DLONG_PROGRAM" in toolchain.flags(built[-1])
    assert "compiling CPU kernels" in caplog.text


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of libraries")
def test_old_functions_are_unloaded_and_come_back(monkeypatch):
    def libraries():
        gc.collect()
        return set(re.findall(r"program-\S+\.so", Path("/proc/self/maps").read_text()))

    def check(function):
        assert_like_reference(
            lambda module: module.flash_attn_func(*tensors, score_mod=lambda s, *_: function(s))
        )

    tensors, before = qkv(), libraries()
    monkeypatch.setattr(native_cpu, "kernels", Kernels())
    monkeypatch.setattr(loading, "_MOST_PROGRAMS", 1)
    for function in (torch.asinh, torch.sinh, torch.asinh):
        check(function)
        assert len(libraries() - before) == 1
