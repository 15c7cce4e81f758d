"""The modes that a model enters by itself, and how they reach a checkpoint inside it.

A rerun that calls a part of the model enters the mode again. One that calls a bare function would
not, so a call that a mode changes looks up the stack for checkpoints, as far as the nearest part.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..._distributed.exact import ACROSS_RANKS, is_beyond_autograd, process_groups
from ..._settings import require_proven_reruns, run_inside, this_thread
from ..._torch_internals.interception import function_modes
from ..._torch_internals.lookup import IS_NEWER_THAN_TESTED
from ..._torch_internals.reruns import keep_rerun, may_rerun, rerun_owners
from ..._torch_internals.stack import frames
from .blocks import ExactBlock
from .modes import ExactLayers, OurSdpa

_OUT_OF_REACH = (
    "replace_sdpa(model) met attention dropout inside the autograd.Function whose forward is at "
    "{place}, and could not make its backward pass draw the same mask. Move the attention into a "
    "method of the model, or call the model inside `with replace_sdpa():`."
)
# A function that has a mode in a variable of this name enters that mode, and so in a rerun too.
_ENTERED = "entered_mode"


class ModelMode(ExactLayers):
    kind: type[ExactLayers]  # any mode of this class does all that this one does

    @classmethod
    def is_in_force(cls) -> bool:
        for mode in function_modes():  # noqa: SIM110, as any() is slower
            if isinstance(mode, cls.kind) and mode.is_on():
                return True
        return False

    def is_on(self) -> bool:
        return True

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not process_groups:
            return run_inside(self, function, *args, **kwargs)
        if is_grad_enabled() and is_beyond_autograd() and this_thread.settings.layers is None:
            # Only a block reaches the collectives in the backward pass of the model's Functions.
            with ExactBlock():
                return run_inside(self, function, *args, **kwargs)
        try:
            ACROSS_RANKS.hold(self)
            return run_inside(self, function, *args, **kwargs)
        finally:
            ACROSS_RANKS.release(self)

    def reach_reruns(self, has_dropout: bool = False) -> None:
        for frame in frames():
            has_mode = _ENTERED in frame.f_code.co_freevars or _ENTERED in frame.f_code.co_varnames
            if has_mode and self._comes_with(frame.f_locals.get(_ENTERED)):
                return
            if IS_NEWER_THAN_TESTED and may_rerun(frame):
                require_proven_reruns()
            for owner in rerun_owners(frame):
                if owner is not None:
                    keep_rerun(self._kept, owner)
                elif has_dropout:
                    place = f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}"
                    raise NotImplementedError(_OUT_OF_REACH.format(place=place))

    def _comes_with(self, mode: object) -> bool:
        return isinstance(mode, type) and issubclass(getattr(mode, "kind", object), self.kind)

    def _kept(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._comes_with(getattr(function, _ENTERED, None)):
            return function
        entered_mode = type(self)

        def rerun(*args: Any) -> Any:
            return entered_mode().run(function, *args)

        setattr(rerun, _ENTERED, entered_mode)
        return rerun


class ModelLayers(ModelMode):
    kind = ExactLayers


class ModelSdpa(ModelMode, OurSdpa):
    kind = OurSdpa
