"""What has passed or failed a probe in this process, and when a probe may run."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch_internals.cuda_attention import flash_replacement
from ..protocol import Declined
from .comparison import Fault, uses_tf32
from .isolation import is_capturing, is_isolated, run_isolated

VARIABLE = "FLASH_ATTN_FUNC_PROBE"
DEVICES = {"cuda"}  # ROCm's too

_rocm_library = getattr(torch.backends.cuda, "preferred_rocm_fa_library", lambda: None)


class Subject(NamedTuple):
    """A kind of call. A failure condemns all of its recipes that have no proof yet."""

    backend: str
    device: torch.device
    call: str
    switches: Hashable
    functions: Hashable = None  # the score and mask functions, with their numbers

    @classmethod
    def of(cls, backend: str, work: str, q: Tensor, v: Tensor, used: Iterable[str]) -> Subject:
        dims = " and ".join(map(str, dict.fromkeys((int(q.shape[-1]), int(v.shape[-1])))))
        call = f"a {work} in {q.dtype} at head dim {dims}"
        if options := ", ".join(sorted(used)):
            call += f" with {options}"
        return cls(backend, q.device, call, switches(q.dtype))


outcomes: dict[tuple[Subject, Hashable], str | None] = {}  # by recipe; None is a proof
by_family: dict[Hashable, str | None] = {}  # the same, to be found without working out a recipe
failures: dict[Subject, str] = {}
warned: set[tuple[str, torch.device]] = set()
_one_at_a_time = threading.Lock()


def applies_to(device_type: str) -> bool:
    """Whatever a probe itself calls is judged by that probe's result."""
    return device_type in DEVICES and os.environ.get(VARIABLE) != "0" and not is_isolated()


def switches(dtype: torch.dtype) -> Hashable:
    """The process-wide settings that put another kernel behind the same call."""
    return (
        flash_replacement(),
        torch.are_deterministic_algorithms_enabled(),
        uses_tf32(dtype),
        torch.version.hip and str(_rocm_library()),
    )


def key_for_any_numbers(subject: Subject, recipe: Hashable) -> tuple[Subject, Hashable]:
    return subject._replace(functions=None), recipe


def key_of(subject: Subject, recipe: Hashable) -> tuple[Subject, Hashable]:
    """In `outcomes`. A proof serves a function whatever its numbers; a failure only with these."""
    proof = key_for_any_numbers(subject, recipe)
    return proof if proof in outcomes else (subject, recipe)


def why_unproved(subject: Subject, recipe: Hashable, trial: Callable[[], None]) -> str | None:
    """Runs `trial` unless the verdict is in. It fails by raising Fault, or Declined if the kernel
    is not to blame. Any other error, such as a full memory, is the caller's and no verdict."""
    if (key := key_of(subject, recipe)) in outcomes:
        return outcomes[key]
    if subject not in failures and is_capturing(subject.device):
        return (
            f"it has not been probed for {subject.call}, and no probe can run during graph "
            "capture; make the same call once before capturing"
        )
    with _one_at_a_time:
        if (key := key_of(subject, recipe)) not in outcomes:
            reason = failures.get(subject) or _outcome(subject, trial)
            key = key if reason else key_for_any_numbers(subject, recipe)
            outcomes[key] = reason
        if subject in failures:
            _warn_once(subject)
    return outcomes[key]


def _outcome(subject: Subject, trial: Callable[[], None]) -> str | None:
    try:
        run_isolated(trial, subject.device)
    except Declined as declined:
        return f"it cannot be probed for {subject.call}: {declined}"
    except Fault as fault:
        failures[subject] = f"it failed its probe of {subject.call}: {fault}"
        return failures[subject]
    return None


def _warn_once(subject: Subject) -> None:
    backend, device = subject.backend, subject.device
    if (backend, device) not in warned:
        warned.add((backend, device))
        warnings.warn(
            f"flash_attn_func will not use back end {backend!r} for such calls on {device}, as "
            f"{failures[subject]}. Please report this, with the output of "
            f"`python -m flash_attn_func check`. {VARIABLE}=0 turns the probe off.",
            stacklevel=2,
        )
