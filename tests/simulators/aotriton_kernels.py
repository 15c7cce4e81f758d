"""CPU kernels for torch's flash operators on ROCm, from hip/flash_attn/aot/mha_all_aot.hip."""

import math
from typing import NamedTuple

import torch

from .arithmetic import heads_first, require, softmax_backward, softmax_forward
from .flash_kernels import launches


def can_use(params, debug=False):
    q, k = params.query, params.key
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape[3] == k.shape[3] == params.value.shape[3] <= 512
        and (q.shape[1] == k.shape[1] or params.enable_gqa)
        and (q.shape[2] == k.shape[2] or not params.is_causal)
    )


class Release(NamedTuple):
    lse_unit: float  # the natural log of its lse's base
    causal_is_bottom_right: bool

    def _scores(self, q, k, v, cu_q, p, causal, scale, left, right):
        require(cu_q is None and not p, "not simulated")
        require(q.dtype in (torch.float16, torch.bfloat16), "only support fp16 and bf16 data type")
        require(q.stride(3) == k.stride(3) == v.stride(3) == 1, "must have contiguous last dim")
        require(q.shape[3] % 8 == 0 and q.shape[3] <= 512, "head_size must be a multiple of 8")
        require(k.shape == v.shape and q.shape[2] % k.shape[2] == 0, "k and v have the wrong shape")
        scores = heads_first(q, q.shape[2]) @ heads_first(k, q.shape[2]).mT * scale
        # Any integer is an edge, -1 too, and it counts from the top-left diagonal.
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
        if causal and right is None and q.shape[1] > 1:
            right = k.shape[1] - q.shape[1] if self.causal_is_bottom_right else 0
        scores = scores if left is None else scores.masked_fill(ahead < -left, -torch.inf)
        return scores if right is None else scores.masked_fill(ahead > right, -torch.inf)

    def forward(
        self, q, k, v, cu_q, cu_k, max_q, max_k, p, causal, return_debug_mask, *,
        scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        launches.append("aotriton_fwd")
        scores = self._scores(q, k, v, cu_q, p, causal, scale, window_size_left, window_size_right)
        out, lse, _ = softmax_forward(scores, v)
        seed, offset = torch.empty((), dtype=torch.int64), torch.empty((), dtype=torch.int64)
        dmask = q.new_empty(0, 0, 0, 0)
        return torch.empty_like(q).copy_(out), lse / self.lse_unit, seed, offset, dmask

    def backward(
        self, dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, causal, seed, offset, *,
        scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        launches.append("aotriton_bwd")
        scores = self._scores(q, k, v, cu_q, p, causal, scale, window_size_left, window_size_right)
        require(all(x.shape == () and x.dtype is torch.int64 for x in (seed, offset)), "bad seed")
        lse = lse.view(-1, q.shape[1]).view(lse.shape) * self.lse_unit
        gradients = softmax_backward(scores, scale, dout, q, k, v, out, lse)
        pairs = zip((q, k, v), gradients, strict=True)
        return tuple(torch.empty_like(x).copy_(gradient) for x, gradient in pairs)


RELEASES = {"0.10": Release(math.log(2), False), "0.11": Release(1.0, True)}
