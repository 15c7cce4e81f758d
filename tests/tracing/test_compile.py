"""torch.compile with fullgraph=True equals eager, and lengths do not recompile."""

from contextlib import nullcontext

import pytest
import torch
from torch import func, nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa

from ..support.cases import offsets_of
from ..support.compare import gradients
from ..support.forking import run_forked
from ..support.tools import qkv, randn, run_python

BACKENDS = ["aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def all_six(x, offsets, mask, slopes, sinks):
    q, k, v = x.unbind(2)
    tokens, lengths = x.flatten(0, 1), (offsets, offsets, 7, 7)
    return (
        fa.flash_attn_func(q, k, k, causal=True, attn_mask=mask, alibi_slopes=slopes),
        *fa.flash_attn_kvpacked_func(q, x[:, :, 1:], softcap=2.0, sinks=sinks, return_lse=True),
        fa.flash_attn_qkvpacked_func(x, window_size=(2, 1), softmax_scale=slopes[0]),
        fa.flash_attn_varlen_func(*tokens.unbind(1), *lengths, causal=True),
        fa.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], *lengths),
        fa.flash_attn_varlen_qkvpacked_func(tokens, offsets, 7, return_attn_probs=True)[0],
        v,
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_step(backend):
    offsets = offsets_of([7, 4])
    tensors = randn(2, 6, 3, 2, 4), randn(6, 6), randn(2), randn(2)

    def step(function):
        def attend(x, *options):
            return function(x, offsets, *options)

        return gradients(attend, tensors), attend(*tensors)

    assert_close(step(compiled(all_six, backend)), step(all_six))


def dense_loss(x):
    return fa.flash_attn_qkvpacked_func(x, causal=True).sin().sum()


def packed_loss(x):
    offsets = torch.tensor([0, 5, 12], dtype=torch.int32)
    return fa.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), offsets, 7).sin().sum()


TRANSFORMS = {
    "grad": func.grad,
    "vmap(grad)": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, x.cos()])),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
    "jvp(grad)": lambda f: lambda x: func.jvp(func.grad(f), (x,), (x.cos(),))[1],
    "grad(jvp)": lambda f: func.grad(lambda x: func.jvp(f, (x,), (x.cos(),))[1]),
    "grad(grad)": lambda f: func.grad(lambda x: func.grad(f)(x).square().sum()),
}


@pytest.mark.parametrize(
    ("backend", "loss"), [("aot_eager", packed_loss), ("inductor", dense_loss)]
)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_inside(name, backend, loss):
    function, x = TRANSFORMS[name](loss), randn(2, 6, 3, 2, 4)
    assert_close(compiled(function, backend)(x), function(x))


@pytest.mark.parametrize(
    "transform",
    [func.jacrev, func.jacfwd, func.hessian, lambda f: func.jacfwd(func.jacrev(func.jacrev(f)))],
)
def test_jacobians_inside(transform):
    x, scales = randn(2, 6, 3, 2, 4), randn(3, 1, 1)
    function = transform(lambda scales: dense_loss(x * scales))
    assert_close(compiled(lambda scales: function(scales))(scales), function(scales))


@pytest.mark.parametrize("name", ["jvp", "jvp(grad)"])
def test_training_through_a_compiled_tangent(name):
    function, x, weight = TRANSFORMS[name], randn(2, 6, 3, 2, 4), randn(4, 4, requires_grad=True)

    def loss(weight):
        return function(lambda x: dense_loss(x @ weight))(x).square().sum()

    assert_close(*(torch.autograd.grad(f(weight), weight) for f in (compiled(loss), loss)))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout(backend, checkpointed):
    def once(q, k, v):
        return fa.flash_attn_func(q, k, v, dropout_p=0.5)

    def twice(*tensors):
        if checkpointed:
            return [checkpoint(once, *tensors, use_reentrant=False) for _ in range(2)]
        return once(*tensors), once(*tensors)

    q, k, _ = qkv(8, kv_heads=4)
    v = torch.eye(8, dtype=torch.float64)[:, None].repeat(2, 1, 4, 1)  # out is the kept weights
    tensors = [t.requires_grad_() for t in (q, k, v)]
    function = compiled(twice, backend)
    outs = function(*tensors)
    assert not torch.equal(*outs)
    assert not torch.equal(outs[0], function(*tensors)[0])
    replayed = [
        fa.reference.flash_attn_func(*tensors, 0.5, dropout_mask=out.transpose(1, 2) != 0)
        for out in outs
    ]
    cotangents = [randn(*out.shape) for out in outs]
    assert_close(*(torch.autograd.grad(o, tensors, cotangents) for o in (outs, replayed)))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast(backend, inside):
    def attend(*tensors):
        with torch.autocast("cpu", enabled=inside or torch.is_autocast_enabled("cpu")):
            return (fa.flash_attn_func(*tensors),)

    q, k, v = qkv(dtype=torch.float32)
    results = []
    for function in (compiled(attend, backend), attend):
        with torch.autocast("cpu", enabled=not inside):
            results.append(gradients(function, (q, k, v.bfloat16())) + function(q, k, v))
    assert results[0][-1].dtype is torch.bfloat16
    assert_close(*results, atol=0, rtol=0)


