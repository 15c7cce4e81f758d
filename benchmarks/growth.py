"""How time and memory grow with length when sparse options are combined.

Cost should follow the visible pairs. But every token is still read and written, so time may grow
with the length where the pairs grow by less.
"""

import time
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, combinations

import torch

import flash_attn_func as fa

from . import work
from .allocator import return_freed_memory
from .memory import peak_bytes

HEADS, DIM = 1, 16  # small, so that arithmetic does not hide the cost of planning
LENGTHS = (8192, 81920)
WINDOW, SEGMENT, PAGE, PADDING = 64, 128, 16, 100
_DENSE, _PACKED = ("window", "segments", "padding mask"), ("window", "packing", "pages")


@dataclass(frozen=True)
class Job:
    """Causal self-attention over `length` tokens."""

    options: tuple[str, ...]
    length: int

    @property
    def sequences(self):
        """The lengths of the runs that attend within themselves."""
        if "segments" in self.options:
            return [SEGMENT] * (self.length // SEGMENT)
        if "packing" in self.options:  # one long sequence among many short ones
            return [1024] + [PAGE] * ((self.length - 1024) // PAGE)
        return [self.length]

    @property
    def visible_pairs(self):
        position = torch.cat([torch.arange(length) for length in self.sequences])
        query = torch.arange(self.length)
        first = query - (position.clamp(max=WINDOW) if "window" in self.options else position)
        last = (
            query.clamp(max=self.length - PADDING - 1) if "padding mask" in self.options else query
        )
        return int((last - first + 1).clamp(min=0).sum())

    def step(self, device, dtype):
        token, named = torch.arange(self.length, device=device), {"causal": True}
        if "window" in self.options:
            named["window_size"] = WINDOW, 0
        if "segments" in self.options:
            named["q_segment_ids"] = token // SEGMENT
        if "padding mask" in self.options:
            named["attn_mask"] = token < self.length - PADDING
        if "interleaved segments" in self.options:
            named["q_segment_ids"] = token % 2
        if "packing" in self.options or "pages" in self.options:
            attend = _packed(
                self.sequences, self.sequences, "pages" in self.options, device, **named
            )
            return work.step(attend, work.Data((self.length, HEADS, DIM), device, dtype))
        data = work.Data((1, self.length, HEADS, DIM), device, dtype)
        return work.step(partial(fa.flash_attn_func, **named), data)


def _packed(lengths_q, lengths_k, paged, device, **named):
    """Attention on packed q, k and v. With `paged`, k and v are read as a pool of pages."""
    cu_q, cu_k = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (lengths_q, lengths_k)
    )
    if paged:
        pages = cu_k[:-1, None] // PAGE + torch.arange(max(lengths_k) // PAGE, device=device)
        named["block_table"] = pages.clamp(max=sum(lengths_k) // PAGE - 1)

    def attend(q, k, v):
        k, v = (x.unflatten(0, (-1, PAGE)) if paged else x for x in (k, v))
        return fa.flash_attn_varlen_func(
            q, k, v, cu_q, cu_k, max(lengths_q), max(lengths_k), **named
        )

    return attend


def _measure(function, device, rounds):
    """The peak memory that the first call adds, and the least time of any call."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    return_freed_memory()
    before, times = peak_bytes(device, reset=True), []
    while len(times) < rounds and sum(times) < 3:
        start = time.perf_counter()
        function()
        synchronize()
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            added = peak_bytes(device) - before
    return {"seconds": min(times), "mebibytes": added / 2**20}


def pairs(device, dtype, rounds):
    """Every pair of options that one call can have: masks and segments are for dense input."""
    results = []
    for options in (*combinations(_DENSE, 2), *combinations(_PACKED, 2)):
        Job(options, 2048).step(device, dtype)()  # load libraries and compile kernels
        sizes = [
            {"tokens": job.length, "visible_pairs": job.visible_pairs}
            | _measure(job.step(device, dtype), device, rounds)
            for job in (Job(options, length) for length in LENGTHS)
        ]
        results.append({"options": " and ".join(options), "sizes": sizes})
    return results


def _decoding(paged, device, dtype):
    """One query for each sequence, on 20 MiB of keys and values in float32."""
    lengths = [8192] + [PAGE] * 159
    q = torch.randn(len(lengths), 4, 64, device=device, dtype=dtype)
    k, v = torch.randn(2, sum(lengths), 4, 64, device=device, dtype=dtype)
    return partial(_packed([1] * len(lengths), lengths, paged, device), q, k, v)


def surcharges(device, dtype, rounds):
    """What one more option costs, in cases where it hides few pairs or none."""

    def step(length, *options):
        return lambda: Job(options, length).step(device, dtype)

    def masked(length, option):
        return step(length, option, "padding mask"), step(length, option)

    cases = {
        "padding mask on window 64, 131,072 tokens": masked(131_072, "window"),
        "padding mask on segments of 128, 8192 tokens": masked(8192, "segments"),
        "padding mask on segments of 128, 32,768 tokens": masked(32_768, "segments"),
        "two interleaved segments, 32,768 tokens": (
            step(32_768, "interleaved segments"),
            step(32_768),
        ),
        "pages, decoding one sequence of 8192 and 159 of 16": [
            partial(_decoding, paged, device, dtype) for paged in (True, False)
        ],
    }
    return [
        {
            "case": name,
            "with": _measure(with_option(), device, rounds),
            "without": _measure(without(), device, rounds),
        }
        for name, (with_option, without) in cases.items()
    ]
