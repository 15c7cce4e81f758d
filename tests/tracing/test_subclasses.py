"""Tensor subclasses in the public functions, and the warnings when attention goes round us."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import flash_attn_func as fa
from flash_attn_func import _warnings
from tests.support.tools import Calls, randn

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")


@pytest.fixture(autouse=True)
def _no_warning_yet(monkeypatch):
    monkeypatch.setattr(_warnings, "warned", set())


class Bare(Tensor):
    pass


class Weight(nn.Parameter):
    pass


class Traced(Tensor):
    """Its metadata is the number of functions that led to it."""

    steps = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, cls):
                tensor.steps = 1 + max(getattr(x, "steps", 0) for x in args)
        return result


def scans(x):
    """A batch as MONAI's loader makes it."""
    from monai.data import MetaTensor, list_data_collate

    return list_data_collate([MetaTensor(row, meta={"patient": i}) for i, row in enumerate(x)])


CARRIERS = {
    "bare": lambda x: x.as_subclass(Bare),
    "parameter": Weight,
    "torch function": lambda x: x.as_subclass(Traced),
    "monai": scans,
}
CARRIER_NAMES = [  # MONAI scripts functions as it is imported
    pytest.param(name, marks=[pytest.mark.torchscript] if name == "monai" else [])
    for name in CARRIERS
]


