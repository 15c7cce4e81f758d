"""CPU kernels for torch's memory-efficient attention operators, with their limits and quirks.

Each pass has its own mask, from kernel_forward.h and from kernel_backward.h. They differ.
"""

import math

import torch

from .arithmetic import (
    groups,
    heads_first,
    require,
    require_aligned,
    require_grid,
    require_offsets,
    softmax_backward,
    softmax_forward,
    unwritten,
    with_atomics_noise,
)
from .flash_kernels import launches

LOG2_E = math.log2(math.e)
BLOCK = 64  # queries, keys or columns in a tile of the smallest backward kernel
FREE_MEMORY = 2**32  # bytes


def _check(q, k, v, bias, cu_q, cu_k, p, corner, window):
    require(q.dtype in (torch.float16, torch.bfloat16, torch.float32), "no kernel found to launch")
    require(q.dtype == k.dtype == v.dtype and q.dim() == 4, "bad dtype or rank")
    require(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "bad batch or length")
    require(q.shape[2:] == k.shape[2:], "query and key must have the same heads and head dim")
    require(p == 0, "dropout is not simulated")
    require(corner in (0, 1, 2) and (corner or not window), "invalid value for custom_mask_type")
    require_aligned(query=q, key=k, value=v)
    for x in (q, k, v):  # unlike flash, it also checks the strides of axes of size 1
        steps = x.shape[3], x.stride(1), x.stride(2)
        require(not any(n * x.element_size() % 16 for n in steps), "no kernel found to launch")
    if bias is not None:
        require(cu_q is None, "cu seqlen + bias not supported")
        require(bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
        require(
            bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]), "attn_bias: wrong shape"
        )
        require_aligned(attn_bias=bias)
    if cu_q is not None:
        require(len(q) == 1, "cu_seqlen only supports batch_size=1")
        require_offsets(cu_q, cu_k)
    require_grid(len(q) if cu_q is None else len(cu_q) - 1, q.shape[2])


def _whole_blocks(size):
    return size + -size % BLOCK


def _require_memory(floats):
    require(4 * floats <= FREE_MEMORY, f"CUDA out of memory. Tried to allocate {4 * floats} bytes")


def _scores(q, k, bias, scale):
    scores = heads_first(q, q.shape[2]) @ heads_first(k, q.shape[2]).mT * scale
    return scores if bias is None else scores + bias


def _hidden_in_forward(queries, keys, corner, window):
    diagonal = (keys - queries) % 2**32 if corner == 2 else 0  # it is unsigned
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - diagonal
    return (ahead > (0 if corner else 2**40)) | (ahead <= -(window or 2**40))


