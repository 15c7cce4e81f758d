"""Compiles every shipped Triton configuration, and tabulates what it takes. Needs no GPU.

    python -m benchmarks.triton_resources [--first] [--arch 90] [--dtype bfloat16] [--dim 128]

The exit status is 1 if some sweep has no configuration that fits and uses the tensor cores.
"""

import argparse
import sys
from itertools import product

import torch
import triton

from flash_attn_func._backends.triton import configs, target

from .triton_dry_run import SHARED_MEMORY, TRITON, compile_sweep, resources

# float16 compiles as bfloat16 does. "tf32" is float32 with torch's TF32 setting on.
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "tf32": torch.float32}
_HEADER = "GPU", "dtype", "dim", "sweep", "tiles", "shared KiB", "registers", "spilled B", "product"


def _row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", action="store_true", help="stop at the first one that fits")
    for name, kind, choices in (
        ("arch", int, configs.ARCHITECTURES),
        ("dtype", str, tuple(DTYPES)),
        ("dim", int, configs.WIDTHS),
        ("sweep", str, configs.SWEEPS),
    ):
        parser.add_argument(f"--{name}", nargs="+", type=kind, choices=choices, default=choices)
    return parser.parse_args()


def _tabulate(capability, dtype_name, dim, sweep, first_only):
    """Print a row for each configuration, and say whether any is usable."""
    dtype, usable = DTYPES[dtype_name], False
    torch.set_float32_matmul_precision("high" if dtype_name == "tf32" else "highest")
    for config in configs.candidates(sweep, capability, dtype.itemsize, dim):
        used = resources(compile_sweep(sweep, config, capability, dtype, dim))
        fits = used.shared <= SHARED_MEMORY[capability]
        shared = f"{used.shared / 1024:.0f}{'' if fits else ', too much'}"
        _row(f"sm{capability}", dtype_name, dim, sweep, config, shared, *used[1:])
        usable = usable or (fits and used.product is not None)
        if usable and first_only:
            break
    return usable


def main():
    options = _options()
    if target.interpreting():
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    print(f"Triton {triton.__version__}\n")
    _row(*_HEADER)
    _row(*["---"] * len(_HEADER))
    architectures = [arch for arch in options.arch if arch < 100 or TRITON >= (3, 3)]
    unusable = [
        (arch, dtype, dim, sweep)
        for dtype, dim, arch, sweep in product(
            options.dtype, options.dim, architectures, options.sweep
        )
        if dim <= configs.largest_dim(sweep.split()[0], DTYPES[dtype].itemsize)
        and not _tabulate(arch, dtype, dim, sweep, options.first)
    ]
    if len(architectures) < len(options.arch):
        print("\nsm100 needs Triton 3.3 or later.")
    for arch, dtype, dim, sweep in unusable:
        print(f"\nNo usable configuration: sm{arch}, {dtype}, dim {dim}, {sweep}")
    return int(bool(unusable))


if __name__ == "__main__":
    sys.exit(main())
