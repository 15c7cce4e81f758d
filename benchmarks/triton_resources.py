"""Compiles Triton configurations, and tabulates what each takes. Needs no GPU.

    python -m benchmarks.triton_resources [--first] [--arch sm90] [--dtype bfloat16] [--dim 128]

"loop" counts the instructions in one turn of a sweep's loop over wholly visible tiles, and "spills"
those that move a spilled register. "cost" is the instructions that all warps issue for 1,024 pairs
of tokens. The exit status is 1 if some sweep has no configuration that fits and uses matrix
instructions.

Options, other Triton versions, float32 and head dim 256 all add spills.
"""

import argparse
import re
import sys
from itertools import product

import torch
import triton

from flash_attn_func._backends.triton import configs, target

from .triton_binaries import resources
from .triton_dry_run import GPUS, compile_sweep, kind_of

# float16 compiles as bfloat16 does. "tf32" is float32 with torch's TF32 setting on.
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "tf32": torch.float32}
_HEADER = "GPU, dtype, dim, sweep, tiles, shared KiB, registers, product, loop, spills, cost"


def _row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _config(text):
    found = re.fullmatch(r"(\d+)x(\d+) w(\d+) s(\d+)( split)?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected a form like '128x64 w8 s3', got {text!r}")
    return configs.Config(*map(int, found.groups()[:4]), split=bool(found[5]))


def _architecture(text):
    return f"sm{text}" if text.isdigit() else text


def _options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", action="store_true", help="stop at the first one that fits")
    parser.add_argument("--tiles", nargs="+", type=_config, help="in place of the shipped ones")
    parser.add_argument("--softcap", type=float, default=0.0)
    parser.add_argument("--dropout", type=float, default=0.0)
    for name, kind, choices in (
        ("arch", _architecture, tuple(GPUS)),
        ("dtype", str, tuple(DTYPES)),
        ("dim", int, configs.WIDTHS),
        ("sweep", str, configs.SWEEPS + configs.FUSED_SWEEPS),
    ):
        parser.add_argument(f"--{name}", nargs="+", type=kind, choices=choices, default=choices)
    return parser.parse_args()


def _tabulate(architecture, dtype_name, dim, sweep, options):
    """Print a row for each configuration, and say whether any is usable."""
    dtype, usable = DTYPES[dtype_name], False
    torch.set_float32_matmul_precision("high" if dtype_name == "tf32" else "highest")
    call = {"softcap": options.softcap, "dropout_p": options.dropout}
    candidates = options.tiles or configs.candidates(sweep, architecture, dtype.itemsize, dim)
    for config in candidates:
        kernels = compile_sweep(sweep, config, architecture, dtype, dim, **call)
        launches = [resources(kernel) for kernel in kernels]  # two if it is split
        shared = max(launch.shared for launch in launches)
        registers = max(launch.registers for launch in launches)
        loop = sum(launch.instructions for launch in launches)
        spills = sum(launch.spills for launch in launches)
        cost = round(1024 * loop * config.warps / (config.own * config.other))
        fits = shared <= GPUS[architecture].shared_memory
        memory = f"{shared / 1024:.0f}{'' if fits else ', too much'}"
        where = architecture, dtype_name, dim, sweep, config
        _row(*where, memory, registers, launches[0].product, loop, spills, cost)
        usable = usable or (fits and launches[0].product is not None)
        if usable and options.first:
            break
    return usable or not candidates  # separate sweeps serve in place of a fused one


def main():
    options = _options()
    if target.interpreting():
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    print(f"Triton {triton.__version__}\n")
    columns = _HEADER.split(", ")
    _row(*columns)
    _row(*["---"] * len(columns))
    reasons = {architecture: target.why_not_for(architecture) for architecture in options.arch}
    architectures = [architecture for architecture, reason in reasons.items() if not reason]
    unusable = [
        (architecture, dtype, dim, sweep)
        for dtype, dim, architecture, sweep in product(
            options.dtype, options.dim, architectures, options.sweep
        )
        if dim <= configs.largest_dim(kind_of(sweep), DTYPES[dtype].itemsize)
        and not _tabulate(architecture, dtype, dim, sweep, options)
    ]
    for architecture, reason in reasons.items():
        if reason:
            print(f"\nLeft out {architecture}: {reason}.")
    for architecture, dtype, dim, sweep in unusable:
        print(f"\nNo usable configuration: {architecture}, {dtype}, dim {dim}, {sweep}")
    return int(bool(unusable))


if __name__ == "__main__":
    sys.exit(main())