def test_use_backend_around_a_compiled_function():
    tensors, function = qkv(), compiled(lambda *t: fa.flash_attn_func(*t, softcap=1.0))
    function(*tensors)
    with fa.use_backend("aten_cpu"), pytest.raises(RuntimeError, match="no softcap"):
        function(*tensors)


def test_use_backend_inside_a_compiled_function():
    def attend(*tensors):
        with fa.use_backend("aten_cpu"):
            return fa.flash_attn_func(*tensors, softcap=1.0)

    with pytest.raises(RuntimeError, match="no softcap"):
        compiled(attend)(*qkv())
    assert fa.explain(*qkv(), softcap=1.0).backend == "native_cpu"


def test_paging_segments_and_tensor_scalars():
    q, (k, v) = randn(5, 4, 4), (randn(6, 4, 2, 4) for _ in range(2))
    arguments = offsets_of([2, 3]), offsets_of([7, 3]), torch.tensor([[4, 1], [2, 0]])

    def attend(q, k, v, cu_q, cu_k, table):
        longest = cu_q.diff().max(), cu_k.diff().max()
        paged = fa.flash_attn_varlen_func(q, k, v, cu_q, cu_k, *longest, block_table=table)
        ids = torch.tensor([0, 0, 1, -1])
        return paged, fa.flash_attn_func(k, k, v, causal=True, q_segment_ids=ids, q_offset=cu_q[1])

    assert_close(compiled(attend)(q, k, v, *arguments), attend(q, k, v, *arguments))


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.q, self.k, self.v = nn.Linear(16, 32), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, offsets=None, longest=None):
        q, k, v = (layer(x).unflatten(-1, (-1, 8)) for layer in (self.q, self.k, self.v))
        # Dynamo restarts its first trace for a float attribute, as it does with torch's own SDPA.
        options = {"causal": True, "dropout_p": 0.1 if self.dropout else 0.0}
        if offsets is None:
            return fa.flash_attn_func(q, k, v, **options)
        return fa.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)


@pytest.mark.parametrize(("backend", "dropout"), [("aot_eager", True), ("inductor", False)])
@pytest.mark.parametrize("packed", [False, True])
def test_lengths_compile_once(packed, backend, dropout):
    model, counter = Model(dropout), CompileCounterWithBackend(backend)
    function = compiled(model, counter, dynamic=True)
    calls = [(torch.randn(2, length, 16),) for length in (512, 513, 514, 40)]
    if packed:
        calls = [
            (torch.randn(sum(lengths), 16), offsets_of(lengths), max(lengths))
            for lengths in ([100, 412], [7, 300, 206], [514], [9, 11, 3, 17])
        ]
    for arguments in calls:
        results = []
        for forward in (function, model):
            torch.manual_seed(0)
            out = forward(*arguments)
            results.append(
                (out, torch.autograd.grad(out.square().mean(), list(model.parameters())))
            )
        assert_close(*results)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("first", "run"), [("import torch._dynamo", run_forked), ("import torch", run_python)]
)
def test_tangents_in_either_import_order(first, run):
    script = f"""
{first}
import torch
from flash_attn_func import flash_attn_qkvpacked_func as attend

def tangent(x):
    return torch.func.jvp(attend, (x,), (x.cos(),))[1]

x = torch.randn(1, 4, 3, 2, 4)
result = torch.compile(tangent, fullgraph=True, backend="aot_eager")(x)
print(torch.allclose(result, tangent(x)), bool(result.any()))
"""
    assert run("-c", script).split() == ["True", "True"]


