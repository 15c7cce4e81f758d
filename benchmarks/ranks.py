"""A ring on 2, 4 and 8 gloo processes of one thread: memory, balance, bytes sent, and time."""

import importlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa
from flash_attn_func.distributed import sequence_parallel_attn_func

from . import work
from .memory import peak_bytes
from .rows import DIM, HEADS

SIZES = 2, 4, 8
TOKENS_PER_RANK, TIMED_TOKENS = 2048, 8192
_HEADS_FOR_MEMORY = 4
_ring = partial(sequence_parallel_attn_func, causal=True, strategy="ring", layout="zigzag")
# By the manual: the multiples of 3/4 (P - 1) slices of k and v that a rank sends on average.
_UNITS = {work.forward: 1, work.jvp: 2, work.step: 3, work.squared_hvp: 6}
# Each block of this size or more is mapped by itself, so resident memory follows the live tensors.
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _data(tokens, heads=HEADS, dtype=torch.float32):
    return work.Data((1, tokens, heads, DIM), "cpu", dtype)


def _from_every_rank(number):
    numbers = [None] * dist.get_world_size()
    dist.all_gather_object(numbers, number)
    return numbers


def _peak_of_an_hvp():
    work.squared_hvp(_ring, _data(128))()  # load libraries and compile kernels
    hvp = work.squared_hvp(_ring, _data(TOKENS_PER_RANK, _HEADS_FOR_MEMORY))
    before = peak_bytes("cpu", reset=True)
    hvp()
    return max(_from_every_rank(peak_bytes("cpu") - before))


def _imbalance(layout):
    with FlopCounterMode(display=False, custom_mapping=fa.unmasked_flop_mapping()) as counter:
        work.step(partial(_ring, layout=layout), _data(128))()
    flops = _from_every_rank(counter.get_total_flops())
    return max(flops) / statistics.mean(flops)


def _bytes_over_formula():
    data, ratios = _data(128), []
    one_unit = 3 / 4 * (dist.get_world_size() - 1) * 2 * data.qkv[1].nbytes
    for kind, units in _UNITS.items():
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as send:
            kind(_ring, data)()
        sent = _from_every_rank(sum(call.args[1].nbytes for call in send.call_args_list))
        ratios.append(statistics.mean(sent) / (units * one_unit))
    return max(ratios, key=lambda ratio: abs(ratio - 1))


def _counts():
    return {
        "peak": _peak_of_an_hvp(),
        "zigzag": _imbalance("zigzag"),
        "contiguous": _imbalance("contiguous"),
        "bytes": _bytes_over_formula(),
    }


def _ring_flash_attn():
    """Its adapter for transformers imports a name that transformers 5 does not have."""
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()
    with fa.patch_flash_attn():
        return importlib.import_module("ring_flash_attn").zigzag_ring_flash_attn_func


def _step_times(rounds):
    own, is_first = _data(TIMED_TOKENS // dist.get_world_size()), dist.get_rank() == 0
    alone = work.step(partial(fa.flash_attn_func, causal=True), _data(TIMED_TOKENS))
    steps = {
        "ring": work.step(_ring, own),
        "heads": work.step(partial(_ring, strategy="heads"), own),
        "one process": alone if is_first else lambda: None,
    }
    if all(map(importlib.util.find_spec, ("ring_flash_attn", "flash_attn"))):
        # Its gradients are right only in half types.
        half = _data(TIMED_TOKENS // dist.get_world_size(), dtype=torch.float16)
        ours = steps["ring in float16"] = work.step(_ring, half)
        peer = steps["ring-flash-attn"] = work.step(partial(_ring_flash_attn(), causal=True), half)
        torch.testing.assert_close(ours(), peer(), atol=1e-2, rtol=0)

    def seconds(step):
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        return time.perf_counter() - start

    samples = [list(map(seconds, steps.values())) for _ in range(rounds + 1)][1:]
    return dict(zip(steps, map(statistics.median, zip(*samples, strict=True)), strict=True))


def _serve(rank, size, folder, measure):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=size, rank=rank)
    result = measure()
    if rank == 0:
        torch.save(result, folder / "result")
    dist.barrier()
    dist.destroy_process_group()


def _on_ranks(size, measure, environment):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, environment):
        torch.multiprocessing.spawn(_serve, (size, Path(folder), measure), size)
        return torch.load(Path(folder, "result"))


def measure(rounds):
    """Rows of (measure, figure, target)."""
    counts = {size: _on_ranks(size, _counts, _ENVIRONMENT | _LOOPBACK) for size in SIZES}
    rows = []
    for size, found in counts.items():
        growth = found["peak"] / counts.get(size // 2, found)["peak"]
        peak = f"{found['peak'] / 2**20:.1f} MiB"
        peak += f", {growth:.2f}x that on half the ranks" * (size // 2 in counts)
        balance = f"{found['zigzag']:.2f}; contiguous {found['contiguous']:.2f}"
        rows += [
            (f"{size} ranks: a rank's peak in an HVP", peak, "1.15x"),
            (f"{size} ranks: the busiest one's FLOPs over the mean, zigzag", balance, "1.05"),
            (f"{size} ranks: bytes sent over the manual's formula", f"{found['bytes']:.3f}", "1"),
        ]
    times = _on_ranks(2, partial(_step_times, rounds), _LOOPBACK)
    targets = {"one process": "1.7x", "ring-flash-attn": "1x", "heads": ""}
    for peer in filter(times.__contains__, targets):
        ours = times["ring in float16" if peer == "ring-flash-attn" else "ring"]
        name = f"2 ranks, {TIMED_TOKENS} tokens: a step's speed-up over {peer}"
        rows.append((name, f"{times[peer] / ours:.2f}x ({1e3 * ours:.0f} ms)", targets[peer]))
    return rows
