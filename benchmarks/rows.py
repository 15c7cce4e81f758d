"""What is compared with what. A target bounds our time as a multiple of the first peer's."""

from functools import partial
from itertools import accumulate

import torch

import flash_attn_func as fa

from . import gpu_targets, peers, work
from .contest import Contest, Row
from .work import Data

HEADS, DIM = 8, 64
causal = partial(fa.flash_attn_func, causal=True)
causal_sdpa = partial(peers.sdpa, is_causal=True)
causal_math = partial(peers.math_sdpa, is_causal=True)


def _plain(kind, peer_name, peer, shape, device, dtype, kv_heads=None):
    data = Data(shape, device, dtype, kv_heads)
    return Contest(kind(causal, data), {peer_name: kind(peer, data)})


def _against_fused(shape, **more):
    return partial(_plain, work.step, "fused SDPA", causal_sdpa, shape, **more)


def _against_math(kind, length=2048, **more):
    return partial(_plain, kind, "math SDPA", causal_math, (1, length, HEADS, DIM), **more)


def _per_sample(device, dtype):
    data = Data((32, 256, HEADS, DIM), device, dtype)
    batched = work.batched_loss_step(causal_sdpa, data)
    return Contest(work.per_sample_gradients(causal, data), {"one batched fused step": batched})


def _behind(length, device):
    """How far each key lies behind each query."""
    positions = torch.arange(length, device=device)
    return positions[:, None] - positions


def _masked(length, mask, device, dtype, **options):
    data = Data((1, length, HEADS, DIM), device, dtype)
    peer = work.step(partial(peers.sdpa, attn_mask=mask), data)
    return Contest(work.step(partial(causal, **options), data), {"fused SDPA with a mask": peer})


def _window(device, dtype, length=4096, width=256):
    behind = _behind(length, device)
    mask = (behind >= 0) & (behind <= width)
    return _masked(length, mask, device, dtype, window_size=(width, 0))


def _segments(device, dtype, lengths=(512,) * 8):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    mask = (_behind(len(ids), device) >= 0) & (ids[:, None] == ids)
    return _masked(len(ids), mask, device, dtype, q_segment_ids=ids[None])


def _alibi(device, dtype):
    slopes = 2 ** -torch.arange(1.0, HEADS + 1, device=device)
    behind = _behind(2048, device)
    bias = (-slopes[:, None, None] * behind).masked_fill(behind < 0, -torch.inf)
    return _masked(2048, bias[None].to(dtype), device, dtype, alibi_slopes=slopes)


def _unfused(device, dtype, **options):
    data = Data((1, 2048, HEADS, DIM), device, dtype)
    bias = torch.full((2048, 2048), -torch.inf, device=device, dtype=dtype).triu(1)

    def steps(**chosen):
        peer = partial(peers.unfused, bias=bias, **chosen)
        return work.step(partial(causal, **chosen), data), work.step(peer, data)

    ours, peer = steps(**options)
    # The two draw different dropout masks, so they are checked without.
    return Contest(ours, {"unfused torch": peer}, [steps(**options | {"dropout_p": 0.0})])


def _short_sequences(device, dtype):
    lengths = torch.randint(8, 65, (2000,), generator=torch.Generator().manual_seed(0))
    offsets = torch.tensor([0, *accumulate(lengths.tolist())], dtype=torch.int32, device=device)
    real = (torch.arange(64) < lengths[:, None]).to(device)
    padded = Data((2000, 64, HEADS, DIM), device, dtype)
    padded.cotangent *= real[..., None, None]
    packed = Data((1, HEADS, DIM), device, dtype)
    packed.qkv, packed.cotangent = [x[real] for x in padded.qkv], padded.cotangent[real]

    def attend(q, k, v):
        return fa.flash_attn_varlen_func(q, k, v, offsets, offsets, 64, 64, causal=True)

    # Causal attention needs no mask for padding on the right.
    ours, peer = work.step(attend, packed), work.step(causal_sdpa, padded)
    return Contest(ours, {"padded fused SDPA": peer}, [(ours, lambda: [g[real] for g in peer()])])


def _jagged(device, dtype, sequences=64, longest=256):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(8, longest + 1, (sequences,), generator=generator).tolist()
    offsets = torch.tensor([0, *accumulate(lengths)], device=device)
    data = Data((sum(lengths), HEADS, DIM), device, dtype)

    def nested(values):
        return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)

    def packed(q, k, v):
        return fa.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=True)

    leaves, cotangent = (
        [nested(x).detach().requires_grad_() for x in data.qkv],
        nested(data.cotangent),
    )

    def step():
        out = fa.scaled_dot_product_attention(*leaves, is_causal=True)
        return torch.autograd.grad(out, leaves, cotangent)

    peer = work.step(packed, data)
    check = (lambda: [gradient.values().transpose(0, 1) for gradient in step()], peer)
    return Contest(step, {"our varlen function": peer}, [check])


CPU_ROWS = [
    Row("causal step, 2048 tokens", 1.0, _against_fused((1, 2048, HEADS, DIM))),
    Row("vmap(grad), 32 x 256 tokens", 1.1, _per_sample),
    Row("jvp, causal, 2048", 1 / 6, _against_math(work.jvp)),
    Row("HVP by jvp(grad), causal, 2048", 1 / 4, _against_math(work.hvp)),
    Row("HVP by double backward, causal, 2048", 1 / 4, _against_math(work.double_backward)),
    Row("step, window 256 of 4096", 1 / 6, _window),
    Row("causal step, 8 segments of 512", 1 / 5, _segments),
    Row("step with softcap, causal, 2048", 1 / 2.5, partial(_unfused, softcap=30.0)),
    Row("step with dropout, causal, 2048", 1 / 2.5, partial(_unfused, dropout_p=0.1)),
    Row("step with ALiBi, causal, 2048", 1 / 1.3, _alibi),
    Row("step, 2,000 packed sequences of 8-64", 1.0, _short_sequences),
    Row("causal step, 64 jagged sequences of 8-256", 1.2, _jagged),
]

# Shapes that nothing was tuned on.
NEIGHBOUR_ROWS = [
    Row(
        "causal step, 8 jagged sequences of 8-128", None, partial(_jagged, sequences=8, longest=128)
    ),
    Row("causal step, 8 x 500 tokens", None, _against_fused((8, 500, HEADS, DIM))),
    Row("causal step, 1500 tokens, 6 heads of 80", None, _against_fused((1, 1500, 6, 80))),
    Row("causal step, 4096 tokens, dim 128", None, _against_fused((1, 4096, 4, 128))),
    Row("causal step, 2048, 2 kv heads", None, _against_fused((1, 2048, HEADS, DIM), kv_heads=2)),
    Row("HVP by jvp(grad), 1500, 2 kv heads", None, _against_math(work.hvp, 1500, kv_heads=2)),
    Row("step, window 100 of 3000", None, partial(_window, length=3000, width=100)),
    Row(
        "causal step, 5 uneven segments",
        None,
        partial(_segments, lengths=(900, 77, 500, 1300, 223)),
    ),
]


GPU_ROWS = gpu_targets.rows(more_peers=True) + [Row(row.name, None, row.build) for row in CPU_ROWS]
