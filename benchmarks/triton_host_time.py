"""The processor time that each pass spends in the Triton back end, up to the driver. Needs no GPU.

python -m benchmarks.triton_host_time
"""

import time
import timeit
from functools import partial
from unittest import mock

import torch

from flash_attn_func._backends.triton import BACKEND, mend

from .triton_dry_run import differentiate, dry_run
from .triton_unfused import unfused

_CALLS, _REPEATS = 40, 15


def _row(name, function, launched):
    launched.clear()
    seconds = min(timeit.Timer(function, timer=time.process_time).repeat(_REPEATS, _CALLS)) / _CALLS
    print(f"| {name} | {len(launched) // (_CALLS * _REPEATS)} | {1e6 * seconds:.0f} |")


def _passes(kind, **options):
    tensors = [torch.zeros(1, 256, 2, 64, dtype=torch.bfloat16) for _ in range(3)]
    with mock.patch.object(BACKEND, "run", wraps=BACKEND.run) as run:
        differentiate(kind, *tensors, **options)
    return [call.args[0] for call in run.call_args_list]


def main():
    print("| pass | launches | µs |\n|---|---|---|")
    with dry_run("sm90") as launched:
        with unfused():
            separate = _passes("curvature")
        for problem in separate + _passes("curvature"):
            name = "fused " * bool(problem.earlier_terms) + problem.kind
            _row(name, partial(BACKEND.run, problem), launched)
        for note, mask in (("", None), (", padded", torch.arange(256) < 200)):
            for problem in _passes("backward", attn_mask=mask, causal=True):
                check = partial(mend, problem, BACKEND.run(problem), None, 2.0**13)
                _row(f"check of a vendor's {problem.kind}{note}", check, launched)


if __name__ == "__main__":
    main()
