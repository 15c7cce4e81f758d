"""Calls `score_mod` and `mask_mod` on placeholders, and logs what they do.

Dynamo traces this file, so it only logs, in plain tuples. `translation.py` does the rest.
"""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._problem import accumulation_dtype
from ..._problem.keeping import unexpanded
from ..._settings import run_inside
from ..._torch_internals import derivative_modes, never_compiled, unrecorded, version
from ..._torch_internals.dynamo import stand_in, trace_progress
from ..program import POSITIONS
from . import vocabulary
from .recording import Recording
from .vocabulary import Reference, Step, refusal

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_LOST_DERIVATIVE = "an autograd.Function or a no_grad block, whose derivative would be lost"
_COMPILED_HELPER = "a separately compiled function, which could hide an autograd.Function"


def recording_of(score_mod: object, mask_mod: object, q: Tensor) -> Recording:
    """Once Dynamo has traced both functions, their recording arrives in place of `score_mod`."""
    return score_mod if isinstance(score_mod, Recording) else record(score_mod, mask_mod, q)


def record(score_mod: object, mask_mod: object, q: Tensor) -> Recording:
    is_dynamo_loaded = "torch._dynamo" in sys.modules
    return (_record_uncompiled if is_dynamo_loaded else _record)(score_mod, mask_mod, q)


def traced_recording(score_mod: object, mask_mod: object, q: Tensor) -> Recording | None:
    """None unless Dynamo traces the functions whole, since only then is nothing overlooked."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    trace, functions, escapes = trace_progress()
    recording = _record(score_mod, mask_mod, q)
    if not torch.compiler.is_dynamo_compiling() or trace_progress()[0] != trace:
        return None
    if trace_progress()[1] != functions:
        raise refusal(_LOST_DERIVATIVE)
    if trace_progress()[2] != escapes:
        raise refusal("an attribute such as .data, or an allow_in_graph function, when compiled")
    return recording


def _record(score_mod: object, mask_mod: object, q: Tensor) -> Recording:
    recorder = _Recorder(q)
    score = mask = None
    if score_mod is not None:
        score = recorder.result_of("score_mod", score_mod, ("score", *POSITIONS))
    if mask_mod is not None:
        mask = recorder.result_of("mask_mod", mask_mod, POSITIONS)
    if not torch.compiler.is_dynamo_compiling() and any(map(_was_marked_dirty, recorder.traced)):
        raise refusal(_LOST_DERIVATIVE)
    steps = tuple(recorder.steps)
    return Recording(steps, (score, mask), recorder.tensors, recorder.floats, recorder.integers)


_record_uncompiled = never_compiled(_record)


def _refuse_compiled_helper() -> None:
    raise refusal(_COMPILED_HELPER)


def _was_marked_dirty(placeholder: Tensor) -> bool:
    """Nothing else changes a placeholder's version, since no operation runs on it."""
    if not placeholder.is_meta or placeholder.is_inference():
        return False
    changes = version(placeholder)
    return isinstance(changes, int) and changes > 0


