"""The time and the peak memory that one piece of work adds, each in a fresh process."""

import json
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from . import work
from .rows import DIM, HEADS, causal, causal_math, causal_sdpa
from .score_functions import causal_with_table, with_table

CONTENDERS = {
    "ours": causal,
    "ours with softcap": partial(causal, softcap=30.0),
    "ours with a learned relative bias": causal_with_table,
    "fused SDPA": causal_sdpa,
    "math SDPA": causal_math,
}
_LENGTHS = (512, 1024, 2048, 4096, 8192)
# (work, contender, lengths). Math SDPA stops where it still fits an ordinary machine.
SWEEPS = [
    ("step", "ours", _LENGTHS),
    ("step", "fused SDPA", _LENGTHS),
    ("step", "math SDPA", _LENGTHS[:4]),
    ("step", "ours with softcap", (16384,)),
    ("hvp", "ours", (*_LENGTHS, 20480)),
    ("hvp", "ours with a learned relative bias", (2048, 4096, 20480)),
    ("hvp", "math SDPA", _LENGTHS[:4]),
    ("gradients_over_shared_keys", "ours", (8192,)),
    ("third_derivative", "ours", (4096,)),
]


def measure(kind, contender, length, device, dtype):
    arguments = [kind, contender, str(length), device, str(dtype), str(torch.get_num_threads())]
    command = [sys.executable, "-m", __name__, *arguments]
    root = Path(__file__).parent.parent
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=root).stdout
    return {"work": kind, "contender": contender, "length": length, **json.loads(output)}


def peak_bytes(device, reset=False):
    if device == "cuda":
        torch.cuda.synchronize()
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _measure_here(kind, contender, length, device, dtype, threads):
    torch.set_num_threads(int(threads))
    dtype = getattr(torch, dtype.removeprefix("torch."))

    def prepared(tokens):
        data = work.Data((1, tokens, HEADS, DIM), device, dtype)
        attend = CONTENDERS[contender]
        return getattr(work, kind)(
            attend, with_table(data) if attend is causal_with_table else data
        )

    prepared(128)()  # load libraries and compile kernels
    function = prepared(int(length))
    before, start = peak_bytes(device, reset=True), time.perf_counter()
    function()
    added = peak_bytes(device) - before
    return {"mebibytes": added / 2**20, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps(_measure_here(*sys.argv[1:])))