def unfused(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


@fa.replace_sdpa()
def replaced(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def heads_second(q, k, v):
    return unfused(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


# name: ours, and the same in torch
FUNCTIONS = {
    "drop-in": (fa.scaled_dot_product_attention, unfused),
    "replace_sdpa": (replaced, unfused),
    "flex": (fa.flex_attention, unfused),
    "flash": (fa.flash_attn_func, heads_second),
}


def plain(x):
    return x.as_subclass(Tensor)


def derivatives(attention, x):
    """Those that torch's fused kernels lack, by autograd and by torch.func."""
    direction = plain(x).detach().cos()

    def loss(x):
        return attention(x, x, x).sin().sum()

    x = x.requires_grad_()
    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
    (second,) = torch.autograd.grad((gradient * direction).sum(), x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, direction))).tangent
    product = func.jvp(func.grad(loss), (x,), (direction,))[1]
    captured = func.jvp(lambda q: attention(q, x, x), (direction,), (direction,))[1]
    return [plain(y) for y in (gradient, second, tangent, product, captured)]


@pytest.mark.parametrize("carrier", CARRIER_NAMES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_metadata_costs_no_derivative(name, carrier):
    ours, theirs = FUNCTIONS[name]
    x = randn(2, 3, 5, 4)
    assert_close(derivatives(ours, CARRIERS[carrier](x.clone())), derivatives(theirs, x))


def metadata(x):
    patients = str(x.meta["patient"]) if hasattr(x, "meta") else None
    return type(x), getattr(x, "steps", None), getattr(x, "is_batch", None), patients


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("carrier", CARRIER_NAMES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_is_dressed_as_torchs(name, carrier, position):
    qkv = [randn(2, 3, 5, 4) for _ in range(3)]
    qkv[position] = CARRIERS[carrier](qkv[position])
    assert metadata(FUNCTIONS[name][0](*qkv)) == metadata(unfused(*qkv))


@pytest.mark.parametrize(
    "mask", [randn(3, 5).as_subclass(Bare), causal_lower_right(3, 5), causal_upper_left(3, 5)]
)
def test_masks_and_a_learned_scale_beside_a_subclass(mask):
    q, k, scale = randn(2, 2, 3, 4), randn(2, 2, 5, 4), randn()

    def derivative(q):
        def attend(scale):
            return fa.scaled_dot_product_attention(q, k, k, mask, scale=scale)

        return plain(func.jvp(attend, (scale,), (scale,))[1])

    expected = func.jvp(lambda s: unfused(q * s, k, k, mask, scale=1.0), (scale,), (scale,))[1]
    assert_close(derivative(q.as_subclass(Bare)), plain(expected))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_score_mod_captures_a_subclass_of_parameter(compiled):
    x, table = randn(1, 2, 5, 4), Weight(randn(2, 5))

    def ours(x):
        return fa.flex_attention(x, x, x, lambda score, b, h, i, j: score + table[h, j])

    def with_gradient(out):
        return out, torch.autograd.grad(out.sin().sum(), table)

    torch.compiler.reset()
    actual = (torch.compile(ours, backend="eager") if compiled else ours)(x)
    assert_close(with_gradient(actual), with_gradient(unfused(x, x, x, table[:, None])))


class Boxed:
    """No tensor, but torch's functions take it."""

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return cls(function(*args, **kwargs))


@pytest.mark.parametrize("attention", [fa.scaled_dot_product_attention, replaced])
def test_an_object_that_wraps_a_tensor_keeps_every_derivative(attention):
    def unboxed(q, k, v):
        return attention(Boxed(q), k, v).inner

    x = randn(2, 3, 5, 4)
    assert_close(derivatives(unboxed, x.clone()), derivatives(unfused, x))


def test_a_wrapper_gets_the_multi_head_attention_that_it_knows():
    class Selective(Boxed):
        @classmethod
        def __torch_function__(cls, function, *others):
            if function is not F.multi_head_attention_forward:
                return NotImplemented
            return super().__torch_function__(function, *others)

    x, layer = randn(5, 2, 4), nn.MultiheadAttention(4, 2).double()
    weights = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0
    arguments = x, x, 4, 2, *weights, layer.out_proj.weight, layer.out_proj.bias
    with fa.replace_sdpa(), Calls() as calls:
        boxed = F.multi_head_attention_forward(Selective(x), *arguments, need_weights=False)
    assert calls.counts["forward"] == 1
    assert_close(boxed.inner[0], layer(x, x, x)[0])


def test_the_flash_functions_refuse_a_causal_bias():
    x = randn(1, 3, 2, 4)
    with pytest.raises((TypeError, NotImplementedError), match="CausalBias"):
        fa.flash_attn_func(x, x, x, attn_mask=causal_upper_left(3, 3))


@pytest.mark.torchscript
@pytest.mark.parametrize("kind", ["monai", "torch"])
def test_a_layer_on_scans(kind):
    from monai.data import MetaTensor
    from monai.networks.blocks import SABlock

    if kind == "monai":
        run = SABlock(8, 2, use_flash_attention=True).double()
    else:
        layer = nn.MultiheadAttention(8, 2, batch_first=True).double()

        def run(x):
            return layer(x, x, x, need_weights=False)[0]

    def penalty_gradient(context):
        torch.manual_seed(0)
        x = scans(randn(2, 5, 8)).requires_grad_()
        with context:
            out = run(x)
        (gradient,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return metadata(out), plain(torch.autograd.grad(gradient.square().sum(), x)[0])

    actual, expected = map(penalty_gradient, (fa.replace_sdpa(), sdpa_kernel(SDPBackend.MATH)))
    assert actual[0] == expected[0]
    assert actual[0][0] is MetaTensor
    assert_close(actual[1], expected[1])


class Halved(Tensor):
    """Stores half its values, as a quantised tensor stores a multiple of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ == "__get__":
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = tree_map_only(cls, lambda x: plain(x) * 2, (args, kwargs or {}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_subclass_that_decodes_its_values_has_that_in_its_derivatives(name):
    ours, theirs = FUNCTIONS[name]
    q, k = randn(2, 3, 5, 4), randn(2, 3, 5, 4, requires_grad=True)

    def second(out):
        (gradient,) = torch.autograd.grad(out.sin().sum(), k, create_graph=True)
        return out, gradient, torch.autograd.grad(gradient.square().sum(), k)

    assert_close(second(ours(q, k.as_subclass(Halved), q)), second(theirs(q, k * 2, q)))


class OwnAttention(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            return "its own"
        if function is F.multi_head_attention_forward:
            return "its own", None
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("attention", [fa.scaled_dot_product_attention, replaced])
def test_a_subclass_keeps_its_own_attention(attention):
    x = randn(2, 3, 4)
    with pytest.warns(UserWarning, match="type OwnAttention .* plain tensors") as caught:
        results = [attention(x, x.as_subclass(OwnAttention), x) for _ in range(2)]
    assert results == ["its own"] * 2
    assert [warning.filename for warning in caught] == [__file__]


def test_a_subclass_keeps_its_own_multi_head_attention():
    x = torch.randn(3, 1, 8).as_subclass(OwnAttention)
    with fa.replace_sdpa():
        assert nn.MultiheadAttention(8, 2)(x, x, x, need_weights=False)[0] == "its own"


class Negating(Tensor):
    """A wrapper that changes torch's attention operator, and passes any other on."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        result = operator(*args, **kwargs)
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            result = -result[0], result[1]
        return tree_map_only(Tensor, cls, result)


@pytest.mark.parametrize("beneath_a_transform", [False, True])
@pytest.mark.parametrize("attention", [fa.scaled_dot_product_attention, replaced])
def test_a_dispatch_wrapper_goes_to_torch(attention, beneath_a_transform):
    def attend(x):
        return attention(x, x, x)

    x = randn(2, 3, 5, 4)
    with pytest.warns(UserWarning, match="type Negating .* plain tensors"):
        out = func.vjp(attend, Negating(x))[0] if beneath_a_transform else attend(Negating(x))
    assert_close(out.inner, -unfused(x, x, x))


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("level", [nullcontext, forward_ad.dual_level])
def test_a_dispatch_handler_can_call_attention(level, has_mask):
    class Serving(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return fa.scaled_dot_product_attention(x, x, x, mask)

    x, mask = randn(2, 3, 5, 4), randn(5, 5) if has_mask else None
    with level(), Serving():
        out = x.sin()
    assert_close(out, unfused(x, x, x, mask))


def test_the_result_of_a_collective_is_served():
    x = randn(2, 3, 5, 4)
    with Calls() as calls:
        out = fa.scaled_dot_product_attention(AsyncCollectiveTensor(x), x, x)
    assert calls.counts["forward"] == 1
    assert_close(out + 0, unfused(x, x, x))


@pytest.mark.parametrize("subclass", [Bare, Halved])
@pytest.mark.parametrize("name", ["drop-in", "flash"])
def test_compiled(name, subclass):
    ours, _ = FUNCTIONS[name]
    x = randn(2, 3, 5, 4)
    args = x, x.as_subclass(subclass), x
    torch.compiler.reset()
    fullgraph = subclass is Bare and torch.__version__ >= "2.8"  # where torch traces it too
    actual = torch.compile(lambda *args: ours(*args), backend="eager", fullgraph=fullgraph)(*args)
    assert type(actual) is type(ours(*args))
    assert_close(plain(actual), plain(ours(*args)))


@pytest.mark.parametrize("compiled", [False, True])
def test_need_weights_warns_once(compiled):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8)

    def run(need_weights):
        return layer(x, x, x) if need_weights else layer(x, x, x, need_weights=False)

    expected = run(True)
    torch.compiler.reset()
    run = torch.compile(run, backend="eager", fullgraph=True) if compiled else run
    with fa.replace_sdpa():
        run(False)
        with pytest.warns(UserWarning, match="Pass need_weights=False") as caught:
            assert_close([run(True), run(True)], [expected] * 2)
    assert len([warning for warning in caught if "need_weights" in str(warning.message)]) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("through", ["drop-in", "layer", "layer in a block"])
@torch.no_grad()
def test_nested_tensors_warn(through):
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)])
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    call = layer if through == "layer" else lambda *args, **kwargs: layer(*args, **kwargs)
    attend = fa.replace_sdpa(call)
    with pytest.warns(UserWarning, match="nested .* flash_attn_varlen_func"):  # noqa: PT031
        if through != "drop-in":
            attend(x, x, x, need_weights=False)
        else:
            fa.scaled_dot_product_attention(*[x.unsqueeze(1)] * 3)
