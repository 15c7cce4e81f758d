"""Passes that return a result together with its tangent."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import func

import flash_attn_func as fa
from benchmarks.triton_unfused import unfused
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.protocol import Declined
from flash_attn_func._backends.triton import BACKEND, configs

from ...support.compare import curvatures, outputs, probes, tangents
from ...support.probing import assert_all_passed, only_warning, tf32
from .terms import outputs_and_tangents
from .test_kernels import (
    assert_all_accurate,
    assert_like_tiled,
    attention,
    launches,
    small,
    with_processors,
)
from .test_precision import reference
from .test_probe import probing_briefly

# Only there does every sweep have a fused form, with the tiles of the separate one.
interpreted = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@contextmanager
def passes(run=BACKEND.run):
    """The kinds of those that reach Triton, with a "+" if fused."""
    log = []

    def logged(problem):
        log.append(problem.kind + "+" * len(problem.earlier_terms))
        return run(problem)

    with mock.patch.object(BACKEND, "run", logged):
        yield log


def gradients_and_tangents(function, tensors):
    def squares(*tensors):
        return sum(x.square().sum() for x in function(*tensors))

    return outputs_and_tangents(func.grad(squares, tuple(range(len(tensors)))), tensors)


@interpreted
def test_a_hessian_vector_product_takes_three_sweeps(device):
    with launches() as log:
        assert_like_tiled(gradients_and_tangents, small(device, 5, 9), causal=True)
    sweeps = [name for name, _ in log if name != "row_deltas"]
    assert sweeps == ["fused_tangent", "pullback", "pullback"]


def test_both_terms_are_summed_over_the_shares_of_a_kv_head(device):
    with (
        with_processors(device, 99),
        mock.patch.object(configs, "candidates", return_value=[configs.Config(32, 16, 4, 1)]),
        mock.patch("flash_attn_func._backends.triton.gradients._FEWEST_VISITS", 1),
        launches() as log,
    ):
        assert_like_tiled(gradients_and_tangents, small(device, 20, 9), dropout_p=0.2)
    assert log[-1][1]["tiling"].heads == 2
    assert log[-1][1]["dx_0"].tensor is not None


@interpreted
@pytest.mark.parametrize("allows_tf32", [False, True])
@pytest.mark.parametrize("size", [1.0, 1e4])
def test_out_and_lse_have_the_bits_of_a_forward_pass(device, size, allows_tf32):
    q, k, v = small(device, 20, 40, heads=1)
    attend = attention("triton", causal=True, dropout_p=0.2)
    with tf32() if allows_tf32 else nullcontext():
        fused = outputs_and_tangents(attend, (size * q, k, v))
        assert all(map(torch.equal, fused, outputs(attend, (size * q, k, v))))


def _errors(tensors, directions, **options):
    """The root mean square error in the tangent of out: fused, and in two passes."""

    def tangent(function, dtype):
        x, u = (tuple(t.to(dtype) for t in group) for group in (tensors, directions))
        return func.jvp(function, x, u)[1][0].double()

    exact, errors = tangent(partial(reference, **options), torch.float64), []
    for route in (nullcontext, unfused):
        with route():
            ours = tangent(attention("triton", **options), tensors[0].dtype)
        errors.append((ours - exact).square().mean().sqrt())
    return errors


@pytest.mark.parametrize("precision", ["float16", "float32", "tf32"])
@pytest.mark.parametrize("common", ["values", "score tangents", "both"])
def test_a_common_offset_costs_no_more_accuracy_than_in_two_passes(device, common, precision):
    dtype = torch.float16 if precision == "float16" else torch.float32
    q, k, v = small(device, 32, 48, heads=1, dim=16, dtype=dtype)
    tq, tk, tv = probes((q, k, v), 2)
    v = v + 100 * (common in ("values", "both"))
    tk = tk + 100 * (common in ("score tangents", "both"))
    with tf32() if precision == "tf32" else nullcontext():
        fused, separate = _errors((q, k, v), (tq, tk, tv))
    assert fused < 1.5 * separate


def test_large_tangents_of_early_keys_without_weight_do_not_overflow(device):
    """Until the sweep reaches the later keys, these have all the weight."""
    q, k, v = small(device, 5, 160, heads=1, dtype=torch.float16)
    is_early = torch.arange(160, device=device) < 128

    def tangent(function, dtype):
        def masked(mask):
            return function(*(x.to(dtype) for x in (q, k, v)), attn_mask=mask)

        mask, direction = (x.to(device) for x in (-60.0 * is_early, torch.randn(160)))
        return func.jvp(masked, (mask,), (direction + 1e6 * is_early,))[1]

    torch.manual_seed(0)
    exact = tangent(fa.reference.flash_attn_func, torch.float64)
    torch.manual_seed(0)
    with fa.use_backend("triton"), passes() as log:
        ours = tangent(fa.flash_attn_func, torch.float16)
    assert (ours - exact).abs().max() < torch.finfo(torch.float16).eps
    assert log == ["tangent+"]


@interpreted
def test_a_long_row_that_a_huge_mask_hides_throughout_keeps_its_digits(device):
    """Near 2e8, float32 counts in sixteens, so the row's lse rounds to 16 above its scores."""
    q, k, v = small(device, 1, 3072, heads=1, dtype=torch.float16)
    tensors, mask = (0 * q, k, v), torch.full((3072,), -2e8)
    with mock.patch.object(configs, "candidates", return_value=[configs.Config(32, 512, 4, 1)]):
        fused, separate = _errors(tensors, probes(tensors, 2), attn_mask=mask)
    assert fused < 1.5 * separate


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # a GPU's assert would end the process
def test_a_bad_index_is_an_error_under_jvp(device):
    table = torch.zeros(8)
    attend = attention("triton", score_mod=lambda s, b, h, i, j: s + table[j])
    with pytest.raises(IndexError, match="out of range"):
        tangents(attend, small(device, 5, 9, heads=1))


