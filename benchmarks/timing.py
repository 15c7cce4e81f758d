"""Agreement first, then times taken in alternation so that drift hits every contender alike."""

import statistics
import time

import torch

_SHORTEST_SAMPLE = 0.02  # seconds
_SPINNING = 0.03  # seconds for which an idle pool's threads may still take up the cores


def _seconds(function, device, calls=1):
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def median_times(functions, device, rounds, lead_in=0.0):
    """Seconds for one call of each function, after a warm-up. Before each sample the function
    runs untimed for `lead_in` seconds."""

    def sample(function, calls):
        end = time.perf_counter() + lead_in
        while time.perf_counter() < end:
            function()
        return _seconds(function, device, calls)

    calls = []
    for function in functions:
        warm = _seconds(function, device)
        warm = warm if warm > 0.5 and device == "cpu" else _seconds(function, device)
        calls.append(max(1, round(_SHORTEST_SAMPLE / warm)))
    samples = [
        [sample(function, n) for function, n in zip(functions, calls, strict=True)]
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
    lead_in = _SPINNING if contest.has_several_pools else 0.0
    ours, *others = median_times([contest.ours, *contest.peers.values()], device, rounds, lead_in)
    timed = list(zip(contest.peers, others, strict=True))
    timed[: contest.rivals] = sorted(timed[: contest.rivals], key=lambda peer: peer[1])
    return {
        "work": row.name,
        "seconds": ours,
        "peers": dict(timed),
        "target": row.target,
    }
