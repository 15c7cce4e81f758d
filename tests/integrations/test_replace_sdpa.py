"""replace_sdpa(). It also pins the private torch behaviour in interception.py and reruns.py."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed._composable import checkpoint as checkpoint_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import _CheckpointFrame, checkpoint

import flash_attn_func as fa
from flash_attn_func import exact_derivatives, replace_sdpa
from tests.support.tools import Calls, run_python


def uses_ours(function):
    with Calls() as calls:
        function()
    return bool(calls.counts)


def is_replaced(attention=imported_earlier):
    x = torch.ones(1, 2, 3, 4)
    return uses_ours(lambda: attention(x, x, x))


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def patched_attributes():
    return (
        vars(BackwardCFunction).get("__init__"),
        _CheckpointFrame.__init__,
        vars(nn.MultiheadAttention).get("__call__"),
        torch.backends.mha.get_fastpath_enabled,
    )


@pytest.mark.parametrize(
    "attention",
    [
        imported_earlier,
        lambda *xs: F.scaled_dot_product_attention(*xs),
        lambda q, k, v: imported_earlier(query=q, key=k, value=v, scale=0.5, enable_gqa=True),
        torch.ops.aten.scaled_dot_product_attention,
        torch.ops.aten.scaled_dot_product_attention.default,
    ],
)
def test_every_way_to_call_it(attention):
    with replace_sdpa():
        assert is_replaced(attention)
    assert not is_replaced(attention)


def test_a_causal_bias_made_in_the_block():
    q, k = torch.randn(1, 2, 2, 4), torch.randn(1, 2, 3, 4)
    with replace_sdpa():
        bias = causal_lower_right(2, 3)
        assert uses_ours(lambda: imported_earlier(q, k, k, bias))
        actual = imported_earlier(q, k, k, bias)
    torch.testing.assert_close(actual, imported_earlier(q, k, k, bias))


def test_nests_and_restores_on_error():
    before = patched_attributes()

    @replace_sdpa()
    def fail():
        assert is_replaced()
        raise KeyError

    with replace_sdpa():
        with pytest.raises(KeyError):
            fail()
        assert is_replaced()
    with pytest.raises(KeyError):
        fail()
    assert not is_replaced()
    assert patched_attributes() == before


def test_threads_are_independent_and_may_overlap():
    before = patched_attributes()
    entered, left = threading.Event(), threading.Event()

    def outlast():
        with replace_sdpa():
            entered.set()
            assert left.wait(60)
            return dropout_gradient(checkpointed(False), nullcontext, nullcontext)

    with ThreadPoolExecutor(1) as pool:
        with replace_sdpa():
            assert not in_another_thread(is_replaced)
            future = pool.submit(outlast)
            assert entered.wait(60)
        replaced = is_replaced()
        left.set()
        gradient = future.result()
    assert not replaced
    torch.testing.assert_close(gradient, dropout_gradient(block, replace_sdpa, nullcontext))
    assert patched_attributes() == before


def test_works_among_other_modes():
    attention = nn.MultiheadAttention(8, 2)
    x = torch.ones(3, 1, 8)
    for first, second in [
        (torch.device("cpu"), replace_sdpa()),
        (replace_sdpa(), torch.device("cpu")),
    ]:
        with first, second:
            assert uses_ours(lambda: attention(x, x, x, need_weights=False))


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, **options)


def attention_call(**options):
    return lambda run, x: run(x, x, x, need_weights=False, **options)[0]


MODULES = {
    "attention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True), attention_call()),
    "masked attention": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True, add_bias_kv=True),
        attention_call(key_padding_mask=PADDING, attn_mask=FUTURE),
    ),
    "layer": (encoder_layer, lambda run, x: run(x, FUTURE, is_causal=True)),
    "encoder": (
        lambda: nn.TransformerEncoder(encoder_layer(), 2),
        lambda run, x: run(x, src_key_padding_mask=PADDING)[~PADDING],
    ),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(8, 2, 8, batch_first=True),
        lambda run, x: run(x[:, :3], x, memory_key_padding_mask=PADDING),
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_hessian_vector_products_of_torch_modules(name):
    build, call = MODULES[name]
    module, x = build().double().eval(), torch.randn(2, 5, 8, dtype=torch.float64)

    def product():
        gradient = func.grad(lambda x: call(module, x).sin().sum())
        return func.jvp(gradient, (x,), (x.cos(),))[1]

    with sdpa_kernel(SDPBackend.MATH):
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            expected = product()
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
    torch.testing.assert_close(replace_sdpa()(product)(), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_the_inference_fast_path_is_off(name):
    build, call = MODULES[name]
    module, x = build().eval(), torch.randn(2, 5, 8)
    with replace_sdpa():
        assert uses_ours(lambda: call(module, x))
        actual = call(module, x)
    torch.testing.assert_close(actual, call(module, x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.filterwarnings("ignore:flash_attn_func leaves nested tensors")
@torch.no_grad()
def test_nested_tensors_go_to_torch():
    layer = encoder_layer().eval()
    sequences = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)])
    heads = torch.nested.nested_tensor([torch.randn(2, 3, 8), torch.randn(2, 5, 8)])

    def run():
        return layer(sequences).unbind(), imported_earlier(heads, heads, heads).unbind()

    torch.testing.assert_close(replace_sdpa()(run)(), run())
    torch.testing.assert_close(exact_derivatives()(run)(), run())
    assert "__call__" not in vars(torch.nn.MultiheadAttention)


@pytest.mark.filterwarnings("ignore:replace_sdpa cannot reach")
@pytest.mark.torchscript
def test_scripting_still_works_in_the_block():
    module, x = nn.MultiheadAttention(8, 2).eval(), torch.randn(3, 1, 8)
    with replace_sdpa():
        torch.testing.assert_close(torch.jit.script(module)(x, x, x), module(x, x, x))


def block(x):
    """Its last saved tensor is not attention's, so another node starts the recomputation."""
    return imported_earlier(x.sin(), x, x, dropout_p=0.4).sin()


