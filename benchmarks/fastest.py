"""The targets for bfloat16 and for fused passes on a CPU, and neighbours that must gain alike.

Shapes are (batch, heads, tokens, dim). An HVP is of a squared loss, so that no product drops out.
"""

from functools import partial

import torch

import flash_attn_func as fa

from . import engines, peers, work
from .best_peer import COMPILED, FUSED, PLAIN, against
from .contest import Contest, Row

_DERIVATIVES = {"jvp": work.jvp, "HVP": work.squared_hvp}
_PEERS = {"jvp": [PLAIN], "HVP": [PLAIN], "step": [PLAIN, FUSED]}
_WORK = _DERIVATIVES | {"step": work.step}


def _eager(name, shape, **options):
    build = partial(against, _PEERS[name], _WORK[name], shape, rivals=1, **options)
    details = "".join(f", {option}={value}" for option, value in options.items())
    return f"{name} {shape}{details}", build


def _compiled(name, shape):
    build = partial(against, [COMPILED], _WORK[name], shape, compiled=True)
    return f"{name} {shape}, both sides compiled", build


def _data(shape, device, dtype, kv_heads=None):
    batch, heads, tokens, dim = shape
    return work.Data((batch, tokens, heads, dim), device, dtype, kv_heads)


def _inference(data, against_engines):
    """`against_engines` makes them rivals, and not only further peers."""
    q, k, _ = data.qkv
    others = {FUSED: work.forward(peers.sdpa, data)}
    if q.shape[2] == k.shape[2]:
        others |= engines.forward_passes(data.qkv)
    rivals = len(others) if against_engines else 1
    ours = work.forward(fa.flash_attn_func, data)
    return Contest(ours, others, rivals=rivals, has_several_pools=True)


def _forward(shape):
    return f"forward {shape}", lambda *where: _inference(_data(shape, *where), against_engines=True)


def _one_query(shape, kv_heads=None):
    def build(device, dtype):
        data = _data(shape, device, dtype, kv_heads)
        q, k, v = data.qkv
        data.qkv = q[:, :1].clone(), k, v
        return _inference(data, against_engines=False)

    return f"one query over {shape}" + f", {kv_heads=}" * bool(kv_heads), build


def _jvp_against_our_forward(shape):
    def build(device, dtype):
        data = _data(shape, device, dtype)
        ours, forward = work.jvp(fa.flash_attn_func, data), work.forward(fa.flash_attn_func, data)
        checks = [(ours, work.jvp(peers.unfused, data))]
        return Contest(ours, {"our forward pass": forward}, checks)

    return f"jvp {shape}, in forward passes", build


_SHORT, _MEDIUM, _LONG = (32, 12, 64, 64), (8, 12, 256, 64), (1, 8, 1024, 64)
_TARGETS = {
    torch.bfloat16: [
        *((0.55, _eager("jvp", shape)) for shape in (_MEDIUM, _LONG)),
        *((0.7, _eager("HVP", shape)) for shape in (_MEDIUM, _LONG)),
        *((1.0, _compiled(name, x)) for name in _DERIVATIVES for x in (_SHORT, _MEDIUM, _LONG)),
        (0.85, _eager("step", (16, 12, 128, 64))),
        *((0.95, _forward((1, 8, 2048, dim))) for dim in (64, 128)),
    ],
    torch.float32: [
        (3.0, _jvp_against_our_forward(_LONG)),
        *((0.9, _compiled(name, (64, 8, 16, 32))) for name in _DERIVATIVES),
        (0.95, _one_query((8, 16, 2048, 64))),
    ],
}

_ODD_SHAPES = (8, 8, 333, 16), (8, 12, 197, 40), (2, 6, 777, 80), (8, 4, 150, 128)
_OPTIONS = {"kv_heads": 3}, {"causal": True}, {"padded": True}
_NEIGHBOURS = [
    *(_eager(name, shape) for name in _WORK for shape in _ODD_SHAPES),
    *(_eager(name, _MEDIUM, **options) for name in _WORK for options in _OPTIONS),
    *(_forward(shape) for shape in ((64, 8, 16, 32), _SHORT, *_ODD_SHAPES, (1, 4, 4099, 128))),
    _one_query((8, 16, 1999, 32)),
    _one_query((8, 8, 1999, 128)),
    _one_query((8, 16, 2048, 64), kv_heads=4),
]

ROWS = [
    *(
        Row(name, target, build, dtype)
        for dtype, targets in _TARGETS.items()
        for target, (name, build) in targets
    ),
    *(Row(name, None, build) for name, build in _NEIGHBOURS),
]
