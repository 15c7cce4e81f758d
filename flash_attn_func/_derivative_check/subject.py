"""What is being checked, as a function from a list of tensors to one number."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from .._settings import run_inside
from .modules import Holder
from .widening import InFloat64, widened

Values = Sequence[Tensor]

_STATISTICS = ("running_mean", "running_var")


def replace_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*replace_tensors(list(value), change))
    if type(value) in (list, tuple):
        return type(value)([replace_tensors(item, change) for item in value])
    if isinstance(value, dict):
        return {key: replace_tensors(item, change) for key, item in value.items()}
    return value


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def own_generator(purpose: str) -> torch.Generator:
    """Not of a small seed: a direction that equals the caller's input would show nothing."""
    return torch.Generator().manual_seed(zlib.crc32(purpose.encode()))


class Subject:
    """`variables` are among the arguments' tensors and the holder's parameters."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Sequence[Any], dict[str, Any]],
        holder: Holder,
        variables: Values,
        in_float64: bool,
    ) -> None:
        self.function, self.holder, self.in_float64 = function, holder, in_float64
        self._arguments = arguments
        self._state = dict(holder.named_parameters()) | dict(holder.named_buffers())
        self._buffers = {id(buffer) for buffer in holder.buffers()}
        everything = {id(x): x for x in [*tensors_in(arguments), *self._state.values()]}
        self._copies = {key: self._copy(x) for key, x in everything.items()}
        self._keys = list(dict.fromkeys(id(x) for x in variables if x.numel()))
        self.point = [_as_real(self._copies[key]) for key in self._keys]
        self._devices = {x.device for x in everything.values() if x.device.type != "cpu"}
        with self.same_random_numbers():
            before = self._generator_states()
            self.results = [y.detach() for y in self.outputs(self.point)]
            self.is_random = not all(map(torch.equal, before, self._generator_states()))
        self._rulers = list(map(_Ruler, self.results, range(len(self.results))))

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = widened(tensor.detach()) if self.in_float64 else tensor.detach()
        return copy.clone() if copy.is_inference() else copy

    def outputs(self, values: Values) -> list[Tensor]:
        tensors = dict(self._copies)
        for key, value in zip(self._keys, values, strict=True):
            tensors[key] = torch.view_as_complex(value) if tensors[key].is_complex() else value
        state = {name: tensors[id(x)] for name, x in self._state.items()}
        for name, buffer in self._state.items():
            if id(buffer) in self._buffers:
                state[name] = state[name].clone()
            if name.endswith(_STATISTICS):  # under vmap, each sample updates its own
                state[name] = state[name] + values[0].detach().new_zeros(()).to(state[name])
        args, kwargs = replace_tensors(self._arguments, lambda x: tensors[id(x)].clone())

        def run() -> Any:
            if self.in_float64:
                return run_inside(InFloat64(), self.function, *args, **kwargs)
            return self.function(*args, **kwargs)

        with self.holder.restored():
            results = functional_call(self.holder, state, (run,))
        return [_as_real(y) for y in tensors_in(results) if is_continuous(y) and y.numel()]

    def loss(self, values: Values) -> Tensor:
        """Zero at `point`, with slope and curvature in every finite result."""
        pairs = zip(self._rulers, self.outputs(values), strict=True)
        first, *others = [ruler.measure(y) for ruler, y in pairs]
        return sum([x.to(first.device) for x in others], first)

    def same_random_numbers(self) -> AbstractContextManager[Any]:
        """Each run inside one of these draws what the first did, and leaves the generators be."""
        stack = ExitStack()
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in self._devices:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        return stack

    def _generator_states(self) -> list[Tensor]:
        others = [torch.get_device_module(d.type).get_rng_state(d) for d in self._devices]
        return [torch.get_rng_state(), *others]


class _Ruler:
    def __init__(self, result: Tensor, seed: int) -> None:
        origin = result.to(torch.promote_types(result.dtype, torch.float32))
        self._is_finite = origin.isfinite()
        self._origin = origin.masked_fill(~self._is_finite, 0)
        # A masked logit may be huge, and must not drown the others.
        self._unit = self._origin.abs() + (float(self._origin.abs().median()) or 1.0)
        generator = own_generator(f"result {seed}")
        weights = torch.randn(result.shape, generator=generator, device="cpu").to(origin)
        self._weights = weights / result.numel() ** 0.5

    def measure(self, result: Tensor) -> Tensor:
        change = (result.masked_fill(~self._is_finite, 0) - self._origin) / self._unit
        return (self._weights * change * (change + 1)).sum()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