def _hidden_in_backward(queries, keys, corner, window):
    """The causal edge and the choice of tiles follow the corner. The window's edge does not."""
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    shift = keys - queries if corner == 2 else 0
    hidden = key > query + (shift if corner else keys)
    if window:
        last_key_of_tile = (key // BLOCK * BLOCK + BLOCK).clamp(max=keys) - 1
        skipped = query // BLOCK * BLOCK > last_key_of_tile - shift + window - 1
        hidden = hidden | skipped | (key <= query - window)
    return hidden


def _key_splits(requested, max_k, sequences_and_heads):
    """How many thread blocks share the keys of one head of one sequence."""
    tiles = _whole_blocks(max_k) // BLOCK
    if requested is not None:
        return min(tiles, requested)
    return 1 if sequences_and_heads >= 256 and tiles <= 2 else tiles


def _attend(q, k, v, bias, scale, corner, window):
    hidden = _hidden_in_forward(q.shape[1], k.shape[1], corner, window)
    scores = _scores(q, k, bias, scale).masked_fill(hidden, -torch.inf)
    out, lse, _ = softmax_forward(scores.masked_fill(scores * LOG2_E == -torch.inf, -torch.inf), v)
    return out, lse.masked_fill(lse == -torch.inf, 0.0)


def forward(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, p, corner, compute_lse=False, *,
    scale=None, seqlen_k=None, window_size=None,
):  # fmt: skip
    launches.append("efficient_fwd")
    _check(q, k, v, bias, cu_q, cu_k, p, corner, window_size)
    options, heads = (bias, scale, corner, window_size), q.shape[2]
    if cu_q is None:
        max_q, max_k = q.shape[1], k.shape[1]
        out, lse = _attend(q, k, v, *options)
        lse = torch.nn.functional.pad(lse, (0, -max_q % 32), value=torch.inf)
    else:
        _require_memory((len(cu_q) - 1) * heads * max_q)
        out = unwritten(*q.shape[:3], v.shape[3], dtype=q.dtype)
        lse = unwritten(len(cu_q) - 1, heads, max_q + -max_q % 32, dtype=torch.float32)
        for numbers, rows, keys in groups(cu_q, cu_k):
            require(rows.shape[1] <= max_q, "illegal memory access")
            if keys.numel():
                part, part_lse = _attend(q[0, rows], k[0, keys], v[0, keys], *options)
                out[0, rows], lse[numbers, :, : rows.shape[1]] = part, part_lse
    seed = torch.zeros((), dtype=torch.int64)
    return out.contiguous(), lse if compute_lse else lse[..., :0], seed, seed.clone(), max_q, max_k


def backward(
    dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, p, seed, offset, corner,
    bias_requires_grad, *, scale=None, num_splits_key=None, window_size=None,
):  # fmt: skip
    launches.append("efficient_bwd")
    _check(q, k, v, bias, cu_q, cu_k, p, corner, window_size)
    require(not bias_requires_grad, "the gradient of the bias is not simulated")
    require_aligned(dout=dout.contiguous(), out=out)
    batch, heads, rows = len(q) if cu_q is None else len(cu_q) - 1, q.shape[2], max_q + -max_q % 32
    require(
        lse.dtype is torch.float32 and lse.shape == (batch, heads, rows), "lse would be misread"
    )
    steps = [s for n, s in zip(lse.shape[:2], lse.stride(), strict=False) if n > 1]
    require(lse.stride(2) == 1 and not any(s % 8 for s in steps), "LSE is not correctly aligned")
    out = out.as_strided(out.shape, (out.stride(0), heads * out.shape[3], out.stride(2), 1))
    _require_memory(batch * heads * _whole_blocks(max_q) * _whole_blocks(q.shape[3]))  # for dq
    splits = _key_splits(num_splits_key, max_k, batch * heads)

    def gradients(dout, q, k, v, out, lse):
        hidden = _hidden_in_backward(q.shape[1], k.shape[1], corner, window_size)
        scores = _scores(q, k, bias, scale).masked_fill(hidden, -torch.inf)
        dq, dk, dv = softmax_backward(scores, scale, dout, q, k, v, out, lse[..., : q.shape[1]])
        return dq if num_splits_key == 1 else with_atomics_noise(dq), dk, dv

    if cu_q is None:
        return *(x.contiguous() for x in gradients(dout, q, k, v, out, lse)), None
    require(0 < max_q <= q.shape[1] and 0 < max_k <= k.shape[1], "Invalid max_seqlen")
    dq, dk, dv = (unwritten(*x.shape, dtype=x.dtype) for x in (q, k, v))
    for numbers, rows, keys in groups(cu_q, cu_k):
        require(rows.shape[1] <= max_q and keys.shape[1] <= max_k, "illegal memory access")
        # Each split starts at its own tile of queries, modulo their number.
        require(corner or splits == 1 or rows.numel(), "remainder by zero")
        if rows.numel() and keys.numel():
            tensors = dout[0, rows], q[0, rows], k[0, keys], v[0, keys], out[0, rows], lse[numbers]
            dq[0, rows], dk[0, keys], dv[0, keys] = gradients(*tensors)
    return dq, dk, dv, None
