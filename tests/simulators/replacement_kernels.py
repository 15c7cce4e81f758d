"""CPU kernels for FA3 and FA4, as torch puts them in the place of its flash operators."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .arithmetic import (
    groups,
    heads_first,
    raw,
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


def _fa3_window(causal, left, right, max_q, max_k):
    """From hopper/flash_api.cpp, where both passes drop a side that is negative or out of reach."""
    left = None if left is None or not 0 <= left < max_k - 1 else left
    right = None if right is None or not 0 <= right < max_q - 1 else right
    return left, 0 if causal else right


def _fa4_window(causal, left, right, *_):
    """From cute/interface.py. Only None is unbounded, unless the two sides leave no key."""
    right = 0 if causal else right
    if left is not None and right is not None and left + right < 0:
        return None, 0 if causal else None
    return left, right


def _converted_fa4_window(causal, left, right, *_):
    return _fa4_window(causal, *(None if side == -1 else side for side in (left, right)))


def _unconverted_fa4_backward_window(causal, left, right, *_):
    require(left is right is None, "FA4 backward unsupported: windowed attention not supported")
    return None, 0 if causal else None


def _scores(q, k, scale, left, right):
    scores = heads_first(q, q.shape[2]) @ heads_first(k, q.shape[2]).mT * scale
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    scores = scores if left is None else scores.masked_fill(ahead < -left, -torch.inf)
    return scores if right is None else scores.masked_fill(ahead > right, -torch.inf)


class Replacement(NamedTuple):
    """Each window function gives the edges that its pass uses, with None for unbounded."""

    name: str
    forward_window: Callable
    backward_window: Callable

    def _check(self, p, cu_q, cu_k, **tensors):
        launches.append(self.name)
        q = tensors["q"]
        require(p == 0, f"{self.name} flash_attention unsupported: dropout_p must be 0")
        require(q.dtype in (torch.float16, torch.bfloat16), "dtype must be float16 or bfloat16")
        require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "unsupported head dim")
        for name, tensor in tensors.items():
            require(0 not in tensor.stride(), f"a TMA descriptor cannot have {name}'s stride of 0")
        require_aligned(**tensors)
        require_grid(len(q) if cu_q is None else len(cu_q) - 1, q.shape[-2])
        if cu_q is not None:
            require_offsets(cu_q, cu_k)

    def forward(
        self, q, k, v, cu_q, cu_k, max_q, max_k, p, causal, return_debug_mask, *,
        scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        self._check(p, cu_q, cu_k, q=q, k=k, v=v)
        window = self.forward_window(causal, window_size_left, window_size_right, max_q, max_k)

        def attend(q, k, v):
            out, lse, _ = softmax_forward(_scores(q, k, scale, *window), v)
            return out.contiguous(), lse.masked_fill(lse.isnan(), -torch.inf)

        if cu_q is None:
            out, lse = attend(q, k, v)
        else:
            out = unwritten(*q.shape, dtype=q.dtype)
            lse = unwritten(q.shape[1], len(q), dtype=torch.float32)
            for _, rows, keys in groups(cu_q, cu_k):
                require(rows.shape[1] <= max_q, "rows would be left unwritten")
                out[rows], part = attend(q[rows], k[keys], v[keys])
                lse[:, rows] = part.transpose(0, 1)
        state = torch.zeros(2, dtype=torch.uint64)
        return out, lse, state, state[0].clone(), q.new_empty(0)

    def backward(
        self, dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, causal, state, unused, *,
        scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        self._check(p, cu_q, cu_k, dout=dout, q=q, k=k, v=v, out=out)
        window = self.backward_window(causal, window_size_left, window_size_right, max_q, max_k)
        lse = raw(lse, *lse.shape)
        require(not (lse == torch.inf).any(), "its lse for a row without a key is -inf")
        lse = lse.masked_fill(lse == -torch.inf, 0.0)

        def gradients(dout, q, k, v, out, lse):
            scores = _scores(q, k, scale, *window)
            dq, dk, dv = softmax_backward(scores, scale, dout, q, k, v, out, lse)
            return with_atomics_noise(dq), dk, dv

        if cu_q is None:
            return gradients(dout, q, k, v, out, lse)
        dq, dk, dv = (unwritten(*x.shape, dtype=x.dtype) for x in (q, k, v))
        for _, rows, keys in groups(cu_q, cu_k):
            require(keys.shape[1] <= max_k, "keys would be left unwritten")
            tensors = dout[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows].transpose(0, 1)
            dq[rows], dk[keys], dv[keys] = gradients(*tensors)
        return dq, dk, dv


FA3 = Replacement("FA3", _fa3_window, _fa3_window)
FA4 = Replacement("FA4", _converted_fa4_window, _converted_fa4_window)
# torch 2.10 and 2.11 hand the sides to FA4's forward as they come, and none to its backward.
EARLY_FA4 = Replacement("FA4", _fa4_window, _unconverted_fa4_backward_window)
