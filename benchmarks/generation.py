"""Greedy generation by a small language model, whose many short calls show any cost on the host."""

import copy
import importlib.util
from functools import partial

import torch

import flash_attn_func as fa
from flash_attn_func.integrations.transformers import register

from . import timing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 64, 32
TARGET = 1.03
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _generate(model):
    prompt = torch.arange(100, 100 + PROMPT_TOKENS)[None]
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
    )


def _twin(model):
    """It shares the weights, so that every contender finds them in the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _with_func_attention(model):
    register()
    twin = _twin(model)
    twin.set_attn_implementation("func_attention")
    return partial(_generate, twin)


_ROUTES = {
    '"func_attention"': _with_func_attention,
    "replace_sdpa(model)": lambda model: partial(_generate, fa.replace_sdpa(_twin(model))),
    "a replace_sdpa block": lambda model: partial(fa.replace_sdpa(_generate), model),
}


def _load(dtype):
    """None unless transformers is installed and the model has been downloaded."""
    if importlib.util.find_spec("transformers") is None:
        return None
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=dtype, attn_implementation="sdpa", local_files_only=True
        )
    except OSError:
        return None


def rows(match, rounds):
    """Results in the form that `timing.run_row` gives, for the rows whose name has `match`."""
    results = []
    for dtype_name, dtype in _DTYPES.items():
        named = {f"generate() in {dtype_name}: {name}": route for name, route in _ROUTES.items()}
        routes = {work: route for work, route in named.items() if match in work}
        model = _load(dtype) if routes else None
        if model is None:
            continue
        plain = partial(_generate, model)
        ours = [route(model) for route in routes.values()]
        # In bfloat16, a rounding may change a token.
        if dtype is torch.float32 and not all(torch.equal(run(), plain()) for run in ours):
            raise SystemExit('generate(): our tokens differ from those of "sdpa"')
        least, *times = timing.median_times([plain, *ours], "cpu", rounds)
        for work, seconds in zip(routes, times, strict=True):
            peers = {'"sdpa"': least}
            results.append({"work": work, "seconds": seconds, "peers": peers, "target": TARGET})
    return results
