"""score_mod and mask_mod, against FlexAttention and against the matrices that they stand for."""

from functools import partial

import torch

import flash_attn_func as fa

from . import peers, work
from .contest import Contest, Row

HEADS, DIM = 8, 64


def with_table(data):
    """Adds a relative bias to the inputs, as a table of (heads, distances), and its tangent."""
    _, length, heads, _ = data.shape
    tables = torch.randn(2, heads, 2 * length, generator=torch.Generator().manual_seed(1))
    table, tangent = tables.to(data.device, data.dtype)
    data.qkv, data.tangents = (*data.qkv, table), (*data.tangents, tangent)
    return data


def _relative(table, length):
    return lambda score, b, h, i, j: score + table[h, i - j + length]


def causal_with_table(q, k, v, table):
    return fa.flash_attn_func(q, k, v, causal=True, score_mod=_relative(table, q.shape[1]))


def _forward(device, dtype, length=2048):
    data = with_table(work.Data((1, length, HEADS, DIM), device, dtype))
    flex = peers.causal_flex_attention(length, device, _relative(data.qkv[-1], length))
    peer = work.forward(lambda q, k, v, _: flex(q, k, v), data)
    return Contest(work.forward(causal_with_table, data), {"compiled FlexAttention": peer})


def _step(device, dtype, length=2048):
    data = with_table(work.Data((1, length, HEADS, DIM), device, dtype))
    positions = torch.arange(length, device=device)
    behind = positions[:, None] - positions
    distances, is_hidden = behind + length, behind < 0

    def gathered(q, k, v, table):
        bias = table[:, distances].masked_fill(is_hidden, -torch.inf)
        return peers.sdpa(q, k, v, attn_mask=bias[None])

    peer = work.step(gathered, data)
    return Contest(work.step(causal_with_table, data), {"SDPA with the gathered bias": peer})


def _neighbourhoods(device, dtype, side=64, width=13):
    """As NATTEN's: a window that would cross the border is moved inside it."""
    reach = width // 2

    def is_near(query, key):
        return (query.clamp(reach, side - 1 - reach) - key).abs() <= reach

    def mask_mod(b, h, i, j):
        return is_near(i // side, j // side) & is_near(i % side, j % side)

    data = work.Data((1, side * side, HEADS, DIM), device, dtype)
    positions = torch.arange(side * side, device=device)
    mask = mask_mod(0, 0, positions[:, None], positions)
    peer = work.step(partial(peers.sdpa, attn_mask=mask), data)
    ours = work.step(partial(fa.flash_attn_func, mask_mod=mask_mod), data)
    return Contest(ours, {"fused SDPA with a mask": peer})


ROWS = [
    Row("forward with a relative bias, causal, 2048", 0.8, _forward),
    Row("step with a learned relative bias, causal, 2048", 1 / 4, _step),
    Row("step, 13 x 13 neighbourhoods on 64 x 64", 1 / 3, _neighbourhoods),
]
