"""Rows against the strongest peer for each job, at the sizes that models have."""

from functools import partial

import torch

import flash_attn_func as fa

from . import peers, work
from .contest import Contest, Row
from .work import Data

FUSED, PLAIN, COMPILED = "fused SDPA", "plain torch", "compiled plain torch"


def _compiled(kind, attend, data):
    """Transforms compile whole. A step's backward pass is compiled with its forward."""
    torch.compiler.reset()  # rows share code, whose recompilations torch would count and cap
    if kind is work.step:
        return kind(torch.compile(attend, dynamic=False), data)
    return torch.compile(kind(attend, data), dynamic=False, fullgraph=True)


def against(
    names,
    kind,
    shape,
    device,
    dtype,
    *,
    causal=False,
    padded=False,
    kv_heads=None,
    compiled=False,
    rivals=None,
):
    """`shape` is (batch, heads, tokens, dim). `padded` hides the last keys, and `compiled` compiles
    our side."""
    batch, heads, tokens, dim = shape
    data = Data((batch, tokens, heads, dim), device, dtype, kv_heads)
    mask, bias = None, None
    if causal:
        bias = torch.full((tokens, tokens), -torch.inf).triu(1).to(device, dtype)
    elif padded:
        lengths = _lengths(batch, tokens, device).view(-1, 1, 1, 1)
        mask = torch.arange(tokens, device=device) < lengths
        bias = mask.to(dtype).log()
    plain = partial(peers.unfused, bias=bias)
    builders = {
        FUSED: lambda: kind(partial(peers.sdpa, is_causal=causal, attn_mask=mask), data),
        "math SDPA": lambda: kind(partial(peers.math_sdpa, is_causal=causal, attn_mask=mask), data),
        PLAIN: lambda: kind(plain, data),
        COMPILED: lambda: _compiled(kind, plain, data),
    }
    attend = partial(fa.flash_attn_func, causal=causal, attn_mask=mask)
    ours = _compiled(kind, attend, data) if compiled else kind(attend, data)
    return Contest(ours, {name: builders[name]() for name in names}, rivals=rivals or len(names))


fused = partial(against, [FUSED], work.step)
_unfused = partial(against, ["math SDPA", PLAIN])
_unfused_and_compiled = partial(against, ["math SDPA", PLAIN, COMPILED], rivals=2)


def _lengths(batch, tokens, device):
    return torch.linspace(tokens // 2, tokens, batch, device=device).long()


def key_padding(device, dtype, tokens=128):
    return fused((16, 12, tokens, 64), device, dtype, padded=True)


def _learned_bias(device, dtype):
    data = Data((32, 49, 12, 32), device, dtype)
    data.qkv += (torch.randn(1, 12, 49, 49, device=device, dtype=dtype),)

    def step(attend):
        return work.step(lambda q, k, v, bias: attend(q, k, v, attn_mask=bias), data)

    return Contest(step(fa.flash_attn_func), {"SDPA": step(peers.sdpa)})


def decoding(device, dtype, kv_heads=16):
    q, k, v = Data((8, 2048, 16, 64), device, dtype, kv_heads).qkv
    q, lengths = q[:, :1].clone(), _lengths(8, 2048, device)
    mask = torch.arange(2048, device=device) < lengths.view(-1, 1, 1, 1)
    return Contest(
        lambda: (fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),),
        {FUSED: lambda: (peers.sdpa(q, k, v, attn_mask=mask),)},
    )


def one_query(device, dtype):
    q, k, v = Data((1, 65_536, 1, 64), device, dtype).qkv
    ours, peer = (partial(f, q[:, :1], k, v) for f in (fa.flash_attn_func, peers.sdpa))
    return Contest(lambda: (ours(),), {FUSED: lambda: (peer(),)})


def _in_float64(build, device, dtype):
    return build(device, torch.float64)


_LONG = 1, 8, 2048, 64
_SINGLE = {"jvp": work.jvp, "HVP": work.hvp}
_MAPPED = {
    "jvp": work.mapped_jvp,
    "vjp": work.mapped_vjp,
    "HVP": work.mapped_hvp,
    "jvp(jvp)": work.mapped_second_jvp,
}

TARGET_ROWS = [
    Row(f"causal step {_LONG}", 0.75, partial(fused, _LONG, causal=True)),
    Row("step (16, 8, 256, 64)", 0.9, partial(fused, (16, 8, 256, 64))),
    Row("step with key padding (16, 12, 128, 64)", 0.9, key_padding),
    Row("one query over 2048 padded keys, batch 8, 16 heads", 1.1, decoding),
    *(
        Row(
            f"{name}, causal {_LONG}",
            1 / speed_up,
            partial(against, [COMPILED], _SINGLE[name], _LONG, causal=True),
        )
        for name, speed_up in (("jvp", 4.5), ("HVP", 3.2))
    ),
    *(
        Row(f"{name} {shape}", 1 / speed_up, partial(_unfused_and_compiled, _SINGLE[name], shape))
        for shape in ((32, 12, 64, 64), (8, 12, 197, 64))
        for name, speed_up in (("jvp", 2.5), ("HVP", 1.8))
    ),
    *(
        Row(
            f"vmap of {name}, {count} directions over {shape}",
            1 / speed_up,
            partial(_unfused_and_compiled, partial(kind, count=count), shape),
        )
        for count, shape, speed_up in ((48, (16, 4, 16, 32), 1.2), (16, (1, 4, 256, 64), 1.5))
        for name, kind in _MAPPED.items()
    ),
]

NEIGHBOUR_ROWS = [
    Row(
        "causal step, one head (1, 1, 4000, 64)",
        None,
        partial(fused, (1, 1, 4000, 64), causal=True),
    ),
    Row("one query, one head over 65,536 keys", None, one_query),
    Row("step with a learned bias for each head (32, 12, 49, 32)", None, _learned_bias),
    Row("one query over 2048 padded keys, 4 kv heads", None, partial(decoding, kv_heads=4)),
    Row(
        "float64 step (4, 8, 300, 64)", None, partial(_in_float64, partial(fused, (4, 8, 300, 64)))
    ),
    Row(
        "float64 HVP (8, 4, 100, 40)",
        None,
        partial(_in_float64, partial(_unfused, work.hvp, (8, 4, 100, 40))),
    ),
]

# From 2048 tokens on there are fewer heads, so that the unfused peers fit in 4 GiB.
_SWEPT_SHAPES = [(1024 // n, 8, n, 64) for n in (16, 64, 256, 1024)]
_SWEPT_SHAPES += [(1, 4, 4096, 64), (1, 1, 8192, 64)]
_SWEPT_WORK = {
    "step": (work.step, [FUSED, COMPILED]),
    "jvp": (work.jvp, [PLAIN, COMPILED]),
    "HVP": (work.hvp, [PLAIN, COMPILED]),
}
# By (work, tokens).
SWEEP_ROWS = {
    (name, shape[2]): Row(
        f"{name}, causal {shape}", None, partial(against, names, kind, shape, causal=True)
    )
    for name, (kind, names) in _SWEPT_WORK.items()
    for shape in _SWEPT_SHAPES
}
