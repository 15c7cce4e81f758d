"""The kernels, compiled for GPUs that need not be present."""

import os
import re
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.triton import configs, target

from ...support.compare import curvatures
from ...support.tools import qkv

pytest.importorskip("triton", minversion="3.3")

import triton

from benchmarks.triton_binaries import resources
from benchmarks.triton_dry_run import GPUS, SWEEPING, compile_sweep, differentiate, dry_run
from benchmarks.triton_unfused import unfused

pytestmark = pytest.mark.usefixtures("compiler")


def _tensors(length=40, dim=64, dtype=torch.bfloat16, **sizes):
    return qkv(length, dim=dim, dtype=dtype, **sizes)


def _fused_and_not(kind, *arguments, **options):
    differentiate(kind, *arguments, **options)
    with unfused():
        differentiate(kind, *arguments, **options)


def _needs(architecture, *values):
    reason = target.why_not_for(architecture)
    marks = pytest.mark.skipif(bool(reason), reason=str(reason))
    return pytest.param(architecture, *values, marks=marks)


def _assert_sound(kernel, architecture):
    code = kernel.asm["ptx" if architecture.startswith("sm") else "amdgcn"]
    assert kernel.metadata.shared <= GPUS[architecture].shared_memory
    has_products = re.search(r"wgmma|mma\.sync|v_mfma", code) is not None
    assert has_products == (kernel.name in SWEEPING), kernel.name
    atomics = r"\b(atom|red)\.(global|gpu|relaxed|acq_rel)|\b(global|buffer)_atomic"
    assert not re.search(atomics, code), kernel.name


@pytest.mark.parametrize(
    ("architecture", "dtype", "dim"), [("sm86", torch.float16, 128), ("sm90", torch.bfloat16, 128)]
)
def test_every_kernel_fits_and_uses_tensor_cores(architecture, dtype, dim):
    with dry_run(architecture) as launched:
        _fused_and_not("curvature", *_tensors(dim=dim, dtype=dtype))
    absent = {"fused_tangent"} if architecture == "sm86" else set()  # it would not pay
    expected = {*SWEEPING, "row_deltas", "find_suspects"} - absent
    assert {kernel.name for kernel in launched} == expected
    for kernel in launched:
        _assert_sound(kernel, architecture)
        assert not re.search(r"(ld|st)\.global\S*\.[bu]16", kernel.asm["ptx"]), "not vectorised"
        if kernel.name in SWEEPING:
            used = resources(kernel)
            assert used.product == ("HGMMA" if architecture == "sm90" else "HMMA")
            assert "cp.async" in kernel.asm["ptx"], "not pipelined"
            assert used.spills < 0.05 * used.instructions


@pytest.mark.parametrize(
    ("architecture", "kind", "dtype"),
    [
        _needs("gfx942", "curvature", torch.bfloat16),
        _needs("gfx950", "backward", torch.float16),
        _needs("gfx942", "forward", torch.float32),
        _needs("gfx950", "forward", torch.float32),
    ],
)
def test_kernels_compile_for_amd(architecture, kind, dtype):
    with dry_run(architecture) as launched:
        _fused_and_not(kind, *_tensors(dtype=dtype))
    assert launched
    for kernel in launched:
        _assert_sound(kernel, architecture)


def _with_small_tiles():
    """They compile several times faster."""
    return mock.patch.object(configs, "candidates", return_value=[configs.Config(64, 16, 4, 2)])


@pytest.mark.parametrize("architecture", ["sm90", _needs("gfx942")])
def test_every_option_compiles(architecture):
    options = {"q_segment_ids": torch.zeros(2, 40, dtype=torch.int64), "q_offset": [0, 1]}
    options |= {"softcap": 5.0, "dropout_p": 0.1}
    learned = {"attn_mask": torch.zeros(40, 40), "alibi_slopes": torch.ones(4)}
    with dry_run(architecture) as launched, _with_small_tiles():
        _fused_and_not("curvature", *_tensors(dim=12), learned, **options)
    small = {"row_deltas", "find_suspects", "survey", "plan_tiles", "hash_tokens"}
    assert {kernel.name for kernel in launched} == {*SWEEPING, *small}
    for kernel in launched:
        _assert_sound(kernel, architecture)


