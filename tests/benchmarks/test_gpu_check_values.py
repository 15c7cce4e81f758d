"""Each hard case of `make gpu-check` passes a sound engine, and fails the fault that it is for."""

import math
from functools import partial

import pytest
import torch

from benchmarks.gpu_check import cases, jobs
from flash_attn_func._backends import selection
from flash_attn_func._backends.probe import verdicts
from flash_attn_func._backends.tiled import kernels
from flash_attn_func._diagnostics import measure

from .tf32 import to_tf32, with_tf32

pytestmark = pytest.mark.usefixtures("_short_cases", "without_native_cpu")


@pytest.fixture
def _short_cases(monkeypatch):
    for name, size in {"EVEN": 32, "SHORT": 90, "LONG": 97, "HALF_TILE": 64, "HEADS": 4}.items():
        monkeypatch.setattr(cases, name, size)
    monkeypatch.setattr(measure, "expected_of", with_tf32(measure.expected_of))
    monkeypatch.setenv(verdicts.VARIABLE, "0")  # which restores what a job sets
    cases.calls.cache_clear()
    yield
    cases.calls.cache_clear()


def in_weights(formula):
    """The derivative passes take their weights from formula(workspace, scores, lse)."""

    def weights(w):
        scores, tanh = kernels._scores(w)
        return formula(w, scores, scores.logsumexp(-1, True)).float(), tanh

    return lambda patch: patch.setattr(kernels, "_weights", weights)


def in_passes(fault):
    """Each pass on the CPU's fallbacks is fault(run, problem)."""

    def plant(patch):
        for backend in map(selection.load, ("aten_cpu", "tiled")):
            patch.setattr(backend, "run", partial(fault, backend.run))

    return plant


@in_weights
def tf32_scores_with_an_exact_lse(w, scores, lse):
    q, k = ((x[0].view(torch.int32) & -0x2000).view(torch.float32) for x in (w.q, w.k))
    return (q @ k.mT * w.scale - lse).exp()


@in_weights
def a_rounded_lse(w, scores, lse):
    return (scores.double() / math.log(2) - lse / math.log(2)).exp2().clamp(max=1e9)


@in_weights
def a_score_of_zero_past_the_last_key(w, scores, lse):
    return scores.softmax(-1) + 0 * (-lse).exp()


@in_weights
def a_running_peak_of_minus_infinity(w, scores, lse):
    first_tile = scores[..., : scores.shape[-1] // 3].amax(-1, True)
    return scores.softmax(-1) + (first_tile - first_tile)


@in_passes
def tf32_without_leave(run, problem):
    return run(problem.map_tensors(rows=to_tf32, keys=to_tf32))


@in_passes
def no_gradient_in_a_table(run, problem):
    return {name: x * ("captured" not in name) for name, x in run(problem).items()}


@in_passes
def tables_in_float32(run, problem):
    (inputs,) = problem.inputs
    rounded = {name: x.float().to(x.dtype) for name, x in inputs.captured.items()}
    return run(problem._replace(inputs=(inputs._replace(captured=rounded),)))


@in_passes
def another_cap(run, problem):
    return run(problem.with_options(softcap=30.0))


def an_approximate_tanh(patch):
    patch.setattr(torch.Tensor, "tanh_", lambda x: x.copy_(x.tanh() + 2**-11 * (99 * x).sin()))


@in_passes
def another_scale(run, problem):
    return run(problem.with_options(scale=problem.scale * 1.01))


@in_passes
def halved(run, problem):
    return {name: x / 2 for name, x in run(problem).items()}


@in_passes
def no_causal_mask(run, problem):
    return run(problem.with_options(window_right=-1)._replace(inputs=_without_masks(problem)))


def _without_masks(problem):
    return tuple(x._replace(mask=None) for x in problem.inputs)


def old_results(patch):
    first = {}

    def replayed(run, problem):
        results = first.setdefault(problem.kind, run(problem))
        return {name: x.clone() for name, x in results.items()}

    in_passes(replayed)(patch)


def assert_sees(fault, job, monkeypatch):
    assert job()["status"] == "ok"
    fault(monkeypatch)
    assert job()["status"] == "MISMATCH"


@pytest.mark.parametrize(
    ("case", "kind", "fault"),
    [
        ("float32", "forward", tf32_without_leave),
        ("TF32, scores of 30", "tangent", tf32_scores_with_an_exact_lse),
        ("TF32, scores of 100", "curvature", tf32_scores_with_an_exact_lse),
        ("scores of 1e6", "backward", a_rounded_lse),
        ("scores of 1e9", "tangent", a_rounded_lse),
        ("float32, scores of 1e5", "backward", a_rounded_lse),
        ("float32, scores of 1e9", "curvature", a_rounded_lse),
        ("scores of -200", "backward", a_score_of_zero_past_the_last_key),
        ("scores of -200", "forward", halved),
        ("float32, scores of -1e4", "tangent", a_score_of_zero_past_the_last_key),
        ("hidden tiles", "backward", a_running_peak_of_minus_infinity),
        ("score and mask functions", "backward", no_gradient_in_a_table),
        ("mask on float64 times", "forward", tables_in_float32),
        ("TF32, score function", "forward", another_scale),
        ("softcap 50", "backward", another_cap),
        ("float32, softcap 50", "forward", an_approximate_tanh),
    ],
)
def test_a_case_sees_its_fault(case, kind, fault, monkeypatch):
    assert_sees(fault, partial(jobs.compare, "cpu", "tiled", case, kind), monkeypatch)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("name", "kind", "fault"),
    [
        ("whole model", "backward", no_causal_mask),
        ("whole model, float32", "curvature", another_scale),
        ("reduce-overhead", "backward", old_results),
        ("reduce-overhead", "curvature", old_results),
    ],
)
def test_a_program_sees_its_fault(name, kind, fault, monkeypatch):
    compile_ = torch.compile  # a CPU has no graphs to capture, and Inductor would only take time
    monkeypatch.setattr(torch, "compile", lambda f, mode, **x: compile_(f, backend="eager", **x))
    if "model" in name:
        pytest.importorskip("transformers")
    assert_sees(fault, partial(jobs.compare_program, "cpu", name, kind), monkeypatch)
