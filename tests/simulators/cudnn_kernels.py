"""CPU kernels for torch's cuDNN operators, from cudnn/MHA.cpp and transformers/cuda/sdp_utils.cpp.

cuDNN itself is closed, so its arithmetic here is the plain formula.
"""

import torch

from flash_attn_func._backends.vendor import devices

from .arithmetic import (
    heads_first,
    require,
    require_aligned,
    require_grid,
    softmax_backward,
    softmax_forward,
    with_atomics_noise,
)
from .flash_kernels import launches

VERSION = 92_400
OLD = torch.__version__ < "2.9"  # its lse has three axes
backward_plans = {}  # the strides of out, dout and lse, as each plan first saw them


def _takes_head_dims(dim, v_dim):
    largest = 256 if devices.capability(None)[0] in (9, 10) else 128
    return dim % 8 == v_dim % 8 == 0 and max(dim, v_dim) <= largest


def can_use(params, debug=False):
    q, k, v = params.query, params.key, params.value
    return (
        torch.backends.cuda.cudnn_sdp_enabled()
        and not (
            torch.are_deterministic_algorithms_enabled()
            and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and (q.shape[1] == k.shape[1] or params.enable_gqa)
        and min(q.shape[2], k.shape[2] - 1) > 0
        and _takes_head_dims(q.shape[3], v.shape[3])
    )


def _check(q, k, v, bias, p, scale):
    require(not p, "not simulated")
    if bias is not None:
        require(bias.dtype is q.dtype, "the bias would be reinterpreted")
        require(bias.dim() == 4 and bias.shape[1] in (1, q.shape[1]), "the bias has other heads")
        require_aligned(bias=bias)
    require(q.dtype in (torch.float16, torch.bfloat16), "cuDNN takes float16 and bfloat16")
    require(_takes_head_dims(q.shape[3], v.shape[3]), "No execution plans support the graph")
    require(k.shape[2] > 1, "cuDNN SDPA does not support key/value sequence length 1")
    require(q.shape[1] % k.shape[1] == 0 and scale > 0, "No execution plans support the graph")
    require(all(0 < s < 2**31 for x in (q, k, v) for s in x.stride()), "a stride does not fit")
    require_aligned(q=q, k=k, v=v)
    require_grid(*q.shape[:2])


def _scores(q, k, bias, causal, scale):
    """The causal mask starts in the top-left corner."""
    scores = heads_first(q, q.shape[2]) @ heads_first(k, q.shape[2]).mT * scale
    scores = scores if bias is None else scores + bias
    later = torch.arange(k.shape[1]) > torch.arange(q.shape[1])[:, None]
    return scores.masked_fill(later, -torch.inf) if causal else scores


def forward(q, k, v, bias, wants_lse, p=0.0, causal=False, return_debug_mask=False, *, scale=None):
    launches.append("cudnn_fwd")
    _check(q, k, v, bias, p, scale)
    require(wants_lse and not return_debug_mask, "not simulated")
    tokens_q, tokens_k, tokens_v = (x.transpose(1, 2) for x in (q, k, v))
    values, lse, _ = softmax_forward(_scores(tokens_q, tokens_k, bias, causal, scale), tokens_v)
    no_key = lse == -torch.inf  # unspecified, so assume the worst
    values, lse = (
        values.masked_fill(no_key.mT[..., None], torch.nan),
        lse.masked_fill(no_key, torch.nan),
    )
    order = sorted(range(4), key=lambda axis: -q.stride(axis))
    out = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype)
    out.copy_(values.transpose(1, 2))
    lse = lse.contiguous() if OLD else lse.contiguous().unsqueeze(3)
    seed, offset = torch.empty((), dtype=torch.int64), torch.empty((), dtype=torch.int64)
    return out, lse, None, None, q.shape[2], k.shape[2], seed, offset, None


def backward(
    dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, p, causal, *, scale=None
):
    launches.append("cudnn_bwd")
    _check(q, k, v, bias, p, scale)
    require(cu_q is cu_k is None, "not simulated")
    require(seed.dtype is offset.dtype is torch.int64, "the seed and offset must be defined")
    require(lse.shape == q.shape[:3] + (() if OLD else (1,)), "lse has the wrong shape")
    require(lse.dtype is torch.float32 and lse.data_ptr() % 16 == 0, "lse would be misread")
    dims = q.shape[3], v.shape[3]
    require(max(dims) <= 128 or dims in ((192, 128), (256, 256)), "No execution plans")
    require_aligned(dout=dout, out=out)
    layouts = ((x.shape, x.stride()) for x in (q, k, v, bias) if x is not None)
    key = q.dtype, causal, float(p).hex(), *layouts  # torch compares a key's bytes
    strides = backward_plans.setdefault(key, [x.stride() for x in (out, dout, lse)])
    out, dout, lse = (
        x.as_strided(x.shape, planned) for x, planned in zip((out, dout, lse), strides, strict=True)
    )
    tensors = [x.transpose(1, 2) for x in (dout, q, k, v, out)]
    scores = _scores(*tensors[1:3], bias, causal, scale)
    dq, dk, dv = softmax_backward(scores, scale, *tensors, lse.flatten(2))
    if k.shape[2] % 128 == 64:  # as cudnn-frontend's pull request 628 describes
        unmasked = torch.arange(q.shape[2]) >= (k.shape[2] if causal else 0)
        dq += 0 * (-lse.flatten(2)).exp().where(unmasked, 0.0).mT[..., None]
    pairs = zip((q, k, v), (with_atomics_noise(dq), dk, dv), strict=True)
    return tuple(torch.empty_like(x).copy_(gradient.transpose(1, 2)) for x, gradient in pairs)
