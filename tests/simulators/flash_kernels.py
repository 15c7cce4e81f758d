"""A stand-in for the `flash_attn_2_cuda` extension, with its limits and its quirks.

Each pass has its own bias and mask, from flash_fwd_kernel.h and from flash_bwd_kernel.h.
"""

import math
from typing import NamedTuple

import torch

from flash_attn_func._backends.vendor import devices

from ..support.rotation import rotated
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

launches = []  # the name of each kernel that any simulator has run
INT_RANGE = 2**31
BACKWARD_TILE = 64, 128  # queries and keys
PAGED_TILE = 64  # queries


class Params(NamedTuple):
    scale: float
    left: int
    right: int
    is_causal: bool
    softcap: float
    slopes: torch.Tensor | None
    dropout_p: float
    rng_state: torch.Tensor | None

    def _capped(self, q, k):
        """q.k after softcap, the scale still to be applied, and the derivative of both in q.k."""
        x = heads_first(q, q.shape[2]) @ heads_first(k, q.shape[2]).mT
        if self.softcap <= 0:
            return x, self.scale, self.scale
        x = torch.tanh(x * (self.scale / self.softcap))
        return x, self.softcap, self.scale * (1 - x * x)

    def forward_scores(self, q, k, numbers):
        """The scores of these sequences. Scaling comes last."""
        (x, scale, _), length_q, length_k = self._capped(q, k), q.shape[1], k.shape[1]
        key = torch.arange(length_k)
        ahead = key - torch.arange(length_k - length_q, length_k)[:, None]
        if self.slopes is not None:
            slopes = self.slopes[numbers, :, None, None] / scale
            x = x + slopes * (key if self.is_causal else -ahead.abs())
        if self.left >= 0:
            x = x.masked_fill((ahead < -self.left) | (ahead > self.right), -torch.inf)
        return x * scale

    def backward_scores(self, q, k, numbers):
        """The scores as the backward kernel rebuilds them, and their derivative in q.k."""
        (x, scale, slope), length_q, length_k = self._capped(q, k), q.shape[1], k.shape[1]
        row, column = torch.arange(length_q)[:, None], torch.arange(length_k)
        centre = row + length_k - length_q
        if self.slopes is not None:
            bias = column if self.is_causal else -(centre - column).abs()
            x = x + self.slopes[numbers, :, None, None] / scale * bias
        if self.left < 0:
            return x * scale, slope
        # A tile of keys visits a range of tiles of queries, and masks the pairs within those.
        rows, columns = BACKWARD_TILE
        corner = column // columns * columns + length_q - length_k
        shown = (row // rows >= (corner - self.right) // rows) & (column < centre + 1 + self.right)
        if not self.is_causal:
            shown &= row // rows * rows < corner + columns + self.left
            shown &= column >= centre - self.left
        return x.masked_fill(~shown, -torch.inf) * scale, slope

    def kept(self, numbers, heads, length_q, length_k):
        """A function of the generator, b * heads + h, the row and the column."""
        seed, offset = raw(self.rng_state, 2).tolist()
        x = offset + 32 * (numbers[:, None] * heads + torch.arange(heads))[..., None, None]
        for term in (seed, torch.arange(length_q)[:, None], torch.arange(length_k), 0):
            x = (x + term) * 0x2545F491 % 2**31
            x = x ^ (x >> 15)
        return (x >> 7) % 256 <= math.floor(255 * (1 - self.dropout_p))

    def factors(self, numbers, scores):
        if not self.dropout_p:
            return 1.0
        return self.kept(numbers, *scores.shape[1:]) / (1 - self.dropout_p)


def make_params(
    q, k, v, batch, length_k, slopes, p, scale, causal, left, right, softcap, rng_state
):
    (heads, dim), kv_heads = q.shape[-2:], k.shape[-2]
    require(devices.capability(q.device)[0] >= 8, "only supports Ampere GPUs or newer")
    require(q.dtype in (torch.float16, torch.bfloat16), "only support fp16 and bf16 data type")
    require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    require(batch > 0, "batch size must be positive")
    require(dim <= 256 and dim % 8 == 0, "head size must be a multiple of 8, at most 256")
    require(heads % kv_heads == 0, "heads in key/value must divide heads in query")
    require(k.shape == v.shape and k.shape[-1] == dim, "k and v have the wrong shape")
    require(p < 1 and not (softcap > 0 and p > 0), "Softcapping does not support dropout")
    require_aligned(q=q, k=k, v=v)
    require_grid(batch, heads)
    if slopes is not None:
        require(slopes.dtype is torch.float32, "ALiBi slopes must have dtype fp32")
        require(slopes.stride(-1) == 1, "ALiBi slopes must have contiguous last dimension")
        require(slopes.shape in ((heads,), (batch, heads)), "ALiBi slopes have the wrong shape")
        slopes = slopes.expand(batch, heads)
    left, right = (-1 if side >= length_k else side for side in (left, right))
    right = 0 if causal else right
    is_causal = left < 0 and right == 0
    if (left < 0) != (right < 0):
        left, right = (length_k if side < 0 else side for side in (left, right))
    return Params(scale, left, right, is_causal, softcap, slopes, p, rng_state)


def _draw(p, batch, heads):
    """The state is uninitialised without dropout. More sequences advance the generator further."""
    if not p:
        return torch.full((2,), -12345)
    return torch.randint(2**31, (2 + batch * heads % 7,))[:2].clone()


def attend(params, q, k, v, numbers, dmask=None):
    scores = params.forward_scores(q, k, numbers)
    out, lse, weights = softmax_forward(scores, v, params.factors(numbers, scores))
    if dmask is not None and scores.numel():
        signed = torch.where(params.kept(numbers, *scores.shape[1:]), weights, -weights)
        signed = signed.masked_fill(scores == -torch.inf, -torch.nan)
        dmask[numbers, :, : q.shape[1], : k.shape[1]] = signed.to(q.dtype)
    return out, lse.masked_fill(lse.isnan() | (lse == -torch.inf), torch.inf)


def _new_dmask(wanted, q, p, batch, *lengths):
    require(p > 0 or not wanted, "return_softmax is only supported when p_dropout > 0.0")
    if not wanted:
        return None
    return unwritten(batch, q.shape[-2], *(n + -n % 128 for n in lengths), dtype=q.dtype)


def fwd(q, k, v, out, slopes, p, scale, causal, left, right, softcap, return_softmax, generator):
    launches.append("fwd")
    (batch, length_q, heads, _), length_k = q.shape, k.shape[1]
    require(out is generator is None and k.shape[0] == batch, "bad arguments")
    causal = causal and (length_q > 1 or slopes is not None)
    state = _draw(p, batch, heads)
    options = slopes, p, scale, causal, left, right, softcap, state
    params = make_params(q, k, v, batch, length_k, *options)
    require(length_q > 0, "invalid configuration argument")
    dmask = _new_dmask(return_softmax, q, p, batch, length_q, length_k)
    out, lse = attend(params, q, k, v, torch.arange(batch), dmask)
    return torch.empty_like(q).copy_(out), lse, q.new_empty(0) if dmask is None else dmask, state


def paged_tokens(pool, table, sequence, length):
    """Reads only the entries of the table that these tokens need."""
    require(table.dtype is torch.int32 and table.stride(1) == 1, "bad table of pages")
    slots, page_size = torch.arange(length), pool.shape[1]
    blocks = table[sequence, slots // page_size].long()
    require(((blocks >= 0) & (blocks < len(pool))).all(), "illegal memory access")
    return pool[blocks, slots % page_size]


def _keys_in_use(k, v, cu_k, seqused_k, table):
    """As packed tensors. From block_info.h: given seqused_k, cu_k only says where each starts."""
    require_aligned(k=k, v=v)
    lengths = cu_k.diff() if seqused_k is None else seqused_k
    require_offsets(lengths, cu_k[1:])
    if table is not None:
        require(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
        require(len(table) == len(lengths), "block_table must have a row for each sequence")

    def in_use(pool, number, length):
        if table is None:
            return pool[cu_k[number] + torch.arange(length)]
        return paged_tokens(pool, table, number, length)

    k, v = (torch.cat([in_use(x, *pair) for pair in enumerate(lengths.tolist())]) for x in (k, v))
    return k, v, torch.cat([cu_k[:1] * 0, lengths.cumsum(0)])


def varlen_fwd(
    q, k, v, out, cu_q, cu_k, seqused_k, leftpad_k, block_table, slopes, max_q, max_k,
    p, scale, zero_tensors, causal, left, right, softcap, return_softmax, generator,
):  # fmt: skip
    launches.append("varlen_fwd")
    require(out is leftpad_k is generator is None, "not simulated")
    require_offsets(cu_q, cu_k)
    if block_table is not None or seqused_k is not None:
        k, v, cu_k = _keys_in_use(k, v, cu_k, seqused_k, block_table)
    (tokens, heads, _), batch = q.shape, len(cu_q) - 1
    causal = causal and (max_q > 1 or slopes is not None)
    state = _draw(p, batch, heads)
    params = make_params(
        q, k, v, batch, max_k, slopes, p, scale, causal, left, right, softcap, state
    )
    require(max_q > 0, "invalid configuration argument")
    if max_q == 1 and heads > k.shape[1] and params.left < 0 and not p and slopes is None:
        require(tokens == batch, "the shortcut for one query cannot reshape q")
        cu_q = torch.arange(batch + 1)
    dmask = _new_dmask(return_softmax, q, p, batch, max_q, max_k)
    out, lse = torch.empty_like(q).fill_(torch.nan), unwritten(heads, tokens, dtype=torch.float32)
    if zero_tensors:
        out.zero_(), lse.fill_(-torch.inf)
        dmask = None if dmask is None else dmask.zero_()
    for numbers, rows, keys in groups(cu_q, cu_k):
        part, part_lse = attend(params, q[rows], k[keys], v[keys], numbers, dmask)
        out[rows[:, :max_q]] = part[:, :max_q]
        lse[:, rows[:, :max_q]] = part_lse.transpose(0, 1)[..., :max_q]
    if block_table is not None:
        _misplace_idle_lse(params, lse, cu_q, cu_k, max_q)
    return out, lse, q.new_empty(0) if dmask is None else dmask, state


def _misplace_idle_lse(params, lse, cu_q, cu_k, max_q):
    """Pages take the split-key kernel. A tile of queries without a key leaves it early, and
    writes its lse where a dense (batch, heads, max_q) one would have it."""
    heads, places = len(lse), []
    for number, (queries, keys) in enumerate(zip(cu_q.diff(), cu_k.diff(), strict=True)):
        for first in range(0, queries, PAGED_TILE):
            last_key = first + PAGED_TILE - 1 + keys - queries + params.right
            if keys == 0 or (params.left >= 0 and last_key < 0):
                rows = torch.arange(first, min(first + PAGED_TILE, queries))
                lse[:, cu_q[number] + rows] = torch.nan
                places.append((number * heads + torch.arange(heads)[:, None]) * max_q + rows)
    for place in places:
        require(place.max() < lse.numel(), "illegal memory access")
        lse.view(-1)[place] = torch.inf


def _gradients(params, numbers, dout, q, k, v, out, lse):
    scores, slope = params.backward_scores(q, k, numbers)
    return softmax_backward(scores, slope, dout, q, k, v, out, lse, params.factors(numbers, scores))


def require_accumulator_fits(q, sequences=None):
    """The backward kernels find their place in the fp32 accumulator of dq with an `int`."""
    heads, dim = q.shape[-2:]
    if sequences is None:
        rows = len(q) * (q.shape[1] + -q.shape[1] % 128)
    else:
        rows = len(q) + 128 * sequences
    columns = dim + -dim % (32 if dim <= 128 else 64)
    require(rows * heads * columns <= INT_RANGE, "illegal memory access")


def _prepare_backward(params, dout, q, k, v, out, lse, dq, dk, dv):
    """False if the kernel is skipped."""
    require(dout.dtype == out.dtype == q.dtype, "dout and out must have the dtype of q")
    require(dout.shape == out.shape == q.shape, "dout and out must have the shape of q")
    require(lse.dtype is torch.float32, "lse would be misread")
    require(params.rng_state is not None or not params.dropout_p, "a new mask would be drawn")
    require_aligned(dout=dout, out=out, dq=dq, dk=dk, dv=dv)
    for gradient, x in ((dq, q), (dk, k), (dv, v)):
        require((gradient.shape, gradient.dtype) == (x.shape, x.dtype), "a gradient does not fit")
        gradient.fill_(torch.nan)
    small = devices.capability(q.device) in ((8, 6), (8, 9), (12, 0))
    return not (small and params.dropout_p and q.shape[-1] > 192)


def bwd(
    dout, q, k, v, out, lse, dq, dk, dv, slopes, p, scale, causal, left, right, softcap,
    deterministic, generator, rng_state,
):  # fmt: skip
    launches.append("bwd")
    (batch, length_q, heads, _), length_k = q.shape, k.shape[1]
    options = slopes, p, scale, causal, left, right, softcap, rng_state
    params = make_params(q, k, v, batch, length_k, *options)
    require(length_k > 0, "invalid configuration argument")
    require_accumulator_fits(q)
    if _prepare_backward(params, dout, q, k, v, out, lse, dq, dk, dv):
        lse = raw(lse, batch, heads, length_q)
        results = _gradients(params, torch.arange(batch), dout, q, k, v, out, lse)
        dq.copy_(results[0] if deterministic else with_atomics_noise(results[0]))
        dk.copy_(results[1]), dv.copy_(results[2])
    return dq, dk, dv, torch.empty(batch, heads, length_q + -length_q % 128)


def varlen_bwd(
    dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, slopes, max_q, max_k, p, scale, zero_tensors,
    causal, left, right, softcap, deterministic, generator, rng_state,
):  # fmt: skip
    launches.append("varlen_bwd")
    require_offsets(cu_q, cu_k)
    (tokens, heads, _), batch = q.shape, len(cu_q) - 1
    options = slopes, p, scale, causal, left, right, softcap, rng_state
    params = make_params(q, k, v, batch, max_k, *options)
    require(max_k > 0, "invalid configuration argument")
    require_accumulator_fits(q, batch)
    runs = _prepare_backward(params, dout, q, k, v, out, lse, dq, dk, dv)
    if zero_tensors:
        dq.zero_(), dk.zero_(), dv.zero_()
    lse = raw(lse, heads, tokens)
    for numbers, rows, keys in groups(cu_q, cu_k) if runs else ():
        tensors = dout[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows].transpose(0, 1)
        part_q, part_k, part_v = _gradients(params, numbers, *tensors)
        dq[rows[:, :max_q]] = (part_q if deterministic else with_atomics_noise(part_q))[:, :max_q]
        dk[keys[:, :max_k]], dv[keys[:, :max_k]] = part_k[:, :max_k], part_v[:, :max_k]
    return dq, dk, dv, torch.empty(0)


def _first_read(params, length_q, length_k, dim):
    """Tiles of keys before the window are skipped, and so new keys there are not appended."""
    if params.left < 0 or params.is_causal:
        return 0
    tile = 256 if dim <= 64 else 128 if dim <= 128 else 64
    return max(0, length_k - length_q - params.left) // tile * tile


def fwd_kvcache(
    q, k_cache, v_cache, k, v, seqlens, cos, sin, batch_idx, leftpad, table, slopes, out,
    scale, causal, left, right, softcap, interleaved, num_splits,
):  # fmt: skip
    """Checks no index: an overflow here is an IndexError, where a GPU would corrupt memory."""
    launches.append("fwd_kvcache")
    require(-INT_RANGE <= num_splits <= 128, "num_splits > 128 not supported")
    batch, length_q = q.shape[:2]
    page = capacity = k_cache.shape[1]
    if table is not None:
        require(page % 256 == 0, "Paged KV cache block size must be divisible by 256")
        require(batch_idx is leftpad is None, "Paged KV cache takes no cache_batch_idx or leftpad")
        require(table.dtype is torch.int32 and table.stride(1) == 1, "bad block_table")
        capacity *= table.shape[1]
    for indices in (seqlens, batch_idx, leftpad):
        if indices is not None:
            require_offsets(indices)
            require(indices.shape == (batch,), "indices must have shape (batch_size,)")
    causal = causal and (length_q > 1 or slopes is not None)
    options = slopes, 0.0, scale, causal, left, right, softcap, None
    params = make_params(q, k_cache, v_cache, batch, capacity, *options)
    if k is not None:
        require(seqlens is not None and length_q <= capacity, "new keys need seqlens_k and room")
        require_aligned(k=k, v=v)
    if cos is not None:
        require(k is not None, "rotary needs new keys")
        require(cos.shape[1] % 8 == 0, "Only rotary dimensions divisible by 16 are supported")
        require(len(cos) >= capacity, "cos/sin seqlen must be at least the seqlen of KV cache")
        require(cos.dtype == sin.dtype == q.dtype, "rotary_cos must have the same dtype as query")
        require(cos.is_contiguous() and sin.is_contiguous(), "rotary_cos must be contiguous")

    results = []
    for b in range(batch):
        start = 0 if leftpad is None else int(leftpad[b])
        used, new = capacity if seqlens is None else int(seqlens[b]), 0 if k is None else k.shape[1]
        slots, query = torch.arange(start, used + new), q[b]
        row = torch.full_like(slots, b if batch_idx is None else int(batch_idx[b]))
        where = (row, slots) if table is None else (table[b, slots // page].long(), slots % page)
        first = _first_read(params, length_q, len(slots), q.shape[3])
        if new:
            key = k[b]
            if cos is not None:
                moved = used + torch.arange(length_q if params.left >= 0 else 1)
                query = rotated(query, cos, sin, moved, interleaved)
                key = rotated(key, cos, sin, slots[-new:], interleaved)
            written = min(new, len(slots) - first)
            tail = where[0][-written:], where[1][-written:]
            k_cache.data[tail], v_cache.data[tail] = key[-written:], v[b, -written:]
        keys, values = k_cache[where][None], v_cache[where][None]
        keys[:, :first], values[:, :first] = 0.0, 0.0  # never read
        results.append(attend(params, query[None], keys, values, torch.tensor([b])))
    return [torch.cat(parts).detach() for parts in zip(*results, strict=True)]
