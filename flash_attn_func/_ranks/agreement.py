"""One small exchange that turns a call which would hang some ranks into an error on all of them."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_internals import beneath_transforms, outside_transforms

Lengths = tuple[int, int]  # of a rank's queries and keys

REPORT_BYTES = 2048
_LENGTHS = struct.Struct("2q")
_REJECTED = "rejected: "


def require_agreement(
    groups: Sequence[dist.ProcessGroup],
    facts: Mapping[str, object],
    q: object,
    lengths: Lengths = (0, 0),
) -> list[Lengths]:
    """Raise unless every rank brings the same facts, and return each rank's lengths.

    Tensors are compared without their values. `groups` are the axes of a mesh, outermost first.
    """
    described = {name: summary(x) if isinstance(x, Tensor) else x for name, x in facts.items()}
    ours = "\n".join(f"{name}\t{value}" for name, value in described.items())
    all_lengths, reports = _exchange(groups, lengths, ours, q)
    for rank, report in enumerate(reports):
        if report.startswith(_REJECTED):
            raise ValueError(f"rank {rank} of the group {report}")
    for rank, report in enumerate(reports):
        if report.partition("\t")[0] != reports[0].partition("\t")[0]:
            raise ValueError(
                f"every rank of the group must make the same calls, but rank 0 and rank {rank} "
                "are at different ones; one may have skipped a backward pass, or have no mask"
            )
        for first, other in zip_longest(reports[0].split("\n"), report.split("\n"), fillvalue=""):
            if first != other:
                name, _, expected = first.partition("\t")
                got = other.partition("\t")[2]
                raise ValueError(
                    f"every rank of the group must agree on {name}, "
                    f"got {expected} on rank 0 and {got} on rank {rank}"
                )
    return all_lengths


def report_rejection(groups: Sequence[dist.ProcessGroup], error: Exception, q: object) -> None:
    """Make `require_agreement` raise on the other ranks."""
    _exchange(groups, (0, 0), f"{_REJECTED}{type(error).__name__}: {error}", q)


def summary(tensor: Tensor, token_axis: int | None = None) -> str:
    """All that decides what is sent of a tensor, but for its length along `token_axis`."""
    beneath, axes = beneath_transforms(tensor)
    mapped = [size for size, axis in zip(beneath.shape, axes, strict=True) if axis is None]
    tracked = torch.is_grad_enabled() and (tensor.requires_grad or beneath.requires_grad)
    dual = not mapped and forward_ad.unpack_dual(tensor).tangent is not None
    return (
        dtype_and_shape(tensor, token_axis)
        + (f" under vmap {sorted(mapped)}" if mapped else "")
        + (" requiring grad" if tracked else "")
        + (" with a tangent" if dual else "")
    )


def dtype_and_shape(tensor: Tensor, token_axis: int | None) -> str:
    sizes = ["tokens" if axis == token_axis else str(n) for axis, n in enumerate(tensor.shape)]
    return f"{tensor.dtype} ({', '.join(sizes)})"


def serves_the_cpu(group: dist.ProcessGroup) -> bool:
    """If so, reading the reports waits for no accelerator."""
    return "cpu" in _device_types(group)


def _device_types(group: dist.ProcessGroup) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _exchange(
    groups: Sequence[dist.ProcessGroup], lengths: Lengths, report: str, q: object
) -> tuple[list[Lengths], list[str]]:
    """Every rank's lengths; and every rank's report, or none if they are all alike."""
    padded = bytearray(
        (_LENGTHS.pack(*lengths) + report.encode())[:REPORT_BYTES].ljust(REPORT_BYTES)
    )
    with outside_transforms():
        rows = torch.frombuffer(padded, dtype=torch.uint8)[None]
        for group in reversed(groups):
            ours = rows.to(_report_device(group, q))
            gathered = ours.new_empty(group.size(), *ours.shape)
            dist.all_gather(list(gathered), ours, group=group)
            rows = gathered.flatten(0, 1).cpu()
        numbers, texts = rows[:, : _LENGTHS.size].tolist(), rows[:, _LENGTHS.size :]
        differing = [] if bool((texts == texts[0]).all()) else texts.tolist()
    reports = [bytes(text).decode(errors="replace").rstrip(" ") for text in differing]
    return [_LENGTHS.unpack(bytes(row)) for row in numbers], reports


def _report_device(group: dist.ProcessGroup, q: object) -> torch.device:
    if serves_the_cpu(group):
        return torch.device("cpu")
    kinds = _device_types(group)
    return q.device if isinstance(q, Tensor) and q.device.type in kinds else torch.device(kinds[0])
