"""Finds the first operation at fault: records a run, and checks each distinct call by itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import resolve_name

from .._settings import OurMode, run_inside
from .._torch_internals import stack
from .compositions import Composition
from .subject import Subject, is_continuous
from .surroundings import tensors_in, with_tensors
from .trials import Outcome, Outcomes, Trial, Verdict

# Calls from inside these have been taken over already, and would not be if they were made again.
_EXACT_LAYERS = "flash_attn_func._exact"
_NOT_THE_USERS = ("torch", "flash_attn_func")


class Operation(NamedTuple):
    description: str
    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]]
    variables: list[Tensor]
    stops_gradients: bool

    def repetition(self) -> Callable[..., Any]:
        function, is_recorded = self.function, not self.stops_gradients

        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(is_recorded):  # it may have run under no_grad
                return _as_result(function(*args, **kwargs), args)

        return call


class Culprit(NamedTuple):
    operation: Operation
    outcome: Outcome


def find_culprits(
    subject: Subject, moving: Sequence[int], outcomes: Outcomes
) -> dict[Composition, list[Culprit]]:
    """For each of these outcomes, the first operation that would explain it.

    Stopping a gradient may do no harm, as in subtracting a maximum. So it is blamed only if nothing
    else is, and then wherever it happens.
    """
    found: dict[Composition, list[Culprit]] = {}
    for operation in sorted(_record(subject, moving), key=lambda x: x.stops_gradients):
        open_cases = [
            x for x in outcomes if x not in found or found[x][0].operation.stops_gradients
        ]
        if not open_cases:
            break
        alone = _check_alone(operation, open_cases)
        for composition in open_cases:
            own = alone.get(composition) or alone.get(composition._replace(is_mapped=False))
            if own is not None and _explains(operation, own.verdict, outcomes[composition].verdict):
                found.setdefault(composition, []).append(Culprit(operation, own))
    return found


def _explains(operation: Operation, own: Verdict, whole: Verdict) -> bool:
    if operation.stops_gradients:
        return own is whole and whole in (Verdict.WRONG, Verdict.RAISES)
    return own is Verdict.WRONG or (own is whole and own > Verdict.UNSURE)


def _check_alone(operation: Operation, cases: list[Composition]) -> Outcomes:
    if not operation.variables:
        return {}
    try:
        subject = Subject(operation.repetition(), operation.arguments, operation.variables, True)
    except Exception:  # it does not run in float64, or not a second time
        return {}
    if not subject.point or not subject.results:
        return {}
    order, moving = max(len(x.modes) for x in cases), range(len(subject.point))
    wanted = {x.modes for x in cases}
    trial = Trial(subject, moving, order, seed=0)
    outcomes = trial.against_differences(lambda x: x.modes in wanted or len(x.modes) < order)
    mapped = {x._replace(is_mapped=False) for x in cases if x.is_mapped}
    return outcomes | trial.under_vmap({x: outcomes[x] for x in mapped})


def _record(subject: Subject, moving: Sequence[int]) -> list[Operation]:
    point = [x.detach().requires_grad_() for x in subject.point]
    still = {id(x) for index, x in enumerate(point) if index not in moving}
    recorder = _Recorder(subject.surroundings.module_names(), still)
    with subject.surroundings.restored():
        run_inside(recorder, subject.outputs, point)
    return list(recorder.operations.values())


class _Recorder(OurMode):
    def __init__(self, names: dict[nn.Module, str], still: set[int]) -> None:
        """`still` has the identities of variables that are too large to move for no reason."""
        super().__init__()
        self.operations: dict[object, Operation] = {}
        self._names, self._still = names, still
        self._functions: dict[CodeType, list[Any]] = {}  # those from one factory share their code
        for code, function in _forward_codes(torch.autograd.Function):
            self._functions.setdefault(code, []).append(function)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frames = _frames_of_the_run()
        if any(stack.module_of(frame).startswith(_EXACT_LAYERS) for frame in frames):
            return func(*args, **kwargs)
        for depth in reversed(range(len(frames))):
            if (functions := self._functions.get(frames[depth].f_code)) is not None:
                given = _copied(_arguments(frames[depth]))
                for function in functions:
                    name = f"{function.__name__}.apply"
                    self._note(name, function.apply, (given, {}), False, frames[depth:])
                return func(*args, **kwargs)
        if not any(x.requires_grad for x in tensors_in([args, kwargs])):
            return func(*args, **kwargs)
        arguments = _copied((args, kwargs))
        result = func(*args, **kwargs)
        results = [x for x in tensors_in(_as_result(result, args)) if is_continuous(x)]
        if results:
            name = (resolve_name(func) or getattr(func, "__name__", "?")).removesuffix(".__get__")
            stops_gradients = not any(x.requires_grad for x in results)
            self._note(name, func, arguments, stops_gradients, frames)
        return result

    def _note(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Any,
        stops_gradients: bool,
        frames: list[FrameType],
    ) -> None:
        kind = repr(with_tensors(arguments, lambda x: (x.shape, x.stride(), x.requires_grad)))
        key = name + self._place(frames) if stops_gradients else (name, kind, _owner(function))
        if key not in self.operations:
            tensors = filter(is_continuous, tensors_in(arguments))
            variables = [x for x in tensors if x.requires_grad and id(x) not in self._still]
            self.operations[key] = Operation(
                name + self._place(frames), function, arguments, variables, stops_gradients
            )

    def _place(self, frames: list[FrameType]) -> str:
        place = ""
        callers = [frame.f_locals.get("self") for frame in frames]
        module = next((x for x in callers if isinstance(x, nn.Module)), None)
        if module is not None:
            place += f" in {type(module).__name__} {self._names.get(module, '')}".rstrip()
        return place + users_line((frame, frame.f_lineno) for frame in frames)


def users_line(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in innermost_first:
        if stack.module_of(frame).split(".")[0] not in _NOT_THE_USERS:
            return f", at {frame.f_code.co_filename}:{line}"
    return ""


def _owner(function: Callable[..., Any]) -> object:
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) else None


def _copied(arguments: Any) -> Any:
    """Leaves are the subject's own copies. Other tensors may be changed in place later."""

    def copy(x: Tensor) -> Tensor:
        return (
            x
            if x.is_leaf and x.requires_grad
            else x.detach().clone().requires_grad_(x.requires_grad)
        )

    return with_tensors(arguments, copy)


def _as_result(result: object, args: Sequence[Any]) -> object:
    """`item` gives a number, and `__setitem__` nothing."""
    if isinstance(result, float):
        return torch.tensor(result, dtype=torch.float64)
    return args[:1] if result is None else result


def _frames_of_the_run() -> list[FrameType]:
    """Innermost first, from the recorder's caller out to the function that is being checked."""
    outermost = Subject.outputs.__code__
    return list(takewhile(lambda frame: frame.f_code is not outermost, stack.frames()))


def _forward_codes(base: Any) -> Iterator[tuple[CodeType, Any]]:
    """A mode does not see an autograd.Function, but only the calls in its `forward`."""
    for function in base.__subclasses__():
        if "forward" in vars(function):
            forward = inspect.unwrap(function.forward)
            if inspect.isfunction(forward):
                yield forward.__code__, function
        yield from _forward_codes(function)


def _arguments(frame: FrameType) -> list[Any]:
    names, starred, _, values = inspect.getargvalues(frame)
    given = [*[values.get(name) for name in names], *(values[starred] if starred else ())]
    return [value for value in given if not isinstance(value, FunctionCtx)]
