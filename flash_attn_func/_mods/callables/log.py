"""The steps that `score_mod` and `mask_mod` have taken, and what each placeholder stands for.

Every step is scalar: an operation on a short vector is logged once for each element.
Dynamo traces this file, so it keeps to plain tuples. `translation.py` does the rest.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._problem.keeping import unexpanded
from ..._torch_internals import unrecorded
from ..._torch_internals.dynamo import stand_in
from . import places, vocabulary
from .vocabulary import Reference, Step, refusal


class Log:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.integers: list[Any] = []  # which may be symbolic
        self.copied = 0  # the first tensors are copies, which no code can change
        self.placeholders: list[Tensor] = []
        # Each placeholder's elements. Those of a row, which may be long, are made on demand.
        self.traced: dict[Tensor, Sequence[Reference]] = {}
        self.rows: dict[Tensor, tuple[Reference, ...]] = {}  # a captured tensor and some indices
        self.shared: dict[Tensor, bool] = {}  # placeholders that share their memory with another
        self.row_elements: dict[Tensor, bool] = {}  # such as table[i][0], which is a view in torch
        # A function of numbers alone may do two things that mean something else among vectors.
        self.has_vectors = False
        self.only_for_numbers: str | None = None

    def end_function(self) -> None:
        if self.has_vectors and self.only_for_numbers is not None:
            raise refusal(f"both vectors and {self.only_for_numbers}")
        self.has_vectors, self.only_for_numbers = False, None

    def step(
        self, name: str, dtype: torch.dtype, positional: Sequence[Reference], named: Any = ()
    ) -> Reference:
        self.steps.append((name, dtype, tuple(positional), tuple(named)))
        return "step", len(self.steps) - 1, dtype

    def placeholder(
        self, elements: Sequence[Reference], dtype: torch.dtype, shape: Sequence[int] = ()
    ) -> Tensor:
        # Code that escapes the recording then yields a meta tensor, which is refused.
        # Dynamo would show that device to the function, so `record` looks at its graph instead.
        if torch.compiler.is_dynamo_compiling():
            placeholder = stand_in(shape, dtype, self.device, len(self.placeholders))
        else:
            with unrecorded():
                placeholder = torch.empty(shape, dtype=dtype, device="meta")
        self.placeholders.append(placeholder)
        self.traced[placeholder] = elements
        return placeholder

    def operation(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        """One of the vocabulary, on each element."""
        vocabulary.require_known(name)
        is_in_place = vocabulary.writes(name, kwargs)
        name, target = name.removesuffix("_"), args[0] if args else None
        values = self._with_scalars_as_numbers(name, [*args, *kwargs.values()])
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        dtype = vocabulary.result_dtype(name, values[: len(args)], named)
        if name in vocabulary.MAY_RETURN_SELF and dtype is args[0].dtype and not kwargs.get("copy"):
            return args[0]
        positional = values[: len(args)]
        if name in vocabulary.CONVERSIONS:
            positional, named = positional[:1], {}
        keys = [key for key in named if key not in vocabulary.IDLE_KEYWORDS]
        shape, rows = self.broadcast([*positional, *[named[key] for key in keys]])
        if name == "pow" and len(args) == 2 and type(args[1]) is int:
            # A few multiplications. Comparing also settles an exponent that Dynamo made symbolic.
            small: list[Reference] = [("constant", n, None) for n in range(17) if n == args[1]]
            rows = [[row[0], *(small or row[1:2]), *row[2:]] for row in rows]
        count = len(positional)
        elements = [
            self.step(name, dtype, row[:count], list(zip(keys, row[count:], strict=True)))
            for row in rows
        ]
        result = self.placeholder(elements, dtype, shape)
        if is_in_place:
            return self._write(name, None if "out" in kwargs else target, result)
        if name == "detach":
            self.shared[args[0]] = self.shared[result] = True
        return result

    def _write(self, name: str, target: Tensor | None, result: Tensor) -> Tensor:
        # Views of a captured vector are taken unseen.
        is_captured_vector = target is not None and target not in self.traced and target.numel() > 1
        if target is None or target in self.shared or is_captured_vector:
            raise refusal(
                f"{name} with out=, or in place on what detach(), indexing or a view has shared, "
                "or on a captured vector; assign its result instead"
            )
        if target.shape != result.shape and not target.numel() == result.numel() == 1:
            raise refusal(
                f"{name} in place on shape {tuple(target.shape)}, as it gives {tuple(result.shape)}"
            )
        if target in self.row_elements:
            self.only_for_numbers = f"{name} in place on a row's element; assign its result instead"
        self.traced[target] = [self.step("to", target.dtype, [x]) for x in self.traced[result]]
        if target in self.rows:
            self.rows[target] = ()
        return target

    def broadcast(self, values: Sequence[Any]) -> tuple[places.Shape, list[list[Reference]]]:
        """The shape that the tensors broadcast to, and the operands of each of its elements."""
        vectors = [x for x in values if isinstance(x, Tensor) and x.dim() > 0]
        if not vectors:
            return (), [[self.reference(value) for value in values]]
        spread = places.moved("broadcast_tensors", vectors, {}, [])[1]
        elements = [element for x in vectors for element in self.elements(x)]
        columns, used = [], 0
        for value in values:
            if isinstance(value, Tensor) and value.dim() > 0:
                columns.append([elements[place] for place in spread[used][1]])
                used += 1
            else:
                columns.append([self.reference(value)] * len(spread[0][1]))
        return spread[0][0], [list(row) for row in zip(*columns, strict=True)]

    def _with_scalars_as_numbers(self, name: str, args: list[Any]) -> list[Any]:
        """Beside a vector, no tensor without an axis widens the dtype, as in torch. Nor does a
        captured one in a comparison or beside the score. In other arithmetic it does, as in
        FlexAttention."""
        tensors = [x for x in args if isinstance(x, Tensor)]
        if len(tensors) < 2 or name in vocabulary.CONVERSIONS:
            return args
        has_vector = any(x.dim() > 0 and x.numel() != 1 for x in tensors)
        deciding = [x for x in tensors if (x.dim() > 0 if has_vector else x in self.traced)]
        if len(deciding) == len(tensors):
            return args
        dtype = vocabulary.promoted([x.dtype for x in deciding], False, False, torch.bool)
        applies = has_vector or name in vocabulary.COMPARISONS
        if dtype.is_floating_point and not applies:
            dtype = vocabulary.common_dtype(dtype, torch.float32)  # the least that a score has

        def would_widen(x: Any) -> bool:
            if not isinstance(x, Tensor) or x.dim() > 0 or (x in self.traced and not has_vector):
                return False
            is_alike = x.dtype.is_floating_point == dtype.is_floating_point
            return is_alike and x.dtype is not dtype and torch.bool not in (dtype, x.dtype)

        if not any(would_widen(x) for x in args) or not (
            applies or self._depend_on_score(deciding)
        ):
            return args
        return [self.cast(x, dtype) if would_widen(x) else x for x in args]

    def _depend_on_score(self, placeholders: list[Tensor]) -> bool:
        scored: set[int] = set()
        for place, (name, _, positional, named) in enumerate(self.steps):
            operands = (*positional, *(reference for _, reference in named))
            if name == "score" or any(x[0] == "step" and x[1] in scored for x in operands):
                scored.add(place)
        elements = [element for x in placeholders for element in self.traced[x]]
        return any(x[0] == "step" and x[1] in scored for x in elements)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self.operation("to", tensor, dtype) if tensor in self.traced else tensor.to(dtype)

    def is_table(self, tensor: Tensor) -> bool:
        """Whether its elements lie in a captured tensor, as a row's do until it is changed."""
        return tensor not in self.traced or (tensor in self.rows and len(self.rows[tensor]) > 0)

    def load(self, table: Tensor, indices: Sequence[Any]) -> Tensor:
        """Fewer indices than axes give a row."""
        earlier = self.rows[table] if table in self.traced else (self._captured(table),)
        (shape, rows), rest = self.broadcast(indices), table.shape[len(indices) :]
        if len(rest) > 0 and len(shape) > 0 and not self.has_vectors:
            # A captured tensor of one element is a number, so that table[i + offset][h] works.
            self.only_for_numbers = (
                f"a row whose index has shape {shape}; squeeze() the captured tensor in that index"
            )
            shape = ()
        if len(rest) > 0 and len(shape) == 0:
            row = self.placeholder((), table.dtype, rest)
            self.rows[row] = (*earlier, *rows[0])
            return row
        elements = [x for row in rows for x in self._each((*earlier, *row), rest, table.dtype)]
        return self.placeholder(elements, table.dtype, (*shape, *rest))

    def _each(
        self, row: Sequence[Reference], shape: Sequence[int], dtype: torch.dtype
    ) -> list[Reference]:
        if len(shape) == 0:
            return [self.step("index", dtype, row)]
        return [
            self.step("index", dtype, (*row, *[("literal", n, None) for n in index]))
            for index in itertools.product(*[range(size) for size in places.settled(shape)])
        ]

    def elements(self, tensor: Tensor) -> Sequence[Reference]:
        is_traced = tensor in self.traced
        if is_traced and len(self.traced[tensor]) > 0:
            self.has_vectors = self.has_vectors or tensor.numel() > 1
            return self.traced[tensor]
        if not is_traced and tensor.numel() == 1:
            return [self._captured(tensor if tensor.dim() == 0 else tensor.reshape(()))]
        self.has_vectors = True
        earlier = self.rows[tensor] if is_traced else (self._captured(tensor),)
        elements = self._each(earlier, tensor.shape, tensor.dtype)
        if is_traced:
            self.traced[tensor] = elements
        return elements

    def reference(self, value: Any) -> Reference:
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise refusal(
                    f"a tensor of shape {tuple(value.shape)} as a number; "
                    "index or reduce each of its axes"
                )
            return self.elements(value)[0]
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

    def _captured(self, tensor: Tensor) -> Reference:
        if tensor.numel() == 0:
            return "empty", None, tensor.dtype
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return "tensor", position, tensor.dtype
        self.tensors.append(tensor)
        return "tensor", len(self.tensors) - 1, tensor.dtype

    def keep_present_values(self) -> None:
        """The program reads its tensors later, and what is about to change may be one of them."""
        self.tensors[self.copied :] = [
            unexpanded(tensor).clone().expand(tensor.shape)
            for tensor in self.tensors[self.copied :]
        ]
        self.copied = len(self.tensors)
