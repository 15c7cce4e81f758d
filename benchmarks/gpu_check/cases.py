"""The fixed calls, all in bfloat16, with the most common ones first."""

from functools import cache

import torch

from flash_attn_func._diagnostics.calls import Call

BATCH, HEADS = 2, 8  # with less work, a flash forward pass would take its split-key kernel
EVEN, SHORT, LONG = 1152, 1100, 1333  # tokens; the last two end inside a tile
PAGE = 256


@cache
def calls():
    """By name, on the CPU, and the same on every run."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).bfloat16()

    def qkv(queries, keys, dim=64, kv_heads=HEADS):
        k, v = (normal(BATCH, keys, kv_heads, dim) for _ in "kv")
        return {"q": normal(BATCH, queries, HEADS, dim), "k": k, "v": v}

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
    listed = [
        Call("causal, dim 64", qkv(EVEN, EVEN), causal),
        Call("causal, dim 128, GQA", qkv(SHORT, SHORT, 128, kv_heads=2), causal),
        Call("full, dim 128, more keys", qkv(SHORT, LONG, 128)),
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
    ]
    return {call.name: call for call in listed}
