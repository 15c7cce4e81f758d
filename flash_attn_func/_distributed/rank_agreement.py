"""One small exchange that turns a call which would hang some ranks into an error on all of them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_internals import beneath_transforms, outside_transforms

REPORT_BYTES = 2048
_REJECTED = "rejected: "


def require_agreement(group: dist.ProcessGroup, facts: Mapping[str, object], q: object) -> None:
    """Raise unless every rank brings the same facts. Tensors are compared without their values."""
    ours = "\n".join(f"{name}\t{_describe(value)}" for name, value in facts.items())
    reports = _differing_reports(group, ours, q)
    for rank, report in enumerate(reports):
        if report.startswith(_REJECTED):
            raise ValueError(f"rank {rank} of the group {_REJECTED}{report[len(_REJECTED) :]}")
    for rank, report in enumerate(reports):
        for first, other in zip_longest(reports[0].split("\n"), report.split("\n"), fillvalue=""):
            if first != other:
                name, _, expected = first.partition("\t")
                got = other.partition("\t")[2]
                raise ValueError(
                    f"every rank of the group must agree on {name}, "
                    f"got {expected} on rank 0 and {got} on rank {rank}"
                )


def report_rejection(group: dist.ProcessGroup, error: Exception, q: object) -> None:
    """Make `require_agreement` raise on the other ranks."""
    _differing_reports(group, f"{_REJECTED}{type(error).__name__}: {error}", q)


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    beneath, axes = beneath_transforms(value)
    mapped = [size for size, axis in zip(beneath.shape, axes, strict=True) if axis is None]
    tracked = torch.is_grad_enabled() and (value.requires_grad or beneath.requires_grad)
    dual = not mapped and forward_ad.unpack_dual(value).tangent is not None
    return (
        f"{value.dtype} {tuple(value.shape)}"
        + (f" under vmap {sorted(mapped)}" if mapped else "")
        + (" requiring grad" if tracked else "")
        + (" with a tangent" if dual else "")
    )


def _differing_reports(group: dist.ProcessGroup, report: str, q: object) -> list[str]:
    """Every rank's report, or none if they are all alike."""
    padded = bytearray(report.encode()[:REPORT_BYTES].ljust(REPORT_BYTES))
    with outside_transforms():
        ours = torch.frombuffer(padded, dtype=torch.uint8).to(_report_device(group, q))
        gathered = ours.new_empty(group.size(), REPORT_BYTES)
        dist.all_gather(list(gathered), ours, group=group)
        if bool((gathered == ours).all()):
            return []
        return [bytes(row).decode(errors="replace").rstrip(" ") for row in gathered.tolist()]


def _report_device(group: dist.ProcessGroup, q: object) -> torch.device:
    """The CPU if the group can use it, so that reading the reports waits for no accelerator."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return q.device if isinstance(q, Tensor) and q.device.type in kinds else torch.device(kinds[0])
