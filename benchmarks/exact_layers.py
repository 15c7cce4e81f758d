"""What exact derivatives cost: a BERT with them beside the same BERT without, and a lone norm."""

import copy
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import func
from torch.profiler import ProfilerActivity, profile

import flash_attn_func as fa
from flash_attn_func.integrations.transformers import register

from .contest import Contest, Row

TOKENS = 128
SMALL = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}


def _inference(model, x):
    with torch.no_grad():
        return [model(inputs_embeds=x).last_hidden_state]


def _loss(model, x):
    return model(inputs_embeds=x).last_hidden_state.sin().mean()


def _gradients(loss, model):
    """The first alone is returned, since the others may be no more than rounding."""
    return torch.autograd.grad(loss, [*model.encoder.parameters()], materialize_grads=True)[:1]


def _step(model, x):
    return _gradients(_loss(model, x), model)


def _penalty_step(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(_loss(model, x), x, create_graph=True)
    return _gradients(slope.square().sum(), model)


def _per_sample_gradients(model, x):
    return [func.vmap(func.grad(partial(_loss, model)))(x[:, None])]


def _detached_per_sample_gradients(model, x):
    return _per_sample_gradients(model.requires_grad_(False), x)


def _hvp(model, x):
    with torch.no_grad():
        return [func.jvp(func.grad(partial(_loss, model)), (x,), (x.cos(),))[1]]


def _backward_through_jvp(model, x):
    """Returns the value, as torch's own gradient is wrong."""
    value, tangent = func.jvp(partial(_loss, model), (x,), (x.cos(),))
    _gradients(tangent, model)
    return [value.detach()]


def _bert(work, batch, implementation, sizes, device, dtype):
    from transformers import AutoModel, BertConfig

    register()
    model = AutoModel.from_config(BertConfig(**sizes), attn_implementation=implementation)
    model = model.to(device, dtype).eval()
    if implementation != "func_attention":
        fa.exact_derivatives(model)
    shared = {id(parameter): parameter for parameter in model.parameters()}
    plain = fa.exact_derivatives(copy.deepcopy(model, shared), undo=True)
    x = torch.randn(batch, TOKENS, model.config.hidden_size, device=device, dtype=dtype)
    return Contest(partial(work, model, x), {"torch's layers": partial(work, plain, x)})


def _forward(function, direction):
    return lambda x: func.jvp(function, (x,), (direction,))[1]


def _reverse(function, direction):
    return lambda x: (func.grad(function)(x) * direction).sum()


def _norm(modes, device, dtype):
    x, direction = torch.randn(2, 8, TOKENS, 768, device=device, dtype=dtype)
    weight, bias = torch.randn(2, 768, device=device, dtype=dtype)

    def loss(x):
        return F.layer_norm(x, (768,), weight, bias).square().sum()

    def derivative(function):
        for mode in reversed(modes):
            function = mode(function, direction)
        return partial(function, x)

    exact = fa.exact_derivatives(loss)
    values = (lambda: [exact(x)], lambda: [loss(x)])
    return Contest(derivative(exact), {"torch's wrong value": derivative(loss)}, [values])


def _row(name, target, work, batch, implementation="func_attention", sizes=None):
    return Row(name, target, partial(_bert, work, batch, implementation, sizes or {}))


FIRST_ORDER = [
    _row("BERT, inference, batch 1", 1.03, _inference, 1),
    _row("BERT, step, batch 1", 1.03, _step, 1),
    _row("BERT, step, batch 8", 1.03, _step, 8),
    _row("BERT on SDPA, step, batch 1", 1.03, _step, 1, "sdpa"),
    _row("BERT of width 128, inference, batch 1", None, _inference, 1, sizes=SMALL),
    _row("BERT of width 128, step, batch 1", None, _step, 1, sizes=SMALL),
    _row("BERT, vmap(grad), detached parameters", 1.03, _detached_per_sample_gradients, 2),
    _row("BERT, vmap(grad), parameters that require grad", 1.03, _per_sample_gradients, 2),
]
HIGHER_ORDERS = [
    _row("BERT, HVP in its input, batch 1", None, _hvp, 1),
    _row("BERT, gradient penalty, batch 1", None, _penalty_step, 1),
    _row("BERT, backward through a jvp, batch 1", None, _backward_through_jvp, 1),
]
ROWS = [
    *FIRST_ORDER,
    *HIGHER_ORDERS,
    Row("LayerNorm, grad(jvp)", None, partial(_norm, [_reverse, _forward])),
    Row("LayerNorm, jvp(jvp)", None, partial(_norm, [_forward, _forward])),
    Row("LayerNorm, grad(jvp(grad))", None, partial(_norm, [_reverse, _forward, _reverse])),
]


def peak_memory(device, match, rows=(*FIRST_ORDER[:3], *HIGHER_ORDERS)):
    """By row: the most bytes of tensors that our work adds at any moment, and the peer's."""
    rows = [row for row in rows if match in row.name]
    contests = ((row.name, row.build(device, torch.float32)) for row in rows)
    return {name: [_peak(work) for work in (c.ours, *c.peers.values())] for name, c in contests}


def _peak(work):
    work()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
