"""Checks of more than one call. Each runs one pass, and returns its share of the allowed error."""

from functools import partial

import torch
from torch import func
from torch._dynamo.utils import counters

import flash_attn_func as fa
from flash_attn_func._backends.tolerances import TOLERANCES
from flash_attn_func._diagnostics.measure import PASSES, expected_of

from . import cases

_GRAPH_CALLS = 4  # one warms up, one records, and the others replay


def _llama(device, attention):
    """A function from parameters to a padded batch's logits, and those parameters."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from flash_attn_func.integrations.transformers import register

    register()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.1,  # the default would make attention almost uniform
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)
    length = cases.SHORT // 2
    tokens = torch.randint(config.vocab_size, (2, length)).to(device)
    is_real = (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).to(device)
    parameters = dict(model.named_parameters())

    def logits(*values):
        given = dict(zip(parameters, values, strict=True))
        options = {"attention_mask": is_real.long(), "use_cache": False}
        return (func.functional_call(model, given, tokens, options).logits * is_real[..., None],)

    return logits, parameters.values()


def _whole_model(dtype, device, kind):
    (ours, parameters), (plain, _) = (_llama(device, name) for name in ("func_attention", "eager"))
    values = tuple(x.detach().to(dtype) for x in parameters)
    expected = expected_of(partial(PASSES[kind], plain), values, TOLERANCES[dtype])
    return expected.error_ratio(PASSES[kind](ours, values))


def _step(module, kind, wrap):
    """One pass as a function of q, k and v, in which `wrap` gets as much as can be compiled."""

    def attend(q, k, v):
        return module.flash_attn_func(q, k, v, causal=True)

    def gradients(*values):
        out, pull_back = func.vjp(attend, *values)
        return pull_back(out)

    def with_tangents(function, q, k, v):
        return func.jvp(function, (q, k, v), (q.flip(1), k.flip(1), v.flip(1)))

    function = {
        "tangent": lambda *values: with_tangents(attend, *values),
        "curvature": lambda *values: sum(with_tangents(gradients, *values), ()),
    }.get(kind, lambda *values: (attend(*values),))
    return partial(PASSES["backward" if kind == "backward" else "forward"], wrap(function))


def _in_cuda_graphs(device, kind):
    """Each call has other inputs, so a replay that reads old memory shows."""
    torch.compiler.reset()
    ours = _step(fa, kind, partial(torch.compile, mode="reduce-overhead", fullgraph=True))
    plain, ratios = _step(fa.reference, kind, lambda function: function), []
    for number in range(_GRAPH_CALLS):
        first = cases.calls()["causal, dim 64"].variables.values()
        values = tuple(x.to(device).roll(number, 1) for x in first)
        torch.compiler.cudagraph_mark_step_begin()
        results = [x.detach().clone() for x in ours(values)]
        ratios.append(expected_of(plain, values, TOLERANCES[values[0].dtype]).error_ratio(results))
    if counters["inductor"].pop("cudagraph_skips", 0) and values[0].is_cuda:
        raise RuntimeError(f"Inductor left a {kind} pass out of its CUDA graphs; errors: {ratios}")
    return max(ratios)


MODELS = {
    "whole model": partial(_whole_model, torch.bfloat16),
    "whole model, float32": partial(_whole_model, torch.float32),
}
PROGRAMS = {"reduce-overhead": _in_cuda_graphs} | MODELS
