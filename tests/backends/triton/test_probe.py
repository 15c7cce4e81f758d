"""What the probe makes of Triton's kernels, sound and with planted faults."""

import re
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends.probe import recipe, verdicts
from flash_attn_func._backends.triton import BACKEND

from ...support.compare import gradients, outputs
from ...support.large_scores import relative_errors, tied
from ...support.probing import assert_all_passed, only_warning, probing, tf32
from ...support.vendors import preferring
from .test_kernels import attention, small
from .test_precision import DERIVATIVES


@contextmanager
def probing_briefly():
    """The interpreter's tiles are small, and it is slow."""
    with probing() as caught, mock.patch.object(recipe, "_EQUAL", recipe.Lengths((37,), (37,))):
        yield caught


@pytest.mark.parametrize("derivative", ["gradients", "separate_tangents"])
def test_it_catches_tf32_scores_that_are_paired_with_an_exact_lse(device, derivative):
    from flash_attn_func._backends.triton import outputs as sweeps

    def differentiate():
        DERIVATIVES[derivative](attention("triton"), small(device, heads=1))

    with tf32(), probing_briefly():
        differentiate()
        assert_all_passed()
    with (
        tf32(),
        probing_briefly(),
        mock.patch.object(sweeps, "saved_is_too_coarse", return_value=False),
        pytest.raises(RuntimeError, match=r"failed its probe of a (backward|tangent) pass"),
    ):
        differentiate()


def test_it_catches_a_kernel_that_trusts_a_huge_lse(device):
    limits = "flash_attn_func._backends.triton.outputs.LARGEST_LSE"
    with (
        probing_briefly(),
        mock.patch(limits, {torch.float32: torch.inf}),
        pytest.raises(RuntimeError, match="failed its probe of a backward pass"),
    ):
        gradients(attention("triton"), small(device, heads=1))


@pytest.mark.parametrize(("temperature", "allows_tf32"), [(0.2, True), (1e-3, False)])
def test_a_steep_score_function_passes(device, temperature, allows_tf32):
    attend = attention("triton", score_mod=lambda s, b, h, i, j: s / temperature)
    with tf32() if allows_tf32 else nullcontext(), probing_briefly():
        gradients(attend, small(device, 40, heads=1))
        assert_all_passed()


def test_one_functions_failure_spares_the_others(device):
    def attend(factor):
        return attention("triton", score_mod=lambda s, b, h, i, j: s * factor)

    def faulty(problem, run=BACKEND.run):
        results = run(problem)
        return results | {"lse": results["lse"] + 1e-3 * (77.5 in problem.options.program_floats)}

    tensors = small(device, heads=1)
    with probing_briefly() as caught, mock.patch.object(BACKEND, "run", faulty):
        with pytest.raises(RuntimeError, match="failed its probe"):
            outputs(attend(77.5), tensors)
        outputs(attention("triton", score_mod=lambda s, b, h, i, j: s.tanh()), tensors)
        outputs(attend(0.5), tensors)
    found, right = re.search(
        r"is (\S+) where the tiled engine has (\S+),", only_warning(caught)
    ).groups()
    assert float(found) - float(right) == pytest.approx(1e-3, rel=0.3)


def test_triton_is_proved_before_it_mends(device):
    with preferring("aten_efficient", device), probing_briefly() as caught:
        ours, tensors = tied(1e7, torch.float32, device, keys=40)
        exact, _ = tied(1e7, torch.float32, device, fa.reference, keys=40)
        assert relative_errors(gradients, ours, exact, tensors).max() < 1e-5
        assert_all_passed()
        assert {subject.backend for subject, _ in verdicts.outcomes} == {"aten_efficient", "triton"}
    assert not caught
