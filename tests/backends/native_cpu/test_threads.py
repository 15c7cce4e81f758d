"""However a call is cut up for threads, the result is right and repeatable."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._backends.native_cpu import threads

from ...support.cases import cases
from ...support.compare import check, curvatures, gradients, outputs
from ...support.forking import run_forked
from ...support.tools import assert_like_reference, qkv, randn
from .passes import every_pass

pytestmark = pytest.mark.usefixtures("on_native_cpu")


@pytest.fixture
def schedules(monkeypatch):
    log, plan = [], native_cpu.passes.plan
    monkeypatch.setattr(
        native_cpu.passes, "plan", lambda problem: log.append(plan(problem)) or log[-1]
    )
    return log


@pytest.mark.parametrize("derivative", [outputs, gradients, curvatures])
@settings(max_examples=settings().max_examples // 3, suppress_health_check=list(HealthCheck))
@given(case=cases(dtypes=(torch.float64, torch.bfloat16), max_length=60), count=st.integers(2, 7))
def test_random_calls(derivative, set_threads, case, count):
    set_threads(count)
    check(case, derivative, "native_cpu")


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("mask_shape", [(1, 1, 9, 9), (2, 1, 1, 9), (1, 4, 9, 1)])
@pytest.mark.parametrize(("outer", "inner"), list(product(["q", "k", "attn_mask"], repeat=2)))
def test_gradients_of_what_samples_share(outer, inner, mask_shape, count, set_threads):
    set_threads(count)
    shared = dict(zip("qkv", qkv(9), strict=True))
    shared |= {"attn_mask": randn(*mask_shape), "alibi_slopes": randn(4)}
    steps = randn(3), randn(2)

    def derivatives(module):
        def loss(x, first, second):
            x = x | {outer: x[outer] * first}
            out, lse = module.flash_attn_func(**x | {inner: x[inner] + second}, return_lse=True)
            return out.square().sum() + lse.square().sum()

        mapped = func.vmap(func.vmap(loss, (None, None, 0)), (None, 0, None))
        return func.jvp(func.grad(lambda x: mapped(x, *steps).sum()), (shared,), (shared,))

    assert_like_reference(derivatives)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_one_head_keeps_every_thread_busy_and_repeats_bitwise(count, set_threads, schedules):
    set_threads(count)
    tensors = (*qkv(300, batch=1, heads=1, kv_heads=1), randn(300), randn(1))

    def attend(q, k, v, bias, slopes):
        return (fa.flash_attn_func(q, k, v, attn_mask=bias, alibi_slopes=slopes, causal=True),)

    first, *rest = (curvatures(attend, tensors) for _ in range(10))
    for again in rest:
        assert_close(again, first, atol=0, rtol=0)
    assert all(s.threads == count and s.row_parts >= 0.85 * count for s in schedules)


@pytest.fixture
def cut_keys(monkeypatch):
    """Every call has its keys cut up, often into more parts than it has tiles."""
    monkeypatch.setattr(native_cpu.schedule, "_key_parts", lambda tasks, count, rows, keys: count)


@pytest.mark.parametrize("derivative", [outputs, gradients, curvatures])
@settings(max_examples=settings().max_examples // 5, suppress_health_check=list(HealthCheck))
@given(case=cases(max_length=280, dims=(3, 8), max_batch=2), count=st.integers(2, 4))
def test_random_calls_with_their_keys_cut_up(derivative, set_threads, cut_keys, case, count):
    set_threads(count)
    check(case, derivative, "native_cpu")


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("options", [{}, {"window_size": (900, 0)}, {"softcap": 3.0}])
def test_one_query_keeps_every_thread_busy_and_repeats_bitwise(
    options, count, set_threads, schedules
):
    set_threads(count)
    tensors = (*qkv(1, 2600, batch=1, heads=1, kv_heads=1, dim=8), randn(2600))

    def compute(module):
        return every_pass(
            lambda *x: module.flash_attn_func(*x[:3], attn_mask=x[3], return_lse=True, **options),
            tensors,
        )

    assert_like_reference(compute)
    assert_close(compute(fa), compute(fa), atol=0, rtol=0)
    assert {schedule.key_parts for schedule in schedules} == {count}


def test_keys_stay_whole_when_there_are_other_tasks(set_threads, schedules):
    set_threads(4)
    fa.flash_attn_func(*qkv(1, 4096, batch=1, heads=4, kv_heads=4))
    fa.flash_attn_func(*qkv(64, 4096, batch=1, heads=1, kv_heads=1))
    assert [schedule.key_parts for schedule in schedules] == [1, 1]


def test_a_bias_that_all_heads_share_repeats_bitwise(set_threads, schedules):
    set_threads(4)
    tensors = (*qkv(40, batch=6, dtype=torch.float32), torch.randn(40, 40))

    def attend(q, k, v, bias):
        return (fa.flash_attn_func(q, k, v, attn_mask=bias),)

    first, *rest = (gradients(attend, tensors) for _ in range(20))
    for again in rest:
        assert_close(again, first, atol=0, rtol=0)
    assert schedules[-1].copies == {"mask": 4}


def test_the_heads_of_one_query_never_race_for_a_row_of_the_bias(set_threads, schedules):
    set_threads(2)
    tensors = (*qkv(5, 40, batch=1, heads=7, kv_heads=1), randn(5, 40))

    def compute(module):
        return gradients(lambda *x: (module.flash_attn_func(*x[:3], attn_mask=x[3]),), tensors)

    assert_like_reference(compute)
    assert schedules[-1].copies["mask"] == schedules[-1].row_parts == 2


@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("batch", [1, 3])
def test_copies_of_a_large_bias_are_bounded(batch, kv_heads, set_threads, schedules, monkeypatch):
    monkeypatch.setattr(native_cpu.schedule, "_ELEMENTS_IN_COPIES", 40 * 40)
    set_threads(8)
    tensors = (*qkv(40, batch=batch, heads=8, kv_heads=kv_heads), randn(40, 40))

    def compute(module):
        return gradients(lambda *x: (module.flash_attn_func(*x[:3], attn_mask=x[3]),), tensors)

    assert_like_reference(compute)
    assert schedules[-1].copies["mask"] <= 2
    assert schedules[-1].unit_parts * schedules[-1].row_parts > 1


@pytest.mark.parametrize("kept", ["torch_parallel_for", "GOMP_parallel", None])
def test_each_way_into_torchs_pool(kept, set_threads, monkeypatch, schedules):
    found = dict(zip(("torch_parallel_for", "GOMP_parallel"), threads.entry_points(), strict=True))
    assert any(found.values()) or sys.platform != "linux"
    only = tuple(address if name == kept else 0 for name, address in found.items())
    monkeypatch.setattr(threads, "entry_points", lambda: only)
    set_threads(3)
    tensors = qkv(50)
    assert_like_reference(lambda m: gradients(lambda *t: (m.flash_attn_func(*t),), tensors))
    assert schedules[-1].threads == (3 if any(only) else 1)


def test_calls_from_several_python_threads(set_threads):
    set_threads(2)
    calls = [qkv(60 + i) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: fa.flash_attn_func(*tensors), calls))
    assert_close(results, [fa.reference.flash_attn_func(*tensors) for tensors in calls])


_FORK_AFTER_USE = """
import os, signal, torch, flash_attn_func as fa
torch.set_num_threads(2)
x = torch.randn(1, 200, 4, 16)
with fa.use_backend("native_cpu"):
    expected = fa.flash_attn_func(x, x, x).tolist()
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(fa.flash_attn_func(x, x, x).tolist() != expected)
print(os.wait()[1])
"""


def test_a_forked_worker_does_not_wait_for_its_parents_threads():
    assert run_forked("-c", _FORK_AFTER_USE).split() == ["0"]


SHARED_WEIGHTS = {
    "plain": {},
    "window": {"window_size": (40, 3)},
    "dropout": {"dropout_p": 0.3},
    "biased": {"attn_mask": torch.arange(150) % 50 > 5, "alibi_slopes": torch.ones(4) / 9},
    "softcap": {"softcap": 2.0},
}


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize("name", SHARED_WEIGHTS)
def test_directions_that_share_their_weights(name, count, set_threads, schedules):
    set_threads(count)
    tensors = qkv(80, 150)
    directions = tuple(randn(3, *t.shape) for t in tensors)

    def attend(*tensors):
        torch.manual_seed(0)
        return fa.flash_attn_func(*tensors, **SHARED_WEIGHTS[name])

    def derivatives(u):
        def tangent(*tensors):
            return func.jvp(attend, tensors, u)[1]

        gradient = func.grad(lambda *t: attend(*t).square().sum(), argnums=(0, 1, 2))
        return (
            attend(*tensors[:2], u[2]),
            func.vjp(attend, *tensors)[1](u[0]),
            func.jvp(gradient, tensors, u)[1],
            func.jvp(tangent, tensors, u),
        )

    mapped = func.vmap(derivatives, randomness="same")
    ours = mapped(directions)
    assert any(schedule.shares_weights for schedule in schedules) == (name != "softcap")
    with fa.use_backend("tiled"):
        assert_close(ours, mapped(directions))


@pytest.mark.parametrize("mapped", ["attn_mask", "alibi_slopes", "q_offset", "q_segment_ids"])
def test_samples_that_share_q_and_k_but_not_their_weights(mapped):
    tensors = qkv(20)
    samples = {
        "attn_mask": randn(3, 20, 20),
        "alibi_slopes": randn(3, 4),
        "q_offset": torch.tensor([0, 4, 9]),
        "q_segment_ids": torch.randint(2, (3, 2, 20)),
    }[mapped]

    def attend(module, sample):
        return module.flash_attn_func(*tensors, causal=True, **{mapped: sample})

    expected = torch.stack([attend(fa.reference, sample) for sample in samples])
    assert_close(func.vmap(lambda sample: attend(fa, sample))(samples), expected)
