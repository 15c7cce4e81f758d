"""When the Triton back end is chosen, and what it says when it declines."""

from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import registry
from flash_attn_func._backends.triton import configs, target

from ...simulators import VENDORS, simulated_gpu
from ...support.forking import run_forked
from ...support.tools import qkv


@pytest.fixture
def h100(monkeypatch):
    """`explain` takes the CPU for one."""
    pytest.importorskip("triton", minversion="3.3")
    with simulated_gpu(*VENDORS):
        monkeypatch.setattr(target, "of", lambda device: target.Target("sm90", 132))
        with mock.patch.dict(registry.AUTOMATIC, cpu=registry.AUTOMATIC["cuda"]):
            yield


def _chosen(dtype, dim=64, length=6, **options):
    passes = fa.explain(*qkv(length, dim=dim, dtype=dtype), **options).passes
    return [choice.backend for choice in passes.values()]


@pytest.mark.usefixtures("h100")
def test_vendor_kernels_come_first_then_triton_then_tiled():
    assert _chosen(torch.bfloat16, length=4096) == ["flash_attn_2"] * 2 + ["triton"] * 2
    assert _chosen(torch.float32) == ["aten_efficient"] * 2 + ["triton"] * 2
    assert _chosen(torch.float32, softcap=5.0) == ["triton"] * 4
    assert _chosen(torch.float32, 256, softcap=5.0) == ["triton"] * 3 + ["tiled"]
    assert _chosen(torch.float16, 320, softcap=5.0) == ["tiled"] * 4
    assert _chosen(torch.float64) == ["tiled"] * 4


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize(("name", "shape"), [("attn_mask", (6, 6)), ("alibi_slopes", (4,))])
def test_derivatives_of_the_bias_stay_fused(name, shape):
    learned = {name: torch.ones(shape, requires_grad=True)}
    assert _chosen(torch.float32, softcap=5.0, **learned) == ["triton"] * 4


@pytest.mark.parametrize(
    ("architecture", "version", "reason"),
    [
        (None, (3, 9), "needs an NVIDIA or AMD GPU"),
        ("sm75", (3, 9), "sm80 or later, got sm75"),
        ("gfx1100", (3, 9), "gfx942 or gfx950, got gfx1100"),
        ("gfx942", (3, 3), "Triton 3.4 or later on ROCm, got 3.3"),
    ],
)
def test_devices_that_it_declines(monkeypatch, architecture, version, reason):
    pytest.importorskip("triton", minversion="3.3")
    monkeypatch.setattr(target, "triton_version", lambda: version)
    monkeypatch.setattr(
        target, "of", lambda device: architecture and target.Target(architecture, 1)
    )
    with fa.use_backend("triton"), pytest.raises(RuntimeError, match=reason):
        fa.flash_attn_func(*qkv(dtype=torch.float32))


def test_an_old_triton_is_declined(monkeypatch):
    monkeypatch.setattr(target, "triton_version", lambda: (3, 2))
    monkeypatch.setattr(target, "why_no_triton", target.why_no_triton.__wrapped__)
    monkeypatch.setattr(target, "is_too_old", target.is_too_old.__wrapped__)
    with fa.use_backend("triton"):
        forward = fa.explain(*qkv(dtype=torch.float32)).passes["forward"]
    assert forward.backend == "tiled"
    assert "3.3 or later, got 3.2" in forward.declined["triton"]


@pytest.mark.parametrize(("hip", "expected"), [(None, "sm94"), ("6.4", "gfx942")])
def test_the_architecture_is_read_from_the_device(monkeypatch, hip, expected):
    """ROCm reports a compute capability too."""
    pytest.importorskip("triton", minversion="3.3")
    gpu = mock.Mock(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=7)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert target.of.__wrapped__(torch.device("cuda")) == (expected, 7)


def test_bfloat16_is_declined_only_by_the_interpreter(device):
    with fa.use_backend("triton"):
        explanation = fa.explain(*qkv(dtype=torch.bfloat16, device=device))
    reason = "Triton's interpreter cannot multiply bfloat16" if device == "cpu" else None
    assert explanation.declined.get("triton") == reason


@pytest.mark.parametrize(
    ("architecture", "like"),
    [("sm87", "sm86"), ("sm89", "sm86"), ("sm120", "sm86"), ("sm103", "sm100")],
)
def test_other_gpus_borrow_configurations(architecture, like):
    for sweep in configs.SWEEPS:
        assert configs.candidates(sweep, architecture, 2, 128) == configs.candidates(
            sweep, like, 2, 128
        )


def test_fp32_follows_each_of_torchs_tf32_settings():
    script = """
import torch
from flash_attn_func._backends.triton.target import fp32_precision
matmul = torch.backends.cuda.matmul
torch.set_float32_matmul_precision("high"); assert fp32_precision() == "tf32"
torch.set_float32_matmul_precision("highest"); assert fp32_precision() == "tf32x3"
matmul.allow_tf32 = True; assert fp32_precision() == "tf32"
matmul.allow_tf32 = False; assert fp32_precision() == "tf32x3"
if hasattr(matmul, "fp32_precision"):
    matmul.fp32_precision = "tf32"; assert fp32_precision() == "tf32"
    matmul.fp32_precision = "none"; assert fp32_precision() == "tf32x3"
    torch.backends.fp32_precision = "tf32"; assert fp32_precision() == "tf32"
print("followed")
"""
    assert run_forked("-c", script) == "followed\n"
