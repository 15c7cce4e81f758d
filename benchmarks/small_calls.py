"""Calls so small that they time our Python, beside SDPA on the CPU.

A flash function's peer transposes to and from its layout. The drop-in's is torch's bare function.
"""

from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F

import flash_attn_func as fa

from . import peers, timing

HEADS, DIM, CAPACITY = 8, 64, 512
STEP_TARGET, DECODING_TARGET = 2.0, 3.0
# The keys of each call in turn. Those that change are too many for any memo of shapes.
_LENGTHS = {"64 keys": [64], "1 to 300 keys": range(1, 301)}
# Ours, its peer, their arguments for causal attention, and the axis of the tokens.
_FUNCTIONS = {
    "flash_attn_func": (fa.flash_attn_func, peers.sdpa, "causal", 1),
    "the drop-in": (
        fa.scaled_dot_product_attention,
        F.scaled_dot_product_attention,
        "is_causal",
        2,
    ),
}


def _states(tokens, heads, dim, axis):
    return torch.randn(1, tokens, heads, dim).movedim(1, axis).contiguous()


def _step(attend, axis):
    leaves = [_states(8, 2, 16, axis).requires_grad_() for _ in range(3)]
    cotangent = _states(8, 2, 16, axis)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, cotangent)


def _one_query(attend, axis, lengths):
    q, k, v = (_states(tokens, HEADS, DIM, axis) for tokens in (1, CAPACITY, CAPACITY))
    in_turn = cycle([(k.narrow(axis, 0, n), v.narrow(axis, 0, n)) for n in lengths])
    return lambda: attend(q, *next(in_turn))


def _cache_steps(lengths, as_tensor):
    q, k, v = torch.randn(3, 1, 1, HEADS, DIM)
    k_cache, v_cache = torch.randn(2, 1, CAPACITY, HEADS, DIM)
    used = [n - 1 for n in lengths]
    ours = cycle([torch.tensor([n], dtype=torch.int32) if as_tensor else n for n in used])
    theirs = cycle(used)

    def step():
        return fa.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=next(ours), causal=True
        )

    def sdpa_step():
        slot = next(theirs)
        k_cache[:, slot : slot + 1], v_cache[:, slot : slot + 1] = k, v
        return peers.sdpa(q, k_cache[:, : slot + 1], v_cache[:, : slot + 1])

    return step, sdpa_step


def _contests():
    """The work, its target, whether it records gradients, and ours with its peer."""
    for name, (ours, peer, causal, axis) in _FUNCTIONS.items():
        causally = partial(ours, **{causal: True}), partial(peer, is_causal=True)
        steps = [_step(attend, axis) for attend in causally]
        yield f"step (1, 2, 8, 16), {name}", STEP_TARGET, True, steps
        for keys, lengths in _LENGTHS.items():
            calls = [_one_query(attend, axis, lengths) for attend in (ours, peer)]
            yield f"one query over {keys}, {name}", DECODING_TARGET, False, calls
    for keys, lengths in _LENGTHS.items():
        for kind in ("an int", "a tensor"):
            steps = _cache_steps(lengths, as_tensor=kind == "a tensor")
            yield f"KV-cache step over {keys}, cache_seqlens {kind}", DECODING_TARGET, False, steps


def rows(match, rounds):
    """Results in the form that `timing.run_row` gives, for the rows whose name has `match`."""
    results = []
    for work, target, has_gradients, contenders in _contests():
        if match in work:
            with torch.set_grad_enabled(has_gradients):
                for function in contenders * CAPACITY:  # a whole cycle, so that times are typical
                    function()
                ours, peer = timing.median_times(contenders, "cpu", 9 * rounds)
            results.append(
                {"work": work, "seconds": ours, "peers": {"SDPA": peer}, "target": target}
            )
    return results
