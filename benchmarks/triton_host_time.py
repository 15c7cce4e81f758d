"""The processor time that each pass spends in the Triton back end, up to the driver. Needs no GPU.

python -m benchmarks.triton_host_time
"""

import time
import timeit
from functools import partial
from unittest import mock

import torch

from flash_attn_func._backends.triton import BACKEND

from .triton_dry_run import differentiate, dry_run

_CALLS, _REPEATS = 40, 15


def main():
    tensors = [torch.zeros(1, 256, 2, 128, dtype=torch.bfloat16) for _ in range(3)]
    with dry_run("sm90") as launched:
        with mock.patch.object(BACKEND, "run", wraps=BACKEND.run) as run:
            differentiate("curvature", *tensors)
        print("| pass | launches | µs |\n|---|---|---|")
        for call in run.call_args_list:
            (problem,) = call.args
            launched.clear()
            timer = timeit.Timer(partial(BACKEND.run, problem), timer=time.process_time)
            seconds = min(timer.repeat(_REPEATS, _CALLS)) / _CALLS
            launches = len(launched) // (_CALLS * _REPEATS)
            print(f"| {problem.kind} | {launches} | {1e6 * seconds:.0f} |")


if __name__ == "__main__":
    main()
