"""What is being checked, as a function from a list of real tensors to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._settings import run_inside
from .surroundings import Surroundings, tensors_in
from .widening import InFloat64, widened

_LARGEST_STATE = 2**20  # elements

Values = Sequence[Tensor]


def is_continuous(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


class Subject:
    """`variables` are among the tensors that the call can reach."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Sequence[Any], dict[str, Any]],
        variables: Values,
        in_float64: bool,
    ) -> None:
        self.function, self.in_float64 = function, in_float64
        self._arguments, self._variables = arguments, variables
        self._call: list[Any] = [function, list(arguments[0]), dict(arguments[1])]
        self.surroundings = Surroundings(self._call)
        self._copies = {id(x): self._copy(x) for x in self.surroundings.tensors}
        self._keys = dict.fromkeys(map(id, variables))
        self._statistics = {
            id(buffer)
            for module in self.surroundings.modules
            for name, buffer in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var")
        }
        self._originals_met: set[int] = set()
        self.point = [_as_real(self._copies[key].detach()) for key in self._keys]
        with self.surroundings.restored():
            before = self.surroundings.generator_states()
            self.results = [y.detach() for y in self.outputs(self.point)]
            after = self.surroundings.generator_states()
        self.has_missed_a_variable = bool(self._originals_met)
        self.is_random = not all(map(torch.equal, before, after))

    @cached_property
    def as_given(self) -> Subject:
        """The same in the caller's own dtypes."""
        return Subject(self.function, self._arguments, self._variables, in_float64=False)

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = widened(tensor.detach()) if self.in_float64 else tensor.detach()
        copy = copy.clone() if copy.dtype is tensor.dtype else copy
        return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy

    def _may_be_edited(self, original: Tensor) -> bool:
        """A large constant is taken not to be, and would make f unrepeatable if it were."""
        if isinstance(original, nn.Parameter):
            return False
        return id(original) in self._keys or original.numel() <= _LARGEST_STATE

    def _watch(self, tensor: Tensor) -> None:
        if id(tensor) in self._keys:
            self._originals_met.add(id(tensor))

    def outputs(self, values: Values) -> list[Tensor]:
        """Call this inside `surroundings.restored()`."""
        tensors = dict(self._copies)
        for key, value in zip(self._keys, values, strict=True):
            tensors[key] = torch.view_as_complex(value) if tensors[key].is_complex() else value
        for original in self.surroundings.tensors:
            key = id(original)
            if key in self._statistics:  # under vmap, each sample updates its own
                tensors[key] = tensors[key] + values[0].detach().new_zeros(()).to(tensors[key])
            elif self._may_be_edited(original):
                tensors[key] = tensors[key].clone()
        self.surroundings.substitute(lambda original: tensors[id(original)])
        function, args, kwargs = self._call
        if self.in_float64:
            results = run_inside(InFloat64(self._watch), function, *args, **kwargs)
        else:
            results = function(*args, **kwargs)
        return [_as_real(y) for y in tensors_in(results) if is_continuous(y)]


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
