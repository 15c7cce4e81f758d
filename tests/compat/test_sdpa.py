"""The drop-in for torch's scaled_dot_product_attention, against torch's unfused kernel."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from flash_attn_func import scaled_dot_product_attention as sdpa
from tests.support.compare import curvatures, func_gradients, gradients, outputs, tangents
from tests.support.tools import randn


def unfused(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def assert_same(derivative, tensors, ours=sdpa, theirs=unfused, **options):
    actual = derivative(lambda *xs: (ours(*xs, **options),), tensors)
    expected = derivative(lambda *xs: (theirs(*xs, **options),), tensors)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@st.composite
def calls(draw):
    """The shapes of the differentiable tensors, that of a bool mask, and the options."""

    def shrunk(shape):
        sizes = [draw(st.sampled_from([size, size, 1])) for size in shape]
        return sizes[draw(st.sampled_from([0, 0, 0, len(shape) // 2, len(shape)])) :]

    leading = draw(st.lists(st.integers(2, 3), max_size=4))
    length_q, length_k = draw(st.integers(1, 6)), draw(st.integers(1, 6))
    options = {"scale": draw(st.sampled_from([None, 0.7]))}
    q, k, v = shrunk(leading), shrunk(leading), shrunk(leading)
    if draw(st.booleans()):
        options["enable_gqa"] = True
        q, k, v = q + [6], *(x + [draw(st.sampled_from([1, 2, 3, 6]))] for x in (k, v))
    scores = [*torch.broadcast_shapes(q, k[:-1] + [1] if "enable_gqa" in options else k)]
    shapes = [q + [length_q, 4], k + [length_k, 4], v + [length_k, draw(st.sampled_from([4, 3]))]]
    kind = draw(st.sampled_from(["none", "causal", "bool", "float", "float"]))
    mask = shrunk(scores + [length_q, length_k])
    options["is_causal"] = kind == "causal"
    return shapes + [mask] * (kind == "float"), mask if kind == "bool" else None, options


@pytest.mark.parametrize("derivative", [outputs, gradients, tangents, curvatures])
@given(call=calls())
def test_matches_torch(derivative, call):
    shapes, bool_mask, options = call
    torch.manual_seed(0)
    if bool_mask is not None:
        options = options | {"attn_mask": torch.rand(bool_mask) < 0.7}
    assert_same(derivative, tuple(randn(*shape) for shape in shapes), **options)


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (0, None, None, None), (None, None, None, 0)])
def test_per_sample_gradients_with_a_mask_over_some_batch_axes(in_dims):
    shapes = (2, 3, 2, 5, 4), (2, 3, 2, 6, 4), (2, 3, 2, 6, 4), (1, 3, 1, 5, 6)
    tensors = [randn(*[4] * (dim == 0), *s) for s, dim in zip(shapes, in_dims, strict=True)]

    def per_sample(attention):
        gradient = func.grad(lambda *xs: attention(*xs).sin().sum(), (0, 1, 2, 3))
        return func.vmap(gradient, in_dims)(*tensors)

    def plain(q, k, v, mask):
        return (q @ k.mT / 2 + mask).softmax(-1) @ v

    torch.testing.assert_close(per_sample(sdpa), per_sample(plain))


@pytest.mark.parametrize("derivative", [gradients, func_gradients])
def test_each_element_of_an_expanded_mask_has_its_own_gradient(derivative):
    x = randn(2, 3, 2, 5, 4)
    assert_same(derivative, (x, x.sin(), x.cos(), randn(3, 1, 1, 5).expand(2, 3, 2, 5, 5)))


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.bytes = max(self.bytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("spans", [(1, 1, 1), (2, 1, 1), (1, 3, 1), (2, 1, 4)])
def test_a_mask_is_not_copied_out(spans, expanded):
    x = torch.randn(2, 3, 4, 2, 64, 1)
    mask = torch.randn(*spans, 1, 64, 64)
    with LargestAllocation() as largest:
        out = sdpa(x, x, x, mask.expand(2, 3, 4, 2, 64, 64) if expanded else mask)
    assert largest.bytes <= mask.nbytes
    torch.testing.assert_close(out, unfused(x, x, x, mask))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("lengths", [(3, 5), (4, 4), (5, 3)])
@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(make_bias, lengths):
    tensors = randn(2, 2, lengths[0], 4), randn(2, 2, lengths[1], 4), randn(2, 2, lengths[1], 4)
    diagonal = lengths[1] - lengths[0] if make_bias is causal_lower_right else 0
    visible, bias = torch.ones(lengths, dtype=torch.bool).tril(diagonal), make_bias(*lengths)
    assert_same(curvatures, tensors, lambda *xs: sdpa(*xs, bias), lambda *xs: unfused(*xs, visible))


def test_causal_and_a_mask_both_apply():
    q, k, mask = randn(2, 2, 3, 4), randn(2, 2, 5, 4), torch.rand(3, 5) < 0.7
    torch.testing.assert_close(sdpa(q, k, k, mask, is_causal=True), unfused(q, k, k, mask.tril()))


@pytest.mark.parametrize("empty", ["batch", "heads", "length_q", "length_k", "dim", "dim_v"])
def test_empty_axes(empty):
    sizes = {"batch": 2, "heads": 2, "length_q": 3, "length_k": 5, "dim": 4, "dim_v": 6, empty: 0}
    batch, heads, length_q, length_k, dim, dim_v = sizes.values()
    tails = (length_q, dim), (length_k, dim), (length_k, dim_v)
    tensors = tuple(randn(batch, heads, *tail) for tail in tails)

    def plain(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    assert_same(outputs, tensors, theirs=plain)
    assert_same(gradients, tensors, theirs=plain)


@pytest.mark.parametrize("probability", [0.25, 1.0])
def test_dropout_rescales_the_weights_it_keeps(probability):
    q, identity = randn(2, 2, 32, 4), torch.eye(32, dtype=torch.float64)
    weights = sdpa(q, q, identity, dropout_p=probability)
    kept = weights != 0
    assert float(kept.double().mean()) == pytest.approx(1 - probability, abs=0.03)
    torch.testing.assert_close(weights * (1 - probability), unfused(q, q, identity) * kept)


def test_a_tensor_scale_is_differentiable():
    tensors = randn(2, 3, 4), randn(2, 5, 4), randn(2, 5, 4), randn()

    def prescaled(q, k, v, scale):
        return unfused(q * scale, k, v, scale=1.0)

    assert_same(gradients, tensors, lambda q, k, v, s: sdpa(q, k, v, scale=s), prescaled)


@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4), (2, 3, 5, 4), (2, 2, 3, 5, 4)])
def test_contiguous_input_gives_contiguous_output(shape):
    x = torch.randn(shape)
    assert sdpa(x, x, x).is_contiguous()


def test_transposed_input_gives_output_that_transposes_back():
    x = torch.randn(2, 5, 3, 4).transpose(1, 2)
    assert sdpa(x, x, x).transpose(1, 2).is_contiguous()


def test_autocast_casts_as_torch_does():
    q, v, mask = torch.randn(2, 2, 5, 4), torch.randn(2, 2, 5, 4).bfloat16(), torch.randn(5, 5)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = sdpa(q, q, v, mask), F.scaled_dot_product_attention(q, q, v, mask)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-5)


@pytest.mark.filterwarnings("ignore:flash_attn_func leaves nested tensors")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_go_to_torch():
    pieces = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    x = torch.nested.nested_tensor([piece.transpose(0, 1) for piece in pieces])
    for out, piece in zip(sdpa(x, x, x).unbind(), pieces, strict=True):
        torch.testing.assert_close(out, unfused(*[piece.transpose(0, 1)] * 3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(4)}, ValueError, r"query must have shape .* got \(4,\)"),
        ({"key": [1.0]}, TypeError, r"key must be a dense tensor, got \[1.0\]"),
        ({"key": torch.ones(2, 4, 5, 3)}, ValueError, "one last dimension"),
        ({"value": torch.ones(2, 4, 6, 4)}, ValueError, "one length"),
        ({"key": torch.ones(2, 2, 5, 4)}, ValueError, "enable_gqa=True"),
        ({"key": torch.ones(2, 3, 5, 4), "enable_gqa": True}, ValueError, "must divide"),
        ({"value": torch.ones(2, 4, 5, 4).double()}, TypeError, "one dtype"),
        ({"attn_mask": torch.ones(3, 5).long()}, TypeError, "attn_mask .* torch.int64"),
        ({"attn_mask": torch.ones(5, 3)}, ValueError, r"attn_mask .* \(5, 3\)"),
        ({"attn_mask": torch.ones(2, 2, 4, 3, 5)}, ValueError, "attn_mask"),
        ({"attn_mask": torch.ones(3, 5, device="meta")}, ValueError, "attn_mask .* meta"),
        ({"attn_mask": causal_lower_right(2, 5)}, ValueError, r"\(3, 5\), got \(2, 5\)"),
        ({"attn_mask": causal_upper_left(3, 5), "is_causal": True}, ValueError, "is_causal"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p .* 1.5"),
        ({"scale": "big"}, TypeError, "^scale .* 'big'"),
        ({"scale": torch.inf}, ValueError, "^scale .* inf"),
        ({"is_causal": "yes"}, TypeError, "is_causal .* 'yes'"),
    ],
)
def test_bad_input(change, error, message):
    key = torch.ones(2, 4, 5, 4)
    with pytest.raises(error, match=message):
        sdpa(**{"query": torch.ones(2, 4, 3, 4), "key": key, "value": key} | change)


class SelfAttention(torch.nn.Module):
    def forward(self, x, mask):
        return sdpa(x, x, x, mask, is_causal=True)


def test_is_one_node_to_fx():
    traced = torch.fx.symbolic_trace(SelfAttention())
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [sdpa]
    x, mask = randn(2, 5, 4), randn(5)
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(traced))(x, mask), SelfAttention()(x, mask)
    )


def test_is_one_node_to_dynamo_with_a_causal_bias():
    calls = []

    def backend(graph_module, _):
        calls.extend(node for node in graph_module.graph.nodes if node.op.startswith("call"))
        return graph_module

    q, k, bias = randn(2, 2, 3, 4), randn(2, 2, 5, 4), causal_lower_right(3, 5)
    compiled = torch.compile(lambda *xs: sdpa(*xs), backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(q, k, k, bias), unfused(q, k, k, bias))
    assert len(calls) == 1


def test_compiled_tangents_and_dynamic_shapes():
    def tangent(x, mask, attention=sdpa):
        return func.jvp(lambda x: attention(x, x, x, mask), (x,), (x.cos(),))[1]

    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    for length in (5, 6):
        x, mask = randn(2, 3, 2, length, 4), randn(3, 1, length, length)
        torch.testing.assert_close(compiled(x, mask), tangent(x, mask, unfused))


def test_exports_with_a_dynamic_length():
    length = torch.export.Dim("length")
    program = torch.export.export(
        SelfAttention(), (randn(2, 3, 5, 4), randn(5)), dynamic_shapes=({2: length}, {0: length})
    )
    x, mask = randn(2, 3, 9, 4), randn(9)
    torch.testing.assert_close(program.module()(x, mask), SelfAttention()(x, mask))


def test_results_can_be_edited_while_a_mode_watches_the_operators():
    x = torch.randn(2, 2, 5, 4, requires_grad=True)
    with FlopCounterMode(display=False):
        out = sdpa(x.transpose(1, 2).contiguous().transpose(1, 2), x, x)
        other = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(sdpa(other, x, x).sum(), other, create_graph=True)
    for result in (out, gradient):
        doubled = 2 * result.detach()
        assert torch.equal(result.mul_(2), doubled)
