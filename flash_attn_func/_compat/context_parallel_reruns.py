"""A checkpoint's two runs must both be inside `context_parallel`, or both outside it.

Otherwise one attends to all ranks' tokens and the other to this rank's. A non-reentrant checkpoint
notices that by itself, from the shapes that it saves. A reentrant one would give wrong gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from .._torch_internals.context_parallel import is_context_parallel
from .._torch_internals.reruns import keep_rerun, node_that_runs
from .._torch_internals.stack import frames, module_of

_WATCH = "_flash_attn_func_context_parallel"  # on a Function's node


class _Watch:
    """Of a Function whose forward pass attended across ranks."""

    was_rerun = False

    def guard(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        # Checked afterwards, as the checkpointed code may open the block itself.
        def guarded(*args: Any) -> Any:
            self.was_rerun = False
            gradients = backward(*args)
            if not (self.was_rerun or is_context_parallel()):
                raise RuntimeError(
                    "a checkpoint ran inside context_parallel, but its rerun outside, where "
                    "attention sees only this rank's tokens. Run the backward pass inside the block"
                )
            return gradients

        return guarded


def watch_reruns() -> None:
    """For each attention call inside the block."""
    for frame in frames():
        if (node := node_that_runs(frame, "forward")) is not None:
            if not hasattr(node, _WATCH):
                setattr(node, _WATCH, watch := _Watch())
                keep_rerun(watch.guard, node)
        elif (node := node_that_runs(frame, "backward")) is not None:
            if hasattr(node, _WATCH):
                getattr(node, _WATCH).was_rerun = True
            elif module_of(frame) == CheckpointFunction.__module__:  # others may rerun nothing
                raise RuntimeError(
                    "a checkpoint ran outside context_parallel, but its rerun inside, where "
                    "attention sees all ranks' tokens. Run both passes on one side of the block"
                )
