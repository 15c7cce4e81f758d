"""What it takes to intercept a torch function."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode, has_torch_function

from .lookup import first_missing, private, proven, sample


class Override(NamedTuple):
    """An attribute of torch's, and how to make its replacement from its present value."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]


class Spy(TorchFunctionMode):
    """Inside it, a call returns the function that a mode gets for it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func


def _is_what_a_mode_gets(sdpa: Callable[..., Any]) -> bool:
    x = sample(1, 1, 2, 2)
    with Spy():
        return sdpa(x, x, x) is sdpa


def _turns_modes_off(context: Callable[[], Any]) -> bool:
    x = sample(1)
    with Spy():
        with context():
            is_heeded_inside = has_torch_function([x])
        return has_torch_function([x]) and not is_heeded_inside


def _lists_modes(mode_at: Callable[[int], Any]) -> bool:
    with Spy() as outer, Spy() as inner:
        return list(map(mode_at, range(_count_modes()))) == [outer, inner]


# torch.nn.functional's name for it is one that other libraries rebind.
torch_sdpa = proven(
    "torch._C._nn.scaled_dot_product_attention",
    "finding torch's SDPA after another library has replaced it",
    _is_what_a_mode_gets,
    F.scaled_dot_product_attention,
)
# A context in which no `__torch_function__` runs.
without_function_modes = proven(
    "torch._C.DisableTorchFunction",
    "nn.MultiheadAttention on nested tensors",
    _turns_modes_off,
    contextlib.nullcontext,
)

# Where torch's C++ functions are, as a mode gets them. _exact/proof.py proves that.
BUILT_IN_NAMESPACES = [
    private(f"torch._C.{name}", "exact derivatives", torch)
    for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "TensorBase")
]
_count_modes = private("torch._C._len_torch_function_stack", "entering a mode only once")
_mode_at = proven("torch._C._get_function_stack_at", "entering a mode only once", _lists_modes)
SEES_MODES = first_missing(_count_modes, _mode_at) is None
_popping = private("torch.overrides._pop_mode_temporarily", "leaving a mode after an interrupt")


def function_modes() -> list[Any]:
    """This thread's torch function modes, outermost first. Inside a mode, those beneath it."""
    return [_mode_at(index) for index in range(_count_modes())] if SEES_MODES else []


def innermost_mode() -> Any:
    """The last of them, or None."""
    count = _count_modes() if SEES_MODES else 0
    return _mode_at(count - 1) if count else None


def finish_interrupted_dispatch(error: BaseException) -> None:
    """torch takes a mode off the stack while it runs, in a generator. If an interrupt leaves that
    suspended, it would put the mode back whenever it is collected."""
    code = getattr(inspect.unwrap(_popping), "__code__", None)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if isinstance(generator, GeneratorType) and generator.gi_code is code:
                generator.close()


def with_globals(function: Any, changes: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a Python function of torch's, for which some global names mean something else."""
    namespace = {**function.__globals__, **changes}
    del namespace["__name__"]  # or Dynamo would take torch's module for this namespace
    copy = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    namespace[function.__name__] = copy  # what it hands on to the modes below ours
    return copy
