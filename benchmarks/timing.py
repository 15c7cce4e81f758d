"""Agreement first, then times taken in alternation so that drift hits every contender alike."""

import statistics
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa

from . import work
from .rows import DIM, HEADS, causal

_SHORTEST_SAMPLE = 0.02  # seconds


def _seconds(function, device, calls=1):
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def median_times(functions, device, rounds):
    """Seconds for one call of each function, after a warm-up."""
    calls = []
    for function in functions:
        warm = _seconds(function, device)
        warm = warm if warm > 0.5 and device == "cpu" else _seconds(function, device)
        calls.append(max(1, round(_SHORTEST_SAMPLE / warm)))
    samples = [
        [_seconds(function, device, n) for function, n in zip(functions, calls, strict=True)]
        for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _check_agreement(name, contest, dtype):
    tolerance = 1e-4 if dtype is torch.float32 else 5e-2
    for ours, peer in contest.checks or [(contest.ours, p) for p in contest.peers.values()]:
        for a, b in zip(ours(), peer(), strict=True):
            error = float((a.float() - b.float()).norm() / b.float().norm())
            if not error < tolerance:
                raise SystemExit(f"{name}: results differ from a peer's by {error:.2g}")


def run_row(row, device, dtype, rounds):
    contest = row.build(device, dtype)
    _check_agreement(row.name, contest, dtype)
    ours, *others = median_times([contest.ours, *contest.peers.values()], device, rounds)
    timed = list(zip(contest.peers, others, strict=True))
    timed[: contest.rivals] = sorted(timed[: contest.rivals], key=lambda peer: peer[1])
    return {
        "work": row.name,
        "seconds": ours,
        "peers": dict(timed),
        "target": row.target,
    }


def ceiling(device, dtype):
    """FLOP/s of a large matrix product."""
    side = 8192 if device == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / median_times([lambda: matrix @ matrix], device, 7)[0]


def kernel_rates(device, dtype, rounds):
    """Useful FLOP/s of each pass on a causal problem: hidden pairs do not count."""
    data = work.Data(
        (4, 4096, 32, DIM) if device == "cuda" else (1, 2048, HEADS, DIM), device, dtype
    )
    leaves = [x.requires_grad_() for x in data.qkv]
    rates = {}
    for backend in (None, "triton" if device == "cuda" else "tiled"):
        with fa.use_backend(backend):
            chosen = fa.explain(*leaves, causal=True).passes
            for kind, function in _single_passes(data, leaves).items():
                with FlopCounterMode(display=False, custom_mapping=fa.unmasked_flop_mapping()) as c:
                    function()
                seconds = median_times([function], device, rounds)[0]
                rates[f"{kind} on {chosen[kind].backend}"] = c.get_total_flops() / seconds
    return rates


def _single_passes(data, leaves):
    """Each function runs exactly one operator, by differentiating a graph that is kept."""
    out = causal(*leaves)
    cotangent = data.cotangent.detach().requires_grad_()
    gradients = torch.autograd.grad(out, leaves, cotangent, create_graph=True)

    def through(outputs, inputs, directions):
        return lambda: torch.autograd.grad(outputs, inputs, directions, retain_graph=True)

    return {
        "forward": lambda: causal(*leaves),
        "backward": through(out, leaves, data.cotangent),
        "tangent": through(gradients, cotangent, data.tangents),
        "curvature": through(gradients, leaves, data.tangents),
    }
