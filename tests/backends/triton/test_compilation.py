"""The kernels, compiled for GPUs that need not be present."""

import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.triton import configs

from ...support.tools import qkv

pytest.importorskip("triton")

import triton

from benchmarks.triton_dry_run import SHARED_MEMORY, differentiate, dry_run, resources

pytestmark = pytest.mark.usefixtures("compiler")

_SWEEPING = "forward", "tangent", "pullback"


def _tensors(length=40, dim=64, dtype=torch.bfloat16, **sizes):
    return qkv(length, dim=dim, dtype=dtype, **sizes)


def _assert_sound(kernel, capability):
    used, ptx = resources([kernel]), kernel.asm["ptx"]
    assert used.shared <= SHARED_MEMORY[capability]
    assert (used.product is not None) == (kernel.name in _SWEEPING), kernel.name
    assert not re.search(r"\b(atom|red)\.(global|gpu|relaxed|acq_rel)", ptx), "it uses atomics"


@pytest.mark.parametrize(
    ("capability", "dtype", "dim"),
    [(80, torch.bfloat16, 64), (86, torch.float16, 128), (90, torch.bfloat16, 128)],
)
def test_every_kernel_fits_and_uses_tensor_cores(capability, dtype, dim):
    with dry_run(capability) as launched:
        differentiate("curvature", *_tensors(dim=dim, dtype=dtype))
    assert {kernel.name for kernel in launched} == {*_SWEEPING, "row_deltas"}
    for kernel in launched:
        _assert_sound(kernel, capability)
        assert not re.search(r"(ld|st)\.global\S*\.[bu]16", kernel.asm["ptx"]), "not vectorised"
        if kernel.name in _SWEEPING:
            assert resources([kernel]).product == ("wgmma" if capability == 90 else "mma.sync")
            assert "cp.async" in kernel.asm["ptx"], "not pipelined"


def test_every_option_compiles():
    options = {
        "attn_mask": torch.zeros(40, 40),
        "q_segment_ids": torch.zeros(2, 40, dtype=torch.int64),
        "q_offset": [0, 1],
        "alibi_slopes": torch.ones(4),
    }
    with dry_run(90) as launched:
        differentiate("curvature", *_tensors(dim=19), softcap=5.0, dropout_p=0.1, **options)
    assert {kernel.name for kernel in launched} == {*_SWEEPING, "row_deltas", "survey"}
    for kernel in launched:
        _assert_sound(kernel, 90)


def _fused_operands(kernel, instruction):
    """The results of fused multiply-adds that this instruction reads."""
    ptx = kernel.asm["ptx"]
    fused = set(re.findall(r"fma\.rn\.f32\s+(%\w+)", ptx))
    reads = re.findall(rf"\b{instruction}\S*\.f32\s+%\w+,([^;]+);", ptx)
    assert reads
    return fused & set(re.findall(r"%\w+", " ".join(reads)))


def test_forward_subtracts_the_peak_from_the_scores_that_it_came_from():
    """Fused, raw * scale - peak is the product's rounding error: thousands, for scores of 1e10."""
    with dry_run(80) as launched:
        differentiate("forward", *_tensors())
    assert not _fused_operands(launched[0], "ex2")


def test_with_a_float_mask_every_sweep_rounds_the_scores_alike():
    with dry_run(80) as launched:
        differentiate("curvature", *_tensors(dim=16), attn_mask=torch.zeros(40, 40))
    for kernel in launched:
        if kernel.name in _SWEEPING:
            assert not _fused_operands(kernel, "ex2"), kernel.name


def test_fp32_takes_three_products_unless_tf32_is_allowed():
    counts = []
    for setting in ("high", "highest"):
        torch.set_float32_matmul_precision(setting)
        with dry_run(86) as launched:
            differentiate("forward", *_tensors(dim=16, dtype=torch.float32))
        counts.append(len(re.findall(r"mma\.sync\S*tf32", launched[0].asm["ptx"])))
    assert counts[1] == 3 * counts[0] > 0


def _dense(length):
    return _tensors(length, 8, batch=length % 3 + 1, heads=length % 2 + 1, kv_heads=1), {}


def _masked(length):
    mask = torch.ones(length, length + 1, dtype=torch.bool)[:, 1:]
    return _dense(length)[0], {"attn_mask": mask, "window_size": (length, 0), "q_offset": length}


def _packed(length):
    offsets = torch.tensor([0] * length + [length], dtype=torch.int32)[length // 2 :]
    sizes = {"max_seqlen_q": length, "max_seqlen_k": length}
    return _tensors(length, 8, batch=None), sizes | {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
    }


@pytest.mark.parametrize(
    ("make", "kind"), [(_dense, "curvature"), (_masked, "forward"), (_packed, "backward")]
)
def test_a_new_length_never_recompiles(make, kind):
    binaries = set()
    for length in (1, 16, 31, 258):
        tensors, options = make(length)
        with dry_run(80) as launched:
            differentiate(kind, *tensors, **options)
        binaries.add(tuple(kernel.hash for kernel in launched))
    assert len(binaries) == 1


def test_a_configuration_that_does_not_fit_falls_to_the_next():
    with dry_run(86) as launched:
        differentiate("forward", *_tensors(dim=128, dtype=torch.float16))
    too_little = launched[0].metadata.shared - 1
    with dry_run(86, too_little) as launched:
        for _ in range(2):
            differentiate("forward", *_tensors(dim=128, dtype=torch.float16))
    second = configs.candidates("forward", 86, 2, 128)[1]
    assert [kernel.metadata.num_stages for kernel in launched] == [second.stages] * 2


@contextmanager
def _choosing_as_on_a_gpu():
    with (
        mock.patch.dict(registry.AUTOMATIC, cpu=("triton", "tiled")),
        mock.patch.multiple(selection, WARN_WHEN_TILED={"cpu"}, _warned=set()),
    ):
        yield


def test_with_no_configuration_that_fits_tiled_runs_and_warns():
    tensors = _tensors(dim=128, dtype=torch.float16)
    with fa.use_backend("tiled"):
        expected = fa.flash_attn_func(*tensors)
    with dry_run(86, 64) as launched, _choosing_as_on_a_gpu():
        with pytest.warns(UserWarning, match="no tile configuration works.*shared memory"):
            assert torch.equal(fa.flash_attn_func(*tensors), expected)
        with pytest.raises(RuntimeError, match="no tile configuration"):
            differentiate("forward", *tensors)
    assert not launched


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ("driver", "AssertionError: libcuda.so"),
        ("launcher", "ImportError: failed to map segment"),
        ("cache", "NotADirectoryError"),
    ],
)
def test_with_a_broken_install_tiled_runs_and_warns(broken, reason):
    tensors = _tensors(dim=24)
    with fa.use_backend("tiled"):
        expected = fa.flash_attn_func(*tensors)
    with (
        dry_run(86) as launched,
        _choosing_as_on_a_gpu(),
        tempfile.NamedTemporaryFile() as file,
    ):
        driver = triton.runtime.driver.active
        no_library = AssertionError("libcuda.so cannot found!")
        no_execution = ImportError("failed to map segment from shared object")
        fault = {
            "driver": mock.patch.object(driver, "get_current_device", side_effect=no_library),
            "launcher": mock.patch.object(driver, "get_current_stream", side_effect=no_execution),
            "cache": mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(Path(file.name, "cache"))),
        }[broken]
        with fault, pytest.warns(UserWarning, match=reason):
            assert torch.equal(fa.flash_attn_func(*tensors), expected)
    assert not launched
