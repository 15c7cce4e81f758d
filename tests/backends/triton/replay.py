"""Makes Triton's interpreter several times faster, with the same arithmetic.

For each operation it runs the compiler's front end, which checks, promotes and broadcasts, and then
asks a builder for the NumPy work. The front end sees only types and constants. So for each
combination of those it runs once, and its calls of the builder are replayed from then on.
"""

from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import NamedTuple

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

# These touch values only through the builder, unlike reductions and scans.
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "rshift"
_OTHER_OPERATORS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem", "lshift"
_METHODS = (
    "to",
    *(f"__{name}__" for name in (*_ARITHMETIC, *_OTHER_OPERATORS)),
    *(f"__r{name}__" for name in _ARITHMETIC),
)
_FUNCTIONS = "arange", "dot", "exp2", "full", "load", "maximum", "minimum", "store", "where"


class _Slot(int):
    """A place among an operation's values: its tensors' handles, then each step's result."""


class _Recording(NamedTuple):
    steps: list  # each a method of the builder and its arguments
    result: tl.tensor
    result_slot: _Slot


def replay_operations():
    for owner, names in ((tl.tensor, _METHODS), (tl, _FUNCTIONS), (tl.core, ["full"])):
        for name in names:
            setattr(owner, name, _replaying(getattr(owner, name)))


@contextmanager
def not_replaying():
    builder.__class__ = type("Plain", (InterpreterBuilder,), {})
    try:
        yield
    finally:
        builder.__class__ = InterpreterBuilder


def _replaying(operation):
    recordings = {}

    @wraps(operation)
    def replayed(*arguments, **named):
        if type(builder) is not InterpreterBuilder:  # being recorded, or `not_replaying`
            return operation(*arguments, **named)
        kinds, handles = [*named], []
        for x in (*arguments, *[x for name, x in named.items() if name[0] != "_"]):
            if type(x) is tl.tensor:
                handles.append(x.handle)
            kinds.append(x.type.name if type(x) is tl.tensor else repr(x))
        if (key := tuple(kinds)) in recordings:
            return _replay(recordings[key], handles)
        recordings[key] = _record(operation, arguments, named)
        return copy(recordings[key].result)

    return replayed


def _replay(recording, values):
    for method, arguments in recording.steps:
        values.append(method(*[values[x] if type(x) is _Slot else x for x in arguments]))
    result = object.__new__(tl.tensor)
    result.__dict__ = recording.result.__dict__.copy()
    result.handle = values[recording.result_slot]
    return result


def _record(operation, arguments, named):
    values, steps = [], []

    def with_own_handle(x):
        """A tensor that is given twice takes two slots."""
        if type(x) is tl.tensor:
            x = copy(x)
            x.handle = copy(x.handle)
            values.append(x.handle)
        return x

    def slot_of(value):
        return _Slot([id(x) for x in values].index(id(value)))

    def recorded(method):
        def call(*operands):
            builder.__class__ = InterpreterBuilder  # its calls of itself are part of this step
            result = method(*operands)
            builder.__class__ = Recorder
            if result is None or isinstance(result, TensorHandle):  # rather than a type
                slots = [slot_of(x) if isinstance(x, TensorHandle) else x for x in operands]
                steps.append((method, slots))
                values.append(result)
            return result

        return call

    class Recorder(InterpreterBuilder):
        def __getattribute__(self, name):
            member = super().__getattribute__(name)
            return recorded(member) if name.startswith(("create_", "get_")) else member

    arguments = list(map(with_own_handle, arguments))
    named = {name: with_own_handle(x) for name, x in named.items()}
    builder.__class__ = Recorder
    try:
        result = operation(*arguments, **named)
    finally:
        builder.__class__ = InterpreterBuilder
    return _Recording(steps, result, slot_of(result.handle))
