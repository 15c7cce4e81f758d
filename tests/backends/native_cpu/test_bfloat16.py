"""Products in bfloat16. Without the instructions, the build does their arithmetic in floats."""

import platform
import subprocess
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu
from flash_attn_func._backends.native_cpu import cache, toolchain
from flash_attn_func._backends.native_cpu.loading import Kernels

from ...support.cases import cases
from ...support.compare import check, curvatures, gradients, tangents
from ...support.tools import qkv
from .passes import PASSES

pytestmark = pytest.mark.usefixtures("on_native_cpu")
bfloat16_qkv = partial(qkv, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """Every bfloat16 call takes those products. Yields the kind of build of each launch."""
    log, run = [], native_cpu._run_variant
    monkeypatch.setattr(native_cpu, "has_bfloat16_dot_products", lambda: True)
    monkeypatch.setattr(native_cpu, "_FEWEST_BFLOAT16_ROWS", 0)
    monkeypatch.setattr(
        native_cpu, "_run_variant", lambda variant, x: log.append(variant.real) or run(variant, x)
    )
    return log


def attention(module, **options):
    return partial(module.flash_attn_func, return_lse=True, **options)


@pytest.mark.parametrize("derivative", PASSES[:4])
@settings(max_examples=settings().max_examples // 3)
@given(case=cases(dtypes=(torch.bfloat16,), dims=(1, 8, 16, 19, 48, 80)))
def test_first_and_second_derivatives(derivative, case):
    check(case, derivative, "native_cpu")


@pytest.mark.parametrize("derivative", PASSES)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"length_q": 130, "dim": 64}, {}),
        ({"length_q": 71, "length_k": 211, "dim": 19}, {"causal": True}),
        ({"length_q": 200, "dim": 128}, {"window_size": (37, 5), "softcap": 4.0}),
    ],
)
def test_the_error_is_below_plain_attentions(sizes, options, derivative, builds):
    tensors = bfloat16_qkv(batch=1, heads=2, kv_heads=1, **sizes)
    reference = attention(fa.reference, **options)
    exact = derivative(reference, tuple(x.double() for x in tensors))
    results = derivative(attention(fa, **options), tensors), derivative(reference, tensors), exact
    for ours, plain, expected in zip(*results, strict=True):
        assert (ours - expected).norm() <= (plain - expected).norm()
    assert set(builds) == {"bfloat16"}


@pytest.mark.usefixtures("at_each_width")
def test_a_step_at_each_width(builds):
    tensors, options = bfloat16_qkv(75, 150, dim=41), {"window_size": (90, 3)}
    exact = gradients(attention(fa.reference, **options), [x.double() for x in tensors])
    for ours, expected in zip(gradients(attention(fa, **options), tensors), exact, strict=True):
        assert (ours - expected).norm() <= 2**-8 * expected.norm()
    assert set(builds) == {"bfloat16"}


@pytest.mark.parametrize("sizes", [(300, 300), (2, 3000)], ids=["rows", "keys"])
def test_parts_on_several_threads_repeat_bitwise(sizes, set_threads):
    tensors = bfloat16_qkv(*sizes, batch=1, heads=1, kv_heads=1, dim=16)
    alone = [derivative(attention(fa), tensors) for derivative in PASSES[:4]]
    set_threads(3)
    first, second = ([d(attention(fa), tensors) for d in PASSES[:4]] for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, alone, atol=1e-3, rtol=2**-7)


@pytest.mark.parametrize("trouble", ["hidden NaN", "NaN query", "huge values", "no scale"])
def test_what_is_not_finite_gets_the_float_builds_results(trouble, builds, monkeypatch):
    q, k, v = bfloat16_qkv(40, dim=16)
    options = {"attn_mask": torch.arange(40) != 7, "softmax_scale": (trouble != "no scale") / 4}
    if trouble == "hidden NaN":
        k[:, 7] = v[:, 7] = torch.nan
    elif trouble == "NaN query":
        q[0, 3, 1, 2] = torch.nan
    elif trouble == "huge values":
        v *= 1e30
    results = [derivative(attention(fa, **options), (q, k, v)) for derivative in PASSES[:4]]
    assert builds[:2] == ["bfloat16", "float"]
    monkeypatch.setattr(native_cpu, "has_bfloat16_dot_products", lambda: False)
    expected = [derivative(attention(fa, **options), (q, k, v)) for derivative in PASSES[:4]]
    assert_close(results, expected, atol=0, rtol=0, equal_nan=True)