def test_the_separate_kernels_serve_mapped_tangents(device):
    def mapped(attend, tensors):
        directions = tuple(torch.stack([u, -2 * u]) for u in probes(tensors, 2))
        return func.vmap(lambda *u: func.jvp(attend, tensors, u)[1])(*directions)

    with passes() as log:
        assert_like_tiled(mapped, small(device, 5, 9))
    assert log == ["forward", "tangent"]


@pytest.mark.parametrize(
    ("derivative", "expected"),
    [(tangents, ["tangent+"]), (curvatures, ["forward", "tangent+", "backward", "curvature"])],
)
@interpreted
def test_a_jvp_around_a_vmap(device, derivative, expected):
    def of_mapped(attend, tensors):
        return derivative(func.vmap(attend, (0, None, None)), tensors)

    q, k, v = small(device, 5, 9, heads=1)
    with passes() as log:
        assert_like_tiled(of_mapped, (torch.stack([q, -q]), k, v))
    assert log == expected


@pytest.mark.parametrize(
    ("forced", "expected"),
    [(None, ["tangent+"]), ("triton", ["tangent+"]), ("aten_cpu", ["tangent"])],
)
@interpreted
def test_only_a_forced_back_end_keeps_its_forward_pass(device, forced, expected):
    """aten_cpu comes first, and has no tangent kernel."""
    attend, tensors = attention(forced), small(device, 5, 9, heads=1)
    with (
        mock.patch.dict(registry.AUTOMATIC, cpu=("aten_cpu", "triton", "tiled")),
        mock.patch.object(selection, "_suits_triton", return_value=False),
        passes() as log,
    ):
        found = outputs_and_tangents(attend, tensors)
    assert log == expected
    assert_all_accurate(found, outputs_and_tangents(attention("tiled"), tensors))


@interpreted
def test_a_fused_kernel_that_does_not_fit_leaves_separate_passes(device):
    def too_large(problem, run=BACKEND.run):
        if problem.earlier_terms:
            raise Declined("it does not fit")
        return run(problem)

    with passes(too_large) as log:
        assert_like_tiled(outputs_and_tangents, small(device, 5, 9, heads=1))
    assert log == ["tangent+", "forward", "tangent"]


@interpreted
def test_the_fused_kernels_pass_their_probes(device):
    with tf32(), probing_briefly() as caught, passes() as log:
        gradients_and_tangents(attention("triton"), small(device, 5, heads=1))
        assert_all_passed()
    assert not caught
    assert set(log) == {"tangent+", "curvature+"}


def test_a_tangent_of_the_values_alone_takes_one_launch_and_passes_its_probe(device):
    q, k, v = small(device, 5, heads=1, dtype=torch.float16)
    with probing_briefly():
        tangents(partial(attention("triton"), q, k), (v,))
        assert_all_passed()
        with launches(of_suspects=True) as log:
            tangents(partial(attention("triton"), q, k), (v,))
    assert [name for name, _ in log] == ["fused_tangent"]


@interpreted
@pytest.mark.parametrize("wrong", ["out", "lse", "out.0", "lse.0", "q", "v.0"])
def test_a_wrong_term_fails_the_probe_and_leaves_separate_passes(device, wrong):
    def faulty(problem):
        """The tiled engine stands in for the interpreter, which is slow."""
        results = selection.run_on_best(problem.with_options(backend="tiled"))
        is_hit = problem.earlier_terms and wrong in results
        return results | {wrong: results[wrong] + 0.1} if is_hit else results

    with probing_briefly() as caught, passes(faulty) as log:
        assert_like_tiled(gradients_and_tangents, small(device, 5, heads=1))
    of_outputs = wrong.startswith(("out", "lse"))
    kind = "tangent" if of_outputs else "curvature"
    assert f"failed its probe of a fused {kind} pass" in only_warning(caught)
    assert kind in log


@interpreted
def test_the_probe_reaches_the_launches_for_suspects(device):
    from flash_attn_func._backends.triton import launch

    def faulty(kernel, programs, arguments, *others, run=launch.run):
        if "retry" in arguments and arguments["retry"].resumes:
            arguments = arguments | {"scoring": arguments["scoring"]._replace(scale=1.0)}
        run(kernel, programs, arguments, *others)

    with probing_briefly() as caught, mock.patch.object(launch, "run", faulty):
        tangents(attention("triton"), small(device, 5, heads=1))
    assert "failed its probe of a fused tangent pass" in only_warning(caught)
