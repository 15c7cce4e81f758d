"""`python -m flash_attn_func`, with the commands `info`, `check` and `build`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from ._backends.native_cpu.prebuilding import build_all
from ._backends.registry import NAMES
from ._diagnostics.check import check
from ._diagnostics.info import devices, info
from ._diagnostics.text import with_progress

__all__: list[str] = []


def _device(name: str) -> torch.device:
    try:
        device = torch.zeros((), device=name).device
    except Exception as error:  # each kind of device fails in its own way
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {error}") from None
    if device.type == "meta":
        raise argparse.ArgumentTypeError("cannot use 'meta': it holds no values")
    return device


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m flash_attn_func")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list versions, devices and each back end's status")
    checking = commands.add_parser("check", help="compare every usable back end with the reference")
    checking.add_argument("--device", type=_device, help="default: the first GPU, else the CPU")
    checking.add_argument(
        "--backend", action="append", choices=NAMES, help="check only this one; may be repeated"
    )
    commands.add_parser("build", help="compile the CPU kernels now, rather than on first use")
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(info(devices()))
        return 0
    if options.command == "build":
        is_built, report = build_all(with_progress)
        print(report, file=sys.stdout if is_built else sys.stderr)
        return 0 if is_built else 1
    device = options.device or devices()[0]
    print(info([device]), end="\n\n", flush=True)
    return 0 if check(device, options.backend) else 1


if __name__ == "__main__":
    sys.exit(main())