class _Recorder(TorchFunctionMode):
    def __init__(self, q: Tensor) -> None:
        super().__init__()
        self.device, self.score_dtype = q.device, accumulation_dtype(q.dtype)
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.integers: list[Any] = []  # which may be symbolic
        self.traced: dict[Tensor, int] = {}  # the step that each placeholder stands for
        self.aliased: list[int] = []  # steps whose placeholders share their memory with another
        self.copied = 0  # the first tensors are copies, which no code can change
        self.modes = derivative_modes()
        self.is_traced = torch.compiler.is_dynamo_compiling()

    def result_of(self, name: str, function: object, parameters: tuple[str, ...]) -> Reference:
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of ({', '.join(parameters)}), got {function!r}"
            )
        arguments = [
            self._placeholder((leaf, self.score_dtype if leaf == "score" else torch.int64, (), ()))
            for leaf in parameters
        ]
        result = self._recorded_call(function, arguments)
        if not isinstance(result, (Tensor, bool, int, float)):
            raise TypeError(f"{name} must return a tensor, got {result!r}")
        return self._reference(result)

    def _recorded_call(self, function: Callable[..., Any], arguments: list[Tensor]) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            try:
                return run_inside(self, function, *arguments)
            except RuntimeError as error:  # Dynamo reports our refusal as a fault of its own
                if _COMPILED_HELPER in str(error):
                    raise refusal(_COMPILED_HELPER) from None
                raise
        from ..._torch_internals.side_effects import allowing_side_effects

        # Dynamo counts entering a mode as a side effect, though leaving it undoes that.
        allowing_side_effects(self.__enter__)
        try:
            return function(*arguments)
        finally:
            allowing_side_effects(lambda: self.__exit__(None, None, None))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self.is_traced:
            from ..._torch_internals.trace_time import run_while_tracing

            run_while_tracing(_refuse_compiled_helper)  # a plain raise would only break the graph
        kwargs = kwargs or {}
        name = vocabulary.name_of(func)
        if name in vocabulary.TAKE_INPLACE and len(args) > 1 and isinstance(args[-1], bool):
            args, kwargs = args[:-1], {**kwargs, "inplace": args[-1]}
        if not self._has_placeholder([*args, *kwargs.values()]):
            if name in vocabulary.RANDOM:
                raise refusal(f"{name}, which would draw once for all pairs")
            if vocabulary.writes(name, kwargs):
                self._keep_present_values()
            return func(*args, **kwargs)
        if name == "device":
            return self.device
        if name in vocabulary.QUESTIONS:
            return func(*args, **kwargs)
        if derivative_modes() != self.modes:
            raise refusal(_LOST_DERIVATIVE)
        if name == "getitem":
            return self._index(*args)
        if name == "embedding":
            return self._embedding(*args, **kwargs)
        if name in vocabulary.CONVERSIONS_TO_OTHER and args[0] not in self.traced:
            return args[0].to(args[1].dtype)  # such as table.to(score)
        if func is operator.truediv and not isinstance(args[0], Tensor):  # as Dynamo passes it
            name, args = "rdiv", args[::-1]
        if name == "rdiv":  # which torch rounds twice
            name, args = "mul", (self._operation("reciprocal", args[:1], {}), args[1])
        return self._operation(name, args, kwargs)

    def _operation(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        vocabulary.require_known(name)
        is_in_place = vocabulary.writes(name, kwargs)
        name = name.removesuffix("_")
        values = [*args, *kwargs.values()]
        if [x for x in values if isinstance(x, Tensor) and x not in self.traced]:
            values = self._with_scalars_as_numbers(name, values)
            args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        dtype = vocabulary.result_dtype(name, args, kwargs)
        if name in vocabulary.MAY_RETURN_SELF and dtype is args[0].dtype and not kwargs.get("copy"):
            return args[0]
        if name in vocabulary.CONVERSIONS:
            args, kwargs = args[:1], {}
        positional = [self._reference(value) for value in args]
        if name == "pow" and len(args) == 2 and type(args[1]) is int:
            # A few multiplications. Comparing also settles an exponent that Dynamo made symbolic.
            positional[1:] = [
                ("constant", n, None) for n in range(17) if n == args[1]
            ] or positional[1:]
        named = [
            (key, self._reference(value))
            for key, value in kwargs.items()
            if key not in vocabulary.IDLE_KEYWORDS
        ]
        result = self._placeholder((name, dtype, tuple(positional), tuple(named)))
        if not is_in_place:
            if name == "detach":
                self.aliased += [self.traced[args[0]], self.traced[result]]
            return result
        if "out" in kwargs or (args[0] in self.traced and self.traced[args[0]] in self.aliased):
            raise refusal(f"{name} with out=, or in place on what detach() has shared")
        self._placeholder(("to", args[0].dtype, (self._reference(result),), ()))
        self.traced[args[0]] = len(self.steps) - 1
        return args[0]

    def _with_scalars_as_numbers(self, name: str, args: list[Any]) -> list[Any]:
        """In a comparison or beside the score, a captured tensor with no axis does not widen the
        dtype. In other arithmetic it does, as in FlexAttention."""
        of_pairs = [x for x in args if isinstance(x, Tensor) and x in self.traced]
        dtype = vocabulary.promoted([x.dtype for x in of_pairs], False, False, torch.bool)
        if dtype.is_floating_point and name not in vocabulary.COMPARISONS:
            dtype = vocabulary.common_dtype(dtype, torch.float32)  # the least that a score has

        def would_widen(x: Any) -> bool:
            if not isinstance(x, Tensor) or x in self.traced or x.dim() > 0:
                return False
            is_alike = x.dtype.is_floating_point == dtype.is_floating_point
            return is_alike and x.dtype is not dtype and torch.bool not in (dtype, x.dtype)

        if name in vocabulary.CONVERSIONS or not any(would_widen(x) for x in args):
            return args
        if name not in vocabulary.COMPARISONS and not self._depend_on_score(of_pairs):
            return args
        return [x.to(dtype) if would_widen(x) else x for x in args]

    def _depend_on_score(self, placeholders: list[Tensor]) -> bool:
        scored: set[int] = set()
        for place, (name, _, positional, named) in enumerate(self.steps):
            operands = (*positional, *(reference for _, reference in named))
            if name == "score" or any(x[0] == "step" and x[1] in scored for x in operands):
                scored.add(place)
        return any(self.traced[x] in scored for x in placeholders)

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
            raise refusal("an embedding with padding_idx, max_norm, scale_grad_by_freq or sparse")
        return self._index(weight, input)

    def _keep_present_values(self) -> None:
        """The program reads its tensors later, and what is about to change may be one of them."""
        if self.copied < len(self.tensors) and derivative_modes() != self.modes:
            raise refusal(_LOST_DERIVATIVE)  # the copies would be detached
        self.tensors[self.copied :] = [
            unexpanded(tensor).clone().expand(tensor.shape)
            for tensor in self.tensors[self.copied :]
        ]
        self.copied = len(self.tensors)

    def _index(self, table: Tensor, key: Any) -> Tensor:
        """Fewer indices than axes give a row, which only more indices can use."""
        indices = list(key) if isinstance(key, tuple) else [key]
        while indices and vocabulary.selects_everything(indices[-1]):
            indices.pop()
        if not all(
            isinstance(index, (Tensor, numbers.Integral, torch.SymInt)) for index in indices
        ):
            raise refusal("a slice, None or a list among the indices of a captured tensor")
        if len(indices) > table.dim():
            raise IndexError(f"{len(indices)} indices for a tensor of shape {tuple(table.shape)}")
        if not indices:
            return table
        if table in self.traced:
            earlier = self.steps[self.traced[table]][2]
        else:
            earlier = (self._captured(table),)
        references = (*earlier, *[self._reference(index) for index in indices])
        step = ("index", table.dtype, references, ())
        return self._placeholder(step, table.shape[len(indices) :])

    def _placeholder(self, step: Step, shape: Sequence[int] = ()) -> Tensor:
        # Code that escapes the recording then yields a meta tensor, which is refused.
        # Dynamo would show that device to the function, so `record` looks at its graph instead.
        if torch.compiler.is_dynamo_compiling():
            placeholder = stand_in(shape, step[1], self.device)
        else:
            with unrecorded():
                placeholder = torch.empty(shape, dtype=step[1], device="meta")
        self.traced[placeholder] = len(self.steps)
        self.steps.append(step)
        return placeholder

    def _has_placeholder(self, values: Sequence[Any]) -> bool:
        for value in values:
            if isinstance(value, Tensor) and value in self.traced:
                return True
            if isinstance(value, slice):
                value = value.start, value.stop, value.step
            if isinstance(value, (list, tuple)) and self._has_placeholder(value):
                return True
        return False

    def _reference(self, value: Any) -> Reference:
        if isinstance(value, Tensor):
            return self._tensor_reference(value)
        if value is None or isinstance(value, (bool, str)):
            return "constant", value, None
        if isinstance(value, (numbers.Integral, torch.SymInt)):
            self.integers.append(value if isinstance(value, torch.SymInt) else int(value))
            return "int", len(self.integers) - 1, None
        if isinstance(value, (numbers.Real, torch.SymFloat)):
            self.floats.append(float(value))
            return "float", len(self.floats) - 1, None
        if isinstance(value, (list, tuple)) and len(value) == 0:  # the shape of a scalar
            return "constant", None, None
        raise refusal(f"an operand of type {type(value).__name__}")

    def _tensor_reference(self, tensor: Tensor) -> Reference:
        is_traced = tensor in self.traced
        if tensor.dim() > 0 and (is_traced or tensor.numel() != 1):
            raise refusal(
                f"a tensor of shape {tuple(tensor.shape)} as a number; index each of its axes"
            )
        if is_traced:
            return "step", self.traced[tensor], tensor.dtype
        return self._captured(tensor if tensor.dim() == 0 else tensor.reshape(()))

    def _captured(self, tensor: Tensor) -> Reference:
        if tensor.numel() == 0:
            return "empty", None, tensor.dtype
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return "tensor", position, tensor.dtype
        self.tensors.append(tensor)
        return "tensor", len(self.tensors) - 1, tensor.dtype
