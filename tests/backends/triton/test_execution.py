"""The compiled kernels, executed in bfloat16 against the float64 reference."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch import func

import flash_attn_func as fa
from benchmarks.triton_unfused import unfused
from flash_attn_func._backends.triton import launch

from ...support.cases import Case
from ...support.compare import check, func_gradients, gradients, outputs, probes, tangents
from ...support.large_scores import relative_errors
from ...support.programs import ProgramCase
from ...support.tools import qkv

pytest.importorskip("triton")
pytest.importorskip("ttsem")

from ttsem import mlir

from .execution import executed, fma_by_fractions, fused_multiply_add
from .terms import separate_tangents
from .test_kernels import launches
from .test_pages import in_place, paged

pytestmark = pytest.mark.usefixtures("executor")


class Learned(Case):
    """With derivatives in the float mask and the slopes."""

    def arguments(self):
        differentiable, fixed = super().arguments()
        for name in ("attn_mask", "alibi_slopes"):
            if name in fixed and fixed[name].is_floating_point():
                differentiable[name] = fixed.pop(name)
        return differentiable, fixed


def every_pass(function, tensors):
    def value_and_gradients(tensors, cotangents):
        results, pullback = func.vjp(function, *tensors)
        return *results, *pullback(cotangents)

    with fa.use_backend("tiled"):  # only for the shapes
        cotangents = probes(function(*tensors), 1)
    directions = probes(tensors, 2), probes(cotangents, 3)
    return sum(func.jvp(value_and_gradients, (tensors, cotangents), directions), ())


def _bias(queries, keys):
    bias = torch.randn(queries, keys, generator=torch.Generator().manual_seed(0)).bfloat16()
    bias[-1], bias[:, -3] = -torch.inf, -torch.inf
    return bias


# Each has interior, edge and ragged tiles on both sides. Together they have every option.
_CALLS = {
    "padded": {
        "options": {
            "causal": True,
            "attn_mask": torch.arange(270) < 260,
            "q_segment_ids": (torch.arange(140) >= 135).long()[None],
            "kv_segment_ids": (torch.arange(270) >= 250).long()[None],
        },
        "extras": {},
        "lengths_q": (140,),
        "lengths_k": (270,),
    },
    "biased": {
        "options": {
            "attn_mask": _bias(130, 140),
            "softcap": 5.0,
            "dropout_p": 0.1,
            "window_size": (135, 125),
            "q_offset": torch.tensor([3]),
            "return_lse": True,
        },
        "extras": {"slopes": 1},
        "lengths_q": (130,),
        "lengths_k": (140,),
    },
    "packed": {
        "options": {"softmax_scale": -0.125},
        "extras": {"trailing": 3, "slopes": 1},
        "batch": 3,
        "heads": 1,
        "lengths_q": (130, 0, 9),
        "lengths_k": (140, 4, 2),
    },
}


# Each architecture runs both forms of its kernels, and each form meets every call.
_FUSED = {"sm80": {"packed"}, "sm90": {"padded", "packed"}, "sm100": {"biased"}}


def _case(name, dim):
    fields = {"batch": 1, "heads": 2, "kv_heads": 1, "dim": dim, "v_dim": dim} | _CALLS[name]
    return Learned(0, torch.bfloat16, "cpu", packing="", strides="heads first", **fields)


@pytest.mark.parametrize(("name", "dim"), [("padded", 128), ("biased", 64), ("packed", 64)])
@pytest.mark.parametrize("architecture", ["sm80", "sm90", "sm100"])
def test_every_pass(architecture, name, dim):
    """With so few processors, heads take turns at the mask, and a kv head is shared out."""
    with (
        executed(architecture, processors=2),
        nullcontext() if name in _FUSED[architecture] else unfused(),
        mock.patch("flash_attn_func._backends.triton.gradients._FEWEST_VISITS", 1),
    ):
        check(_case(name, dim), every_pass, "triton")


def test_a_training_step_with_a_program():
    """Each load of a captured tensor adds seconds of compiling, so it has one."""
    distance = "-", "i", "j"
    score, mask = ("add", "score", ("table", "h", distance)), ("<", distance, 70)
    with executed("sm90", processors=2):
        check(ProgramCase(_case("packed", 64), score, mask, None), func_gradients, "triton")


def test_huge_scores_in_three_tf32_products():
    """Each row has one key that counts. Its score must have the same bits in every sweep."""
    q, k, v = qkv(60, batch=1, heads=1, kv_heads=1, dim=16, dtype=torch.float32)
    q, k = 2e4 * q, 2e4 * k

    def in_values(module):
        return lambda v: (module.flash_attn_func(q.to(v), k.to(v), v, softmax_scale=0.3),)

    with executed("sm90"), fa.use_backend("triton"):
        assert relative_errors(gradients, in_values(fa), in_values(fa.reference), (v,)) < 1e-6


def test_a_fused_multiply_add_has_the_bits_of_ttsems():
    """The first triple rounds twice if it is merely summed in float64."""
    special = np.float32([1 + 2**-12, 2**-60, 0, -0.0, -1, 1e-45, 1e-30, 3e38, np.inf, np.nan])
    a, b = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)
    f32 = mlir.Type("float", width=32, name="f32")
    op = mock.Mock(operand_types=[f32] * 3, result_types=[f32])
    for operands in (special[[0, 0, 1], None], np.meshgrid(*[special] * 3), (a, b, -a * b)):
        (expected,) = fma_by_fractions(None, op, list(operands))
        found = fused_multiply_add(*operands)
        np.testing.assert_array_equal(found, expected)
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all()


def test_paged_keys():
    with executed("sm90"), torch.no_grad(), launches() as log:
        for derivative in (separate_tangents, tangents):
            check(paged("cpu", torch.bfloat16, 64, page_size=48, longest=200), derivative, "triton")
    assert in_place(log) == ["forward", "tangent", "fused_tangent"]


@pytest.mark.parametrize(
    ("fault", "report"), [("overrun", "unmapped address"), ("race", "write-write")]
)
def test_a_planted_fault_is_reported(fault, report):
    run = launch.run

    def faulty(kernel, programs, arguments, *others):
        if "out" in arguments:
            out = arguments["out"]
            changes = {"tensor": out.tensor[:, :-1]} if fault == "overrun" else {"head_stride": 0}
            arguments |= {"out": out._replace(**changes)}
        run(kernel, programs, arguments, *others)

    with (
        executed("sm80", processors=2),
        mock.patch.object(launch, "run", faulty),
        pytest.raises(RuntimeError, match=report),
    ):
        check(_case("padded", 128), outputs, "triton")
