"""What we rely on in each private torch API."""

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from flash_attn_func import _torch_internals as internals
from flash_attn_func._torch_internals import cpu_attention, legacy_vmap

X = torch.ones(3)


def observed(transform, probe):
    """What `probe` says of the argument of a function under `transform`."""
    seen = []

    def function(x):
        seen.append(probe(x))
        return x.sum()

    transform(function)(X)
    return seen[0]


def jvp(function):
    return lambda x: func.jvp(function, (x,), (x,))[1]


def dual(function):
    def run(x):
        with forward_ad.dual_level():
            return function(forward_ad.make_dual(x, x))

    return run


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, "plain"),
        (func.grad, "plain active wrapped derivative"),
        (func.vmap, "active wrapped vmapped"),
        (jvp, "active wrapped forward derivative"),
        (dual, "plain forward derivative"),
        (lambda f: func.grad(lambda x: func.grad(f)(x).sum()), "active wrapped derivative"),
        (lambda f: func.vmap(func.grad(f)), "active wrapped vmapped derivative"),
    ],
)
def test_seeing_transforms(transform, expected):
    def probe(x):
        facts = {
            "plain": internals.only_one_backward_in_sight(),
            "active": internals.transforms_active(),
            "wrapped": internals.is_transformed(x),
            "vmapped": internals.is_vmapped(x),
            "forward": internals.forward_mode_active(),
            "derivative": internals.may_carry_derivative(x),
        }
        return " ".join(name for name, holds in facts.items() if holds)

    assert observed(transform, probe) == expected


def test_outside_transforms():
    def probe(_):
        with internals.outside_transforms():
            return internals.is_transformed(torch.zeros(1))

    assert not observed(func.grad, probe)


def test_transforms_reach_an_operators_front_kernel_first():
    with torch.library._scoped_library("front_key_probe", "DEF") as library:
        library.define("which(Tensor x) -> int")
        library.impl("which", lambda x: 1, internals.TRANSFORM_DISPATCH_KEY.name)
        library.impl("which", lambda x: 0, "CompositeExplicitAutograd")
        assert torch.ops.front_key_probe.which(X) == 0
        for transform in (func.grad, func.vmap, jvp):
            assert observed(transform, torch.ops.front_key_probe.which) == 1


class Cube(internals.LeanFunction):
    @staticmethod
    def forward(_, x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx, cotangent):
        return None, 3 * ctx.saved_tensors[0] ** 2 * cotangent

    @staticmethod
    def jvp(ctx, _, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


def test_applying_a_function():
    def cube(x):
        return Cube.apply("header", x)

    x = torch.tensor(2.0, requires_grad=True)
    escaped = observed(lambda f: lambda _: func.grad(f)(x), lambda x: x)
    assert func.grad(cube)(x) == torch.autograd.grad(cube(escaped), x)[0] == 12
    assert dual(lambda x: forward_ad.unpack_dual(cube(x)).tangent)(x) == 24


class Subclass(torch.Tensor):
    pass


def test_whatever_could_observe_an_operator_keeps_the_dispatcher_in_use():
    with torch.inference_mode():
        assert internals.dispatch_is_idle([torch.ones(1)])
    assert internals.dispatch_is_idle([X, torch.nn.Parameter(X)])
    negated, zero = torch.ones(1, dtype=torch.cfloat).conj().imag, torch._efficientzerotensor(1)
    functional = torch._to_functional_tensor(X)
    for tensor in (X.to("meta"), X.as_subclass(Subclass), negated, zero, functional):
        assert not internals.dispatch_is_idle([X, tensor])
    for context in (FlopCounterMode(display=False), torch.device("cpu"), torch.profiler.profile()):
        with context:
            assert not internals.dispatch_is_idle([X])


@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(
            lambda f: torch.jit.trace(f, X, check_trace=False), marks=pytest.mark.torchscript
        ),
        lambda f: make_fx(f)(X),
        lambda f: make_fx(f, pre_dispatch=True)(X),
    ],
)
def test_a_tracer_keeps_the_dispatcher_in_use(trace):
    seen = []

    def probe(x):
        seen.append(internals.dispatch_is_idle([x]))
        return x + 1

    trace(probe)
    assert seen == [False]


def test_guards():
    x = torch.ones(2, 2, requires_grad=True)
    with internals.below_autograd():
        assert not (x * 2).requires_grad
    with torch.autocast("cpu"), internals.plain_tensor_ops(x):
        product = x @ x
        assert (product.dtype, product.requires_grad, product[0]._base) == (x.dtype, False, None)


@pytest.mark.parametrize("batched", [False, True])
def test_inside_a_backward_pass(batched):
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    scaled = b * 2
    result, seen = a * scaled, []

    def hook(gradient):
        reached = [internals.backward_will_reach(n) for n, _ in result.grad_fn.next_functions]
        legacy = legacy_vmap.is_legacy_batched(gradient)
        seen.extend([internals.may_be_reentrant_rerun(), legacy, reached])

    result.register_hook(hook)
    torch.autograd.grad(result, a, torch.eye(2) if batched else X[:2], is_grads_batched=batched)
    assert seen == [True, batched, [True, False]]
    assert not internals.may_be_reentrant_rerun()


@pytest.mark.parametrize("reentrant", [False, True])
def test_telling_the_two_kinds_of_rerun_apart(reentrant):
    seen = []

    def layer(x):
        seen.append(internals.may_be_reentrant_rerun())
        return x.sin()

    checkpoint(layer, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [False, reentrant]


def test_peeling_the_older_vmap():
    rows = torch.arange(6.0).view(3, 2)
    batched = legacy_vmap.batched(legacy_vmap.batched(rows, 1), 3)
    assert (legacy_vmap.innermost_level(rows), legacy_vmap.innermost_level(batched)) == (0, 3)
    assert legacy_vmap.unbatched(batched, 2) is None
    assert torch.equal(legacy_vmap.unbatched(legacy_vmap.unbatched(batched, 3), 1), rows)


def test_has_values():
    assert internals.has_values(X)
    assert not internals.has_values(X.to("meta"))
    with FakeTensorMode():
        assert not internals.has_values(torch.ones(1))
        with FunctionalTensorMode():
            assert not internals.has_values(torch.ones(1))


def test_views_share_a_version():
    tensor = torch.ones(2)
    before = internals.version(tensor[None])
    tensor[0] = 0
    assert internals.version(tensor[None]) > before


def test_assert_on_device():
    internals.assert_on_device(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")


def test_softmax_backward_in_place():
    p, x = torch.randn(2, 3, 37).softmax(-1), torch.randn(2, 3, 37)
    expected = p * (x - (p * x).sum(-1, keepdim=True))
    internals.softmax_backward(x, p, out=x)
    assert_close(x, expected)


def test_the_processor_probes_exist():
    assert (
        cpu_attention.cpu_multiplies_natively(torch.bfloat16)
        is torch.cpu._is_avx512_bf16_supported()
    )
    assert (
        cpu_attention.cpu_multiplies_natively(torch.float16) is torch.cpu._is_amx_fp16_supported()
    )