def test_a_large_part_common_to_all_values():
    """It costs the gradients nothing. It magnifies the rounding of the weights' tangents."""
    q, k, v = bfloat16_qkv(40, dim=16)
    tensors, reference = (q, k, v + 100), attention(fa.reference)
    wide = tuple(x.double() for x in tensors)
    for derivative in (gradients, curvatures):
        results = derivative(attention(fa), tensors), derivative(reference, wide)
        for ours, expected in zip(*results, strict=True):
            assert (ours - expected).abs().max() <= 2**-7 * expected.abs().max()
    ours, plain = (tangents(function, tensors)[0] for function in (attention(fa), reference))
    exact = tangents(reference, wide)[0]
    assert (ours - exact).norm() <= (plain - exact).norm()


def test_a_product_that_only_its_scale_keeps_finite(builds):
    q = torch.full((1, 16, 1, 16), 1e19, dtype=torch.bfloat16)
    assert fa.flash_attn_func(q, -q / 2, torch.ones_like(q)).eq(1).all()
    assert builds == ["bfloat16"]


def test_a_compiler_without_the_instructions_leaves_the_float_builds(builds, monkeypatch):
    def build(variant, compiler):
        assert variant.real == "bfloat16"
        raise toolchain.Unavailable("its build failed")

    tensors = bfloat16_qkv(20)
    with monkeypatch.context() as floats:
        floats.setattr(native_cpu, "has_bfloat16_dot_products", lambda: False)
        expected = gradients(attention(fa), tensors)
    find = cache.find
    monkeypatch.setattr(cache, "find", lambda x, y: None if x.real == "bfloat16" else find(x, y))
    monkeypatch.setattr(cache, "build", build)
    monkeypatch.setattr(native_cpu, "kernels", Kernels())
    assert_close(gradients(attention(fa), tensors), expected, atol=0, rtol=0)
    assert builds[-1] == "float"


def test_huge_scores(builds):
    """Each row attends to one key, so rounding its weights changes nothing."""
    q, k, v = bfloat16_qkv(70, batch=1, dim=80)
    tensors = 1e3 * q, 1e3 * k, v
    for derivative in PASSES[:4]:
        ours = derivative(lambda *x: (fa.flash_attn_func(*x),), tensors)
        exact = derivative(
            lambda *x: (fa.reference.flash_attn_func(*x),), tuple(x.double() for x in tensors)
        )
        assert_close(ours, [x.bfloat16() for x in exact])
    assert set(builds) == {"bfloat16"}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("avx2 avx512_bf16", True),
        ("avx512_bf16 amx_bf16", False),
        ("svebf16 bf16", True),
        ("avx2", False),
    ],
)
def test_which_processors_use_them(features, expected, monkeypatch):
    monkeypatch.setattr(
        toolchain, "describe_machine", lambda: repr(("linux", f"flags : {features}\n"))
    )
    assert toolchain.has_bfloat16_dot_products.__wrapped__() == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
def test_avx512_gets_the_instruction():
    source = """
        #include "variant.h"
        #include "couples.h"
        void add(Vector* x) { add_product(x[0], x[1], x[2]); }
    """
    flags = toolchain.flags(toolchain.BFLOAT16_VARIANTS[0]) + ["-mavx512bf16", "-mavx512vl"]
    command = [
        *toolchain.find_compiler(),
        *flags,
        f"-I{toolchain.SOURCES}",
        "-S",
        "-o-",
        "-xc++",
        "-",
    ]
    assembly = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    assert "vdpbf16ps %zmm" in assembly.stdout
