"""Refuses a call whose rerun in a checkpoint could differ from its first run."""

from __future__ import annotations

from functools import cache, partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._torch_internals import reruns
from .._torch_internals.lookup import IS_NEWER_THAN_TESTED, Missing, disproof, require, sample
from .._torch_internals.stack import frames
from .state import Settings, run_with, this_thread

_OUTSIDE, _INSIDE = Settings(), Settings(backend="that of the proof")


def require_faithful_reruns() -> None:
    """For dropout, whose mask depends on the settings."""
    if this_thread.entries:
        require(reruns.CANNOT_DEFER)
        require_proven_reruns()


def require_proven_reruns() -> None:
    """On a newer torch, a checkpoint around the caller must first show that we can reach it."""
    if not IS_NEWER_THAN_TESTED or torch.compiler.is_compiling():  # a graph records its settings
        return
    if any(map(reruns.may_rerun, frames())):
        require(_disproof())


@cache
def _disproof() -> Missing | None:
    return disproof("the private parts of torch.utils.checkpoint", reruns.FEATURE, _are_reached)


def _are_reached() -> bool:
    return all(
        _settings_of_a_rerun(is_reentrant, _INSIDE, _OUTSIDE) == [_INSIDE]
        and _settings_of_a_rerun(is_reentrant, _OUTSIDE, _INSIDE) == [_OUTSIDE]
        and _settings_of_a_rerun(is_reentrant, _OUTSIDE, _OUTSIDE, is_kept=True) == [_INSIDE]
        for is_reentrant in (False, True)
    )


def _settings_of_a_rerun(
    is_reentrant: bool, forward: Settings, backward: Settings, is_kept: bool = False
) -> list[Settings]:
    """With `is_kept`, the layer looks up the stack for its checkpoint, as a model's modes do."""
    seen = []

    def layer(x: Tensor) -> Tensor:
        owners = [owner for frame in frames() for owner in reruns.rerun_owners(frame)]
        for owner in owners if is_kept else []:
            reruns.keep_rerun(lambda rerun: partial(run_with, lambda _: _INSIDE, rerun), owner)
        seen.append(this_thread.settings)
        return x.sin()

    run = partial(checkpoint, layer, use_reentrant=is_reentrant, preserve_rng_state=False)
    out = run_with(lambda _: forward, run, sample().requires_grad_())
    run_with(lambda _: backward, out.backward)
    return seen[1:]
