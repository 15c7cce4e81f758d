"""What a kernel's binary depends on, and how it is compiled. arguments.py has the rules.

Triton would compile anew whenever an integer within a group became 1 or a multiple of 16, so the
signature is made here, from annotations.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from . import arguments

_NUMBERS = {"tl.int32": "i32", "tl.int64": "i64", "tl.float32": "fp32"}
_CONSTANT, _TENSOR, _ALIGNED = "tl.constexpr", "tl.tensor", "Aligned"
_SEQUENCES = {f"tuple[{kind}, ...] | None": kind for kind in (_TENSOR, *_NUMBERS)}
_LARGEST_BUFFER = 2**31 - 1  # bytes; AMD's buffer instructions reach no further

_Path = tuple[int, ...]


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True  # a product may go unrounded into a sum


@cache
def _annotations(owner: Any) -> dict[str, str]:
    """Of a kernel's parameters or a group's fields, as they are written."""
    hints = owner.__annotations__.items()
    return {name: getattr(x, "__forward_arg__", x) for name, x in hints if name != "return"}


def _fields(owner: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name and the annotation of everything that is not a group."""
    for name, annotation in _annotations(owner).items():
        if annotation in (*_NUMBERS, *_SEQUENCES, _CONSTANT, _TENSOR, _ALIGNED):
            yield prefix + name, annotation
        else:
            yield from _fields(getattr(arguments, annotation), f"{prefix}{name}.")


def _getter(names: list[str]) -> Callable[[SimpleNamespace], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    getters = list(map(attrgetter, names))
    return lambda given: tuple([getter(given) for getter in getters])


class Parameters:
    """Each getter takes some of a kernel's arguments, from any depth of its groups."""

    def __init__(self, function: Callable[..., None]) -> None:
        def annotated(*kinds: str) -> Callable[[SimpleNamespace], tuple[Any, ...]]:
            return _getter([name for name, kind in _fields(function) if kind in kinds])

        self.in_order = _getter(list(_annotations(function)))
        self.aligned = annotated(_ALIGNED)
        self._constants, self._tensors = annotated(_CONSTANT), annotated(_TENSOR, _ALIGNED)
        self._sequences = annotated(*_SEQUENCES)

    def variant(self, given: SimpleNamespace, for_amd: bool) -> Hashable:
        """All that `compiled` reads of the arguments."""
        kinds: list[Any] = [x if x is None else x.dtype for x in self._tensors(given)]
        for sequence in self._sequences(given):
            kinds.append(sequence and tuple([getattr(x, "dtype", None) for x in sequence]))
        if for_amd:
            kinds += [x is not None and _fits_a_buffer(x) for x in self.aligned(given)]
        return self._constants(given), tuple(kinds)


def _fits_a_buffer(tensor: Tensor) -> bool:
    return tensor.untyped_storage().size() <= _LARGEST_BUFFER


def _mapped(
    owner: Any, values: tuple[Any, ...], function: Callable[[Any, str, _Path], Any], path: _Path
) -> list[Any]:
    """The values, with `function(value, annotation, path)` in place of each that is no tuple."""
    results = []
    for n, (value, kind) in enumerate(zip(values, _annotations(owner).values(), strict=True)):
        if not isinstance(value, tuple):
            results.append(function(value, kind, (*path, n)))
        elif kind in _SEQUENCES:
            items = (function(x, _SEQUENCES[kind], (*path, n, i)) for i, x in enumerate(value))
            results.append(tuple(items))
        else:
            results.append(type(value)(*_mapped(type(value), value, function, (*path, n))))
    return results


def compiled(kernel: Any, values: tuple[Any, ...], options: Options, for_amd: bool) -> Any:
    """For the current device. Triton keeps binaries on disk."""
    constants: dict[_Path, Any] = {}
    attributes: dict[_Path, list[list[Any]]] = {}

    def type_of(value: Any, annotation: str, path: _Path) -> str:
        if annotation in _NUMBERS:
            return _NUMBERS[annotation]
        if value is None or annotation == _CONSTANT:
            constants[path] = value
            return "constexpr"
        if annotation == _ALIGNED:
            attributes[path] = [["tt.divisibility", 16]]
            if for_amd and _fits_a_buffer(value):
                attributes[path].append(["tt.pointer_range", 32])
        return str(mangle_type(value))

    types = _mapped(kernel.fn, values, type_of, ())
    signature = dict(zip(_annotations(kernel.fn), types, strict=True))
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, options=options._asdict())


def for_interpreter(kernel: Any, values: tuple[Any, ...]) -> list[Any]:
    """It takes any bare integer within a group for a tensor."""

    def marked(value: Any, annotation: str, path: _Path) -> Any:
        return tl.constexpr(value) if annotation == _CONSTANT and isinstance(value, int) else value

    return _mapped(kernel.fn, values, marked, ())