class Recomputed(torch.autograd.Function):
    """A checkpoint from outside torch, in the style that torch.func accepts."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function, state, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.state = inputs[:2]
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx, cotangent):
        if ctx.state is not None:
            torch.set_rng_state(ctx.state)
        return None, None, *func.vjp(ctx.function, *ctx.saved_tensors)[1](cotangent)


class Block(nn.Module):
    def forward(self, x):
        return block(x)


def checkpointed(reentrant, function=block):
    return lambda x: checkpoint(function, x, use_reentrant=reentrant)


def dropout_gradient(function, forward_context, backward_context, run=lambda task: task()):
    torch.manual_seed(0)
    x = torch.randn(2, 2, 6, 4, dtype=torch.float64, requires_grad=True)
    with forward_context():
        loss = function(x).sum()

    def backward():
        with backward_context():
            torch.autograd.backward(loss)

    run(backward)
    return x.grad


CHECKPOINTS = {
    "reentrant": checkpointed(True),
    "non-reentrant": checkpointed(False),
    "nested reentrant": checkpointed(True, checkpointed(True)),
    "nested non-reentrant": checkpointed(False, checkpointed(False)),
    "nested mixed": checkpointed(True, checkpointed(False)),
    "composable": lambda x: checkpoint_module(Block())(x),
    "third party": lambda x: Recomputed.apply(block, torch.get_rng_state(), x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("forward", [replace_sdpa, nullcontext])
@pytest.mark.parametrize("backward", ["after", "in a block", "in another thread"])
def test_a_checkpoint_recomputes_with_the_attention_of_its_forward_pass(name, forward, backward):
    context = replace_sdpa if backward == "in a block" else nullcontext
    run = {"run": in_another_thread} if backward == "in another thread" else {}
    actual = dropout_gradient(CHECKPOINTS[name], forward, context, **run)
    torch.testing.assert_close(actual, dropout_gradient(block, forward, nullcontext))


def test_the_two_attentions_draw_different_dropout_masks():
    """Or the test above would prove nothing."""
    ours, theirs = (dropout_gradient(block, c, nullcontext) for c in (replace_sdpa, nullcontext))
    assert not torch.allclose(ours, theirs)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_block_inside_a_checkpoint(reentrant):
    def partly_replaced(x):
        return block(replace_sdpa()(block)(block(x)))

    actual = dropout_gradient(checkpointed(reentrant, partly_replaced), nullcontext, nullcontext)
    torch.testing.assert_close(actual, dropout_gradient(partly_replaced, nullcontext, nullcontext))


@pytest.mark.parametrize("inner", ["non-reentrant", "reentrant"])
def test_a_checkpoint_in_a_block_sets_off_the_rerun_of_one_around_it(inner):
    def nested(x):
        x = block(x)
        with replace_sdpa():
            return CHECKPOINTS[inner](x)

    actual = dropout_gradient(checkpointed(False, nested), nullcontext, nullcontext)
    torch.testing.assert_close(actual, dropout_gradient(nested, nullcontext, nullcontext))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_trains_in_one_block(reentrant):
    layer, x = encoder_layer(dropout=0.3), torch.randn(2, 5, 8, requires_grad=True)
    twin = copy.deepcopy(layer)
    with replace_sdpa():
        for function in (checkpointed(reentrant, layer), twin):
            torch.manual_seed(1)
            function(x).sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, twin)))


def test_second_derivatives_through_a_checkpoint():
    x = torch.randn(1, 2, 5, 4, dtype=torch.float64, requires_grad=True)

    def second(attention, wrap):
        with replace_sdpa():
            loss = wrap(lambda x: attention(x, x, x).sin(), x).sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    expected = second(fa.scaled_dot_product_attention, lambda f, x: f(x))
    for wrap in (lambda f, x: checkpointed(False, f)(x), lambda f, x: Recomputed.apply(f, None, x)):
        torch.testing.assert_close(second(imported_earlier, wrap), expected)


def test_a_graph_made_in_the_block_is_freed_without_the_collector():
    gc.disable()
    try:
        with replace_sdpa():
            out = checkpointed(True)(torch.randn(1, 2, 3, 4, requires_grad=True))
        node = weakref.ref(out.grad_fn)
        del out
        assert node() is None
    finally:
        gc.enable()


def recording(names):
    def backend(graph_module, _):
        names.append("heads_first_attention" in graph_module.code)
        return graph_module

    return backend


def test_compiled_code_follows_the_block():
    layer, x = encoder_layer(dropout=0.0), torch.randn(2, 5, 8)
    graphs_with_ours = []
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=recording(graphs_with_ours), fullgraph=True)
    for context in (nullcontext, replace_sdpa) * 2:
        with context():
            torch.testing.assert_close(compiled(x), layer(x))
    assert graphs_with_ours == [False, True]


@pytest.mark.parametrize("part", ["encoder", "layers.0", "layers.0.self_attn"])
@torch.no_grad()
def test_compiled_layers_leave_torchs_fast_path_only_in_the_block(part):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 8)
    module = encoder if part == "encoder" else encoder.get_submodule(part)
    codes = []

    def backend(graph, _):
        codes.append(graph.code)
        return graph

    def run(call):
        return call(x, x, x, need_weights=False)[0] if part.endswith("attn") else call(x)

    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for context in (replace_sdpa, nullcontext):
        with context():
            actual = run(compiled)
        torch.testing.assert_close(actual, run(module))
    is_fused = ["_encoder_layer_fwd" in code or "_native_multi_head" in code for code in codes]
    assert not is_fused[0]
    if not part.endswith("attn") and torch.__version__ < "2.16":  # Dynamo never fuses the others
        assert is_fused[1]


FIRST_COMPILATION = """
import contextlib, torch, flash_attn_func
layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().requires_grad_(False)
x = torch.randn(2, 5, 8)
for context in (flash_attn_func.replace_sdpa, contextlib.nullcontext):
    with context():
        actual = torch.compile(layer, backend="eager", fullgraph=True)(x)
    torch.testing.assert_close(actual, layer(x))
"""


def test_the_first_compilation_of_a_process_may_come_in_the_block():
    run_python("-c", FIRST_COMPILATION)


def test_a_block_inside_compiled_code():
    def attend(x):
        with replace_sdpa():
            return imported_earlier(x, x, x)

    before, graphs_with_ours, x = patched_attributes(), [], torch.randn(1, 2, 3, 4)
    fullgraph = torch.__version__ >= "2.7"  # 2.6 traces no contextlib.contextmanager
    compiled = torch.compile(attend, backend=recording(graphs_with_ours), fullgraph=fullgraph)
    torch.testing.assert_close(compiled(x), imported_earlier(x, x, x))
    assert any(graphs_with_ours)
    assert not is_replaced()
    assert patched_attributes() == before


def test_a_compiled_checkpoint_with_a_later_backward():
    def attend(x):
        return imported_earlier(x, x, x, is_causal=True).sin()

    compiled = torch.compile(checkpointed(False, attend), backend="aot_eager", fullgraph=True)
    actual = dropout_gradient(compiled, replace_sdpa, nullcontext)
    torch.testing.assert_close(actual, dropout_gradient(attend, nullcontext, nullcontext))
