"""The fixed calls, with the most telling ones first. They are in bfloat16 unless named otherwise.

Triton compiles for each dtype, head dim and set of options, so calls share those where they can.
"""

from functools import cache

import torch

from flash_attn_func._diagnostics.calls import Call

BATCH, HEADS = 2, 8  # with less work, a flash forward pass would take its split-key kernel
EVEN, SHORT, LONG = 1152, 1100, 1333  # tokens; the last two end inside a tile
PAGE = 256
HALF_TILE = 1088  # keys that end in the middle of one of cuDNN's tiles
SCALE = 0.11  # a power of two would hide the rounding of large scores


def _with_functions(table, **others):
    """A learned relative bias, and a causal mask that shows a prefix to all."""
    length = table.shape[1] // 2
    return others | {
        "score_mod": lambda score, b, h, i, j: score + table[h, i - j + length],
        "mask_mod": lambda b, h, i, j: (j <= i) | (j < length // 5),
    }


def _by_time(times, **others):
    return others | {"mask_mod": lambda b, h, i, j: times[j] <= times[i]}


def _peaked(variables, largest):
    """Scaled scores of up to about this size."""
    deviation = SCALE * variables["q"].shape[-1] ** 0.5
    return variables | {"q": variables["q"] * (largest / (5 * deviation))}


def _shifted(variables, shift):
    """One channel adds about this to every scaled score."""
    q, k = variables["q"].clone(), variables["k"].clone()
    k[..., 0] = abs(shift / SCALE) ** 0.5
    q[..., 0] = shift / SCALE / k[0, 0, 0, 0]
    return variables | {"q": q, "k": k}


def _one_hot(variables, score):
    """Each query has this score for one key, and far less for the others. Near ties would leave
    plain torch's own error to chance."""
    k = variables["k"] / variables["k"].norm(dim=-1, keepdim=True) * 8
    return variables | {"q": k.flip(1) * (score / (64 * SCALE)), "k": k}


def _hiding_tiles():
    """Of the six bands of keys, the first and the fourth are hidden from all queries. One band of
    queries sees only the last, and one sees nothing."""
    rows, keys = (torch.arange(length) * 6 // length for length in (SHORT, LONG))
    rows = rows[:, None]
    return (keys % 3 != 0) & ((rows != 1) | (keys == 5)) & (rows != 4)


@cache
def calls():
    """By name, on the CPU, and the same on every run."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(dtype)

    def qkv(queries, keys, dim=64, kv_heads=HEADS, dtype=torch.bfloat16):
        k, v = (normal(BATCH, keys, kv_heads, dim, dtype=dtype) for _ in "kv")
        return {"q": normal(BATCH, queries, HEADS, dim, dtype=dtype), "k": k, "v": v}

    def changed(change, variables):
        return {name: change(x) for name, x in variables.items()}

    def offsets(*ends):
        return torch.tensor([0, *ends], dtype=torch.int32)

    causal, left = {"causal": True}, SHORT // 4
    heads_first = changed(lambda x: x.movedim(2, 1).contiguous().movedim(1, 2), qkv(SHORT, SHORT))
    packed = changed(lambda x: x.flatten(0, 1), qkv(SHORT, LONG, 128, kv_heads=2))
    uneven = {  # with a sequence that has no query, and tokens after the last one
        "cu_seqlens_q": offsets(SHORT - 9, SHORT - 9, SHORT, 2 * SHORT - 3),
        "cu_seqlens_k": offsets(LONG, LONG + 5, LONG + 9, 2 * LONG - 1),
        "max_seqlen_q": SHORT,
        "max_seqlen_k": LONG,
    }
    pages = -(-LONG // PAGE)
    pools = {"q": packed["q"]} | {name: normal(4 * pages, PAGE, 2, 128) for name in "kv"}
    table = torch.randperm(4 * pages, generator=generator).view(4, pages).int()
    lengths = torch.tensor([SHORT, SHORT * 2 // 3])
    padding = (torch.arange(SHORT) < lengths[:, None])[:, None, None]
    slopes = 2.0 ** -torch.arange(3.0, 3 + HEADS)
    hiding = {
        "attn_mask": normal(BATCH, 1, SHORT, LONG) > -0.5,
        "q_segment_ids": (torch.arange(SHORT) * 3 // SHORT - 1).expand(BATCH, -1),
        "kv_segment_ids": (torch.arange(LONG) * 2 // LONG).expand(BATCH, -1),
        "q_offset": torch.tensor([0, LONG // 7]),
    }
    learned = qkv(SHORT, LONG) | {"attn_mask": normal(1, HEADS, SHORT, LONG)}
    half, single = qkv(SHORT, SHORT), qkv(SHORT, SHORT, dtype=torch.float32)
    scaled = {"softmax_scale": SCALE}
    # The lse's derivatives have the size of the scores, which gives the errors their measure.
    huge, capped = scaled | {"return_lse": True}, scaled | causal | {"softcap": 50.0}
    relative = half | {"table": normal(HEADS, 2 * SHORT)}
    times = {"times": 1.7e9 + 5 * torch.arange(SHORT, dtype=torch.float64)}  # beyond float32
    sharpened = {"score_mod": lambda score, b, h, i, j: score / 0.2}
    listed = [
        Call("causal, dim 64", qkv(EVEN, EVEN), causal),
        Call("causal, dim 128, GQA", qkv(SHORT, SHORT, 128, kv_heads=2), causal),
        Call("float32", single, scaled),
        Call("TF32, scores of 30", _peaked(single, 30), scaled, allows_tf32=True),
        Call("scores of 1e6", _one_hot(half, 1e6), huge),
        Call("scores of -200", _shifted(qkv(SHORT, HALF_TILE), -200), scaled),
        Call("hidden tiles", qkv(SHORT, LONG), {"attn_mask": _hiding_tiles()}),
        Call("score and mask functions", relative, arguments=_with_functions),
        Call("softcap 50", _peaked(half, 30), capped),
        Call("full, dim 128, more keys", qkv(SHORT, LONG, 128)),
        Call("TF32, scores of 100", _peaked(single, 100), scaled, allows_tf32=True),
        Call("float32, scores of 1e5", _one_hot(single, 1e5), huge),
        Call("float32, scores of 1e9", _one_hot(single, 1e9), huge),
        Call("float32, scores of -1e4", _shifted(single, -1e4), scaled),
        Call("scores of 1e9", _one_hot(half, 1e9), huge),
        Call("full, heads first", heads_first),
        Call("causal, more queries, MQA", qkv(LONG, SHORT, kv_heads=1), causal),
        Call("causal window, more keys", qkv(SHORT, LONG), {"window_size": (left, 0)}),
        Call("left window", qkv(SHORT, SHORT), {"window_size": (left, -1)}),
        Call("packed, causal", packed, uneven | causal),
        Call("packed, full", packed, uneven),
        Call("padded batch", qkv(SHORT, SHORT), {"attn_mask": padding} | causal),
        Call("dropout", qkv(SHORT, SHORT), {"dropout_p": 0.25} | causal),
        Call("lse", qkv(SHORT, SHORT), {"return_lse": True} | causal),
        Call("softcap, ALiBi", qkv(SHORT, LONG), {"softcap": 2.0, "alibi_slopes": slopes}),
        Call("mask, segments, offsets", qkv(SHORT, LONG), hiding | causal),
        Call("learned bias", learned),
        Call("paged", pools, uneven | causal | {"block_table": table}),
        Call("paged, full", pools, uneven | {"block_table": table}),
        Call("mask on float64 times", half, times, arguments=_by_time),
        Call("float32, softcap 50", single, capped),
        Call("TF32, score function", single, sharpened, allows_tf32=True),
    ]
    return {call.name: call for call in listed}
