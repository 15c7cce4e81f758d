"""Attention as fused kernels compute it: in fp32, with a backward that trusts out and lse."""

import random
from collections import defaultdict
from itertools import pairwise

import torch

GRID_LIMIT = 65_535
_SCHEDULER = random.Random(0)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def require_aligned(**tensors):
    """A real kernel would fault on the device, or read the wrong elements."""
    for name, tensor in tensors.items():
        *outer, last = tensor.stride()
        require(last == 1, f"{name} must have contiguous last dimension")
        steps = [
            s * tensor.element_size() for n, s in zip(tensor.shape, outer, strict=False) if n > 1
        ]
        require(not any(n % 16 for n in (tensor.data_ptr(), *steps)), f"misaligned address: {name}")


def require_grid(*sizes):
    require(all(0 < size <= GRID_LIMIT for size in sizes), "invalid configuration argument")


def require_offsets(*offsets):
    for cu_seqlens in offsets:
        require(cu_seqlens.dtype is torch.int32, "cu_seqlens must have dtype int32")
        require(
            cu_seqlens.dim() == 1 and cu_seqlens.is_contiguous(), "cu_seqlens must be contiguous"
        )
        require(cu_seqlens.shape == offsets[0].shape, "cu_seqlens must have one shape")


def unwritten(*shape, dtype):
    """Uninitialised memory. Its sign bit is set, so that it also passes for a dropped weight."""
    return torch.full(shape, -torch.nan, dtype=dtype)


def raw(tensor, *shape):
    """What a kernel reads from a pointer, without looking at sizes or strides."""
    strides = torch.empty(shape, device="meta").stride()
    return tensor.as_strided(shape, strides)


def groups(cu_seqlens_q, cu_seqlens_k):
    """For each shape of sequence: the sequences' numbers, their queries and their keys."""
    by_shape = defaultdict(list)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for number, ((q0, q1), (k0, k1)) in enumerate(spans):
        require(q0 <= q1 and k0 <= k1, "illegal memory access")
        if q0 < q1 or k0 < k1:
            by_shape[q1 - q0, k1 - k0].append((number, q0, k0))
    for (queries, keys), members in by_shape.items():
        numbers, q0, k0 = torch.tensor(members).T
        yield numbers, q0[:, None] + torch.arange(queries), k0[:, None] + torch.arange(keys)


def heads_first(x, heads):
    return x.float().repeat_interleave(heads // x.shape[2], 2).transpose(1, 2)


def softmax_forward(scores, v, factors=1.0):
    """out, lse and the weights, from (B, H, Sq, Sk) scores. Hidden values are read all the same."""
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill((lse == -torch.inf)[..., None], 0.0)
    out = (weights * factors) @ heads_first(v, scores.shape[1])
    return out.transpose(1, 2).to(v.dtype), lse, weights


def softmax_backward(scores, slope_of_scores, dout, q, k, v, out, lse, factors=1.0):
    """dq, dk and dv. `slope_of_scores` is the derivative of a score in q.k."""
    heads, dtype, kv_heads = q.shape[2], q.dtype, k.shape[2]
    dout, q, k, v, out = (heads_first(x, heads) for x in (dout, q, k, v, out))
    weights = (scores - lse[..., None]).exp()
    d_scores = weights * (dout @ v.mT * factors - (dout * out).sum(-1, keepdim=True))
    d_raw = d_scores * slope_of_scores
    dq, dk, dv = d_raw @ k, d_raw.mT @ q, (weights * factors).mT @ dout
    dk, dv = (x.unflatten(1, (kv_heads, heads // kv_heads)).sum(2) for x in (dk, dv))
    return tuple(x.transpose(1, 2).to(dtype) for x in (dq, dk, dv))


def with_atomics_noise(dq):
    """Atomic additions land in any order. This moves one small element by one rounding step."""
    flat = dq.reshape(-1).clone()
    candidates = (
        (flat.abs() > 0) & (flat.abs() < flat.abs().max() / 64) if len(flat) else flat.bool()
    )
    places = candidates.nonzero()[:, 0]
    if len(places):
        place = places[_SCHEDULER.randrange(len(places))]
        flat[place] = torch.nextafter(flat[place], 2 * flat[place])
    return flat.view(dq.shape)
