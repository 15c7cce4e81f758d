"""Calls `score_mod` and `mask_mod` on placeholders, and logs what they do. Dynamo traces this."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._problem import accumulation_dtype
from ..._settings import run_inside
from ..._torch_internals import derivative_modes, never_compiled, version
from ..._torch_internals.dynamo import origin_of, trace_progress
from ..program import POSITIONS
from . import vectors, vocabulary
from .log import Log
from .recording import Recording
from .vocabulary import Reference, refusal

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_LOST_DERIVATIVE = "an autograd.Function or a no_grad block, whose derivative would be lost"
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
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
    log = recorder.log
    if not torch.compiler.is_dynamo_compiling() and any(map(_was_marked_dirty, log.placeholders)):
        raise refusal(_LOST_DERIVATIVE)
    return Recording(tuple(log.steps), (score, mask), log.tensors, log.floats, log.integers)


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
        self.log, self.score_dtype = Log(q.device), accumulation_dtype(q.dtype)
        self.modes = derivative_modes()
        self.is_traced = torch.compiler.is_dynamo_compiling()

    def result_of(self, name: str, function: object, parameters: tuple[str, ...]) -> Reference:
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of ({', '.join(parameters)}), got {function!r}"
            )
        arguments = []
        for leaf in parameters:
            dtype = self.score_dtype if leaf == "score" else torch.int64
            arguments.append(self.log.placeholder([self.log.step(leaf, dtype, ())], dtype))
        result = self._recorded_call(function, arguments)
        if not isinstance(result, (Tensor, bool, int, float)):
            raise TypeError(f"{name} must return a tensor, got {result!r}")
        self._has_placeholder([result])  # which adopts it
        reference = self.log.reference(result)
        self.log.end_function()
        return reference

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
                if self.log.copied < len(self.log.tensors) and derivative_modes() != self.modes:
                    raise refusal(_LOST_DERIVATIVE)  # the copies would be detached
                self.log.keep_present_values()
            return func(*args, **kwargs)
        if name == "device":
            return self.log.device
        if name in vocabulary.QUESTIONS:
            return func(*args, **kwargs)
        if derivative_modes() != self.modes:
            raise refusal(_LOST_DERIVATIVE)
        if name in vectors.FUNCTIONS:
            return self._on_vectors(name, args, kwargs)
        if name in ("new_zeros", "new_ones", "new_full", "new_tensor"):
            return self._new(name, func, args, kwargs)
        if name == "embedding":
            return self._embedding(*args, **kwargs)
        if name in vocabulary.CONVERSIONS_TO_OTHER and args[0] not in self.log.traced:
            return args[0].to(args[1].dtype)  # such as table.to(score)
        if func is operator.truediv and not isinstance(args[0], Tensor):  # as Dynamo passes it
            name, args = "rdiv", args[::-1]
        if name == "rdiv":  # which torch rounds twice
            name, args = "mul", (self.log.operation("reciprocal", args[0]), args[1])
        return self.log.operation(name, *args, **kwargs)

    def _on_vectors(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("out") is not None:
            raise refusal(f"{name} with out=")
        named = {_NUMPY_KEYWORDS.get(key, key): x for key, x in kwargs.items() if key != "out"}
        try:
            return vectors.FUNCTIONS[name](self.log, *args, **named)
        except TypeError as error:
            keys = "".join([f", {key}=" for key in kwargs])
            raise refusal(f"{name} with {len(args)} positional arguments{keys}") from error

    def _new(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Such as `x.new_zeros(3)`, which takes nothing but a dtype from x."""
        like, *rest = args
        given = rest[0] if rest else kwargs.get("size", kwargs.get("data"))
        is_list = isinstance(given, (tuple, list))
        if len(given) > 0 if is_list else name != "new_tensor":  # type: ignore[arg-type]
            if self._has_placeholder([*rest, *kwargs.values()]):
                raise refusal(f"{name} for a vector of computed values; use torch.stack")
            return func(torch.empty((), dtype=like.dtype, device=self.log.device), *rest, **kwargs)
        number = self.log.placeholder(self.log.elements(like)[:1], like.dtype)
        return self.log.operation(name, number, *rest, **kwargs)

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
        return vectors.index(self.log, weight, input)

    def _has_placeholder(self, values: Sequence[Any]) -> bool:
        found = False
        for value in values:
            if isinstance(value, Tensor):
                found = value in self.log.traced or self._adopted(value) or found
            elif isinstance(value, slice):
                found = self._has_placeholder((value.start, value.stop, value.step)) or found
            elif isinstance(value, (list, tuple)):
                found = self._has_placeholder(value) or found
        return found

    def _adopted(self, tensor: Tensor) -> bool:
        """Dynamo unpacks a vector, and takes its `.T`, without telling any mode."""
        origin = origin_of(tensor) if self.is_traced else None
        if origin is None:
            return False
        part = self.log.placeholders[origin[0]]
        for key in origin[1:]:
            is_attribute = isinstance(key, str)
            name, keys = (key, ()) if is_attribute else ("__getitem__", (key,))
            part = vectors.move(name, self.log, part, *keys)
        self.log.traced[tensor], self.log.shared[tensor] = self.log.traced[part], True
        return True