@pytest.mark.parametrize("learned_mask", [False, True])
@pytest.mark.parametrize("options", [{"causal": True}, {"dropout_p": 0.2, "softcap": 3.0}])
def test_compiled_autograd_after_an_eager_forward(options, learned_mask):
    leaves = [*qkv(requires_grad=True), randn(6, 6, requires_grad=learned_mask)]

    def gradients(context):
        torch.manual_seed(0)
        out, lse = fa.flash_attn_func(*leaves[:3], attn_mask=leaves[3], return_lse=True, **options)
        with context:
            (out.square().sum() + lse.sum()).backward()
        found = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return found

    fullgraph = torch.__version__ >= "2.13"  # before, the backward rule is a graph break
    compiler = torch.compile(backend="aot_eager", fullgraph=fullgraph)
    torch.testing.assert_close(
        gradients(compiled_autograd._enable(compiler)), gradients(nullcontext())
    )


def test_compiled_autograd_of_a_second_derivative():
    q, k, v = qkv(requires_grad=True)

    def second(context):
        out = fa.flash_attn_func(q, k, v, causal=True)
        (first,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        with context:
            return torch.autograd.grad(first.sin().sum(), (q, k, v))

    compiler = torch.compile(backend="eager")
    torch.testing.assert_close(second(compiled_autograd._enable(compiler)), second(nullcontext()))


@pytest.mark.parametrize("moving", ["q", "k", "v", "attn_mask", "cotangent"])
def test_a_backward_pass_in_a_forward_mode_level_that_python_does_not_know_of(moving, monkeypatch):
    """As in a graph that Dynamo captured, which opens its level in C++."""
    q, k, v = qkv(requires_grad=True)
    tensors = {"q": q, "k": k, "v": v, "attn_mask": randn(k.shape[1]), "cotangent": randn(*q.shape)}
    direction = torch.randn_like(tensors[moving])

    def curvature(module):
        with forward_ad.dual_level(), monkeypatch.context() as patch:
            duals = tensors | {moving: forward_ad.make_dual(tensors[moving], direction)}
            cotangent = duals.pop("cotangent")
            out = module.flash_attn_func(**duals)
            patch.setattr(forward_ad, "_current_level", -1)
            (gradient,) = torch.autograd.grad(out, q, cotangent)
            return forward_ad.unpack_dual(gradient, level=0).tangent

    assert_close(curvature(fa), curvature(fa.reference))


@pytest.mark.parametrize("mode", ["jvp", "dual"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_tangent_of_a_scale_in_a_captured_forward_mode_level(backend, mode):
    tensors, one = qkv(dtype=torch.bfloat16), torch.ones(())

    def attend(scale):
        return fa.flash_attn_func(*tensors, softmax_scale=scale).float() * scale

    def tangent(scale):
        if mode == "jvp":
            return func.jvp(attend, (scale,), (one,))[1]
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attend(forward_ad.make_dual(scale, one))).tangent

    scale = torch.tensor(0.3)
    assert_close(torch.compile(tangent, backend=backend, fullgraph=True)(scale), tangent(scale))


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="2.6 keeps the mask itself")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["inference mode", "refilled"])
def test_the_compiled_drop_in_copies_a_bool_mask(case, backend):
    q = randn(2, 2, 6, 4, requires_grad=True)
    with torch.inference_mode(case == "inference mode"):
        mask = torch.ones(6, 6, dtype=torch.bool).tril()
    expected = torch.autograd.grad(fa.scaled_dot_product_attention(q, q, q, mask).sum(), q)
    compiled = torch.compile(fa.scaled_dot_product_attention, backend=backend, fullgraph=True)
    out = compiled(q, q, q, mask)
    if case == "refilled":
        mask.fill_(True)
    assert_close(torch.autograd.grad(out.sum(), q), expected)


@pytest.mark.parametrize("transform", ["jvp", "grad", "hvp", "vmap"])
def test_a_graph_break_under_a_transform_compiles_nothing_of_ours(transform):
    q, k, v = qkv()
    compiled_code = []

    def backend(graph, inputs):
        compiled_code.append(graph.code)
        return graph

    def transformed(module):
        def loss(q):
            q = q.sin()
            torch._dynamo.graph_break()
            return module.flash_attn_func(q, k, v, causal=True).square().sum()

        return {
            "jvp": lambda q: func.jvp(loss, (q,), (q,)),
            "grad": func.grad(loss),
            "hvp": lambda q: func.jvp(func.grad(loss), (q,), (q,)),
            "vmap": lambda q: func.vmap(loss)(torch.stack([q, -q])),
        }[transform]

    found = torch.compile(transformed(fa), backend=backend)(q)
    assert_close(found, transformed(fa.reference)(q))
    assert not [code for code in compiled_code if "new_empty" in code]
