"""CPU kernels for torch's own flash operators, which wrap FlashAttention-2."""

import torch

from . import flash_kernels
from .arithmetic import groups, raw, require, unwritten

# torch 2.6 has an older FlashAttention, with another dropout state and another packed lse.
OLD = torch.__version__ < "2.7"


def _windows(left, right):
    return (-1 if side is None else side for side in (left, right))


def _strictly_deterministic():
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not warn_only


def forward(
    q, k, v, cu_q, cu_k, max_q, max_k, p, causal, return_debug_mask, *,
    scale=None, window_size_left=None, window_size_right=None,
    seqused_k=None, block_table=None, **unsupported,
):  # fmt: skip
    require(all(x is None for x in unsupported.values()), "This build does not support alibi")
    options = causal, *_windows(window_size_left, window_size_right), 0.0, return_debug_mask, None
    if cu_q is None:
        out, lse, dmask, state = flash_kernels.fwd(q, k, v, None, None, p, scale, *options)
    else:
        out, lse, dmask, state = flash_kernels.varlen_fwd(
            q, k, v, None, cu_q, cu_k, seqused_k, None, block_table, None,
            max_q, max_k, p, scale, False, *options,
        )  # fmt: skip
    if not OLD:
        return out, lse, state.view(torch.uint64), state[0].clone().view(torch.uint64), dmask
    if cu_q is not None:
        by_token, lse = lse, unwritten(len(cu_q) - 1, len(lse), max_q, dtype=lse.dtype)
        for numbers, rows, _ in groups(cu_q, cu_q):
            lse[numbers, :, : rows.shape[1]] = by_token[:, rows].transpose(0, 1)
    return out, lse, state[0].clone(), state[1].clone(), dmask


def backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, causal, state, unused, *,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    require(state.dtype is (torch.int64 if OLD else torch.uint64), "rng_state has the wrong dtype")
    state = torch.stack([state, unused]) if OLD else state.view(torch.int64)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    tensors = dout.contiguous(), q, k, v, out.contiguous()
    windows = _windows(window_size_left, window_size_right)
    options = causal, *windows, 0.0, _strictly_deterministic(), None, state
    if cu_q is None:
        return flash_kernels.bwd(*tensors, lse, *gradients, None, p, scale, *options)[:3]
    if OLD:
        padded = raw(lse, len(cu_q) - 1, q.shape[1], max_q)
        lse = unwritten(q.shape[1], q.shape[0], dtype=lse.dtype)
        for numbers, rows, _ in groups(cu_q, cu_k):
            lse[:, rows] = padded[numbers, :, : rows.shape[1]].transpose(0, 1)
    lengths = cu_q, cu_k, None, max_q, max_k
    return flash_kernels.varlen_bwd(*tensors, lse, *gradients, *lengths, p, scale, False, *options)[
        :3
    ]