def _with_program(q, k, v, table, reach):
    def score_mod(s, b, h, i, j):
        return s.tanh() * (reach / 8) + table[h, (i - j) % len(table[0])]

    def mask_mod(b, h, i, j):
        return ~(i // reach < j // reach)

    return (fa.flash_attn_func(q, k, v, score_mod=score_mod, mask_mod=mask_mod),)


def test_a_program_compiles_once_for_any_numbers_and_tensors():
    binaries = set()
    for table, reach in ((torch.zeros(4, 16), 16), (torch.zeros(3, 9)[:, 1::2].T, 1)):
        with dry_run("sm90") as launched, _with_small_tiles(), fa.use_backend("triton"):
            curvatures(partial(_with_program, reach=reach), (*_tensors(dim=16), table))
        binaries.add(tuple(kernel.hash for kernel in launched))
    assert len(binaries) == 1
    assert {kernel.name for kernel in launched} == {
        *{*SWEEPING} - {"fused_tangent"},  # since the table's indices need checking
        "row_deltas",
        "find_suspects",
        "survey",
        "plan_tiles",
    }
    assert any(re.search(r"\b(atom|red)\.\S*add\.f64", kernel.asm["ptx"]) for kernel in launched)


@pytest.mark.parametrize(
    ("fused", "dim", "replaced"),
    [
        ("fused tangent", 128, ("forward", "tangent")),
        ("fused curvature dk dv", 64, ("backward dk dv", "curvature dk dv")),
    ],
)
def test_a_fused_loop_costs_less_than_those_that_it_replaces(fused, dim, replaced):
    def cost(sweep):
        config = configs.candidates(sweep, "sm90", 2, dim)[0]
        used = resources(*compile_sweep(sweep, config, "sm90", torch.bfloat16, dim))
        assert used.spills < 0.05 * used.instructions
        return used.instructions * config.warps / (config.own * config.other)

    assert cost(fused) < sum(map(cost, replaced))


def test_softcap_and_dropout_less_than_double_a_loop():
    sweep, config = "tangent", configs.candidates("tangent", "sm90", 2, 128)[0]
    plain, with_both = (
        resources(*compile_sweep(sweep, config, "sm90", torch.bfloat16, 128, **options))
        for options in ({}, {"softcap": 30.0, "dropout_p": 0.1})
    )
    assert with_both.instructions < 2 * plain.instructions


def test_a_remembered_binary_is_launched_as_it_was_at_first():
    def summary(launch):
        kinds = tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), launch.arguments)
        return launch.kernel, launch.programs, kinds

    launches, tensors = [], _tensors(dim=128)
    with dry_run("sm90", lambda launch: launches.append(summary(launch))):
        differentiate("curvature", *tensors)
        first = len(launches)
        with mock.patch.object(triton, "compile", side_effect=AssertionError):
            differentiate("curvature", *tensors)
    assert launches[first:] == launches[:first]


def _fused_operands(kernel, instruction):
    """The results of fused multiply-adds that this instruction reads."""
    ptx = kernel.asm["ptx"]
    fused = set(re.findall(r"fma\.rn\.f32\s+(%\w+)", ptx))
    reads = re.findall(rf"\b{instruction}\S*\.f32\s+%\w+,([^;]+);", ptx)
    assert reads
    return fused & set(re.findall(r"%\w+", " ".join(reads)))


def test_forward_subtracts_the_peak_from_the_scores_that_it_came_from():
    """Fused, raw * scale - peak is the product's rounding error: thousands, for scores of 1e10."""
    for kind in ("forward", "tangent"):
        with dry_run("sm90") as launched:
            differentiate(kind, *_tensors(dim=128))
        assert not _fused_operands(launched[0], "ex2")


def test_edge_tiles_round_each_score_as_the_forward_pass_does():
    """LLVM and ptxas may fuse a `mul` into a sum, but must leave an `fma` of 0 as it is."""
    with dry_run("sm90") as launched, unfused():
        differentiate("curvature", *_tensors(dim=128))
    for kernel in launched:
        if kernel.name in SWEEPING[1:]:
            ptx = kernel.asm["ptx"]
            rounded = re.findall(r"fma\.rn\.f32\s[^;]*, 0f00000000;", ptx)
            in_each_loop = len(re.findall(r"\bex2\.", ptx)) // 2
            assert len(rounded) >= in_each_loop > 0
            assert len(_fused_operands(kernel, "ex2")) <= in_each_loop


def test_fp32_takes_three_products_unless_tf32_is_allowed():
    counts = []
    for setting in ("high", "highest"):
        torch.set_float32_matmul_precision(setting)
        with dry_run("sm86") as launched, _with_small_tiles():
            differentiate("forward", *_tensors(dim=16, dtype=torch.float32))
        counts.append(len(re.findall(r"mma\.sync\S*tf32", launched[0].asm["ptx"])))
    assert counts[1] == 3 * counts[0] > 0


def _dense(length, dim=8, **options):
    sizes = {"batch": length % 3 + 1, "heads": length % 2 + 1, "kv_heads": 1}
    return _tensors(length, dim, **sizes, **options), {}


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


def _count_binaries(make, kind, architecture):
    binaries = set()
    for length in (1, 16, 31, 258):
        tensors, options = make(length)
        with dry_run(architecture) as launched:
            differentiate(kind, *tensors, **options)
        binaries.add(tuple(kernel.hash for kernel in launched))
    return len(binaries)


def test_a_new_length_never_recompiles():
    """These are the kernels of the first test, so Triton's cache holds them."""
    assert _count_binaries(partial(_dense, dim=128, dtype=torch.float16), "curvature", "sm86") == 1


@pytest.mark.parametrize(("make", "kind"), [(_masked, "forward"), (_packed, "backward")])
def test_a_new_length_of_masked_or_packed_input_never_recompiles(make, kind):
    with _with_small_tiles():
        assert _count_binaries(make, kind, "sm80") == 1


def test_a_configuration_that_does_not_fit_falls_to_the_next():
    with dry_run("sm86") as launched:
        differentiate("forward", *_tensors(dim=128, dtype=torch.float16))
    too_little = launched[0].metadata.shared - 1
    with dry_run("sm86", shared_memory=too_little) as launched:
        for _ in range(2):
            differentiate("forward", *_tensors(dim=128, dtype=torch.float16))
    second = configs.candidates("forward", "sm86", 2, 128)[1]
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
    with dry_run("sm86", shared_memory=64) as launched, _choosing_as_on_a_gpu():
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
        dry_run("sm86") as launched,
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
