"""Everything that a call can reach: puts other tensors into it, and then puts it all back."""

from __future__ import annotations

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_MOST_ITEMS = 10_000  # a longer collection is a data set or a vocabulary


def reachable(root: object, *, into_code: bool) -> Iterator[Any]:
    """Each object once, through collections and attributes; if asked, modules and functions too."""
    waiting: list[Any] = [root]
    seen = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (type, ModuleType, str)) or is_lazy(value):
            continue
        seen[id(value)] = value
        yield value
        if into_code or not (isinstance(value, nn.Module) or inspect.isroutine(value)):
            waiting += reversed(_references(value))


def tensors_in(value: object) -> list[Tensor]:
    return [x for x in reachable(value, into_code=False) if isinstance(x, Tensor)]


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([with_tensors(item, change) for item in value])
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def _references(value: Any) -> list[object]:
    if isinstance(value, Tensor):
        return []
    if inspect.isfunction(value):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        own = [x for x in named if _is_users(x, value.__globals__)]
        return [*(value.__closure__ or ()), *own, value.__defaults__]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return [*_contents(value).values(), getattr(value, "__dict__", None)]


def _is_users(value: object, namespace: dict[str, Any]) -> bool:
    """Whether to follow a global: not into a library's functions, and on to all of its state."""
    return getattr(value, "__globals__", namespace) is namespace and not str(
        namespace.get("__name__")
    ).startswith(("torch.", "flash_attn_func.", "transformers.", "diffusers."))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, CellType):
        try:
            return {None: value.cell_contents}
        except ValueError:  # not assigned yet
            return {}
    if not isinstance(value, (dict, list, tuple)) or len(value) > _MOST_ITEMS:
        return {}
    return dict(dict.items(value)) if isinstance(value, dict) else dict(enumerate(value))


def _put(container: Any, place: Any, value: object) -> None:
    """Past any `__setitem__` of a subclass, which may refuse."""
    if isinstance(container, CellType):
        container.cell_contents = value
    elif isinstance(container, dict):
        dict.__setitem__(container, place, value)
    else:
        list.__setitem__(container, place, value)


class Surroundings:
    def __init__(self, root: list[Any]) -> None:
        found = list(reachable(root, into_code=True))
        self.tensors = [x for x in found if isinstance(x, Tensor)]
        self.modules = [x for x in found if isinstance(x, nn.Module)]
        self._generators = [x for x in found if isinstance(x, torch.Generator)]
        self._containers = [
            (x, _contents(x))
            for x in found
            if isinstance(x, CellType) or (isinstance(x, (dict, list)) and len(x) <= _MOST_ITEMS)
        ]
        self._collections = [(x, list(x)) for x in found if isinstance(x, (set, deque))]
        self._devices = {x.device for x in self.tensors if x.device.type not in ("cpu", "meta")}

    def substitute(self, replacement: Callable[[Tensor], Tensor]) -> None:
        """Until the `restored` block ends, as a checkpoint runs again in the backward pass."""

        def replaced(value: Any) -> Any:
            if isinstance(value, Tensor):
                return replacement(value)
            if not isinstance(value, tuple) or not tensors_in(value):
                return value
            items = list(map(replaced, value))
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

        for container, contents in self._containers:
            for place, value in contents.items():
                if (new := replaced(value)) is not value:
                    _put(container, place, new)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Each run inside one of these finds the same state, and draws the same random numbers."""
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            for device in self._devices:
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            for generator in self._generators:
                stack.callback(generator.set_state, generator.get_state())
            stack.callback(self._put_back)
            yield

    def _put_back(self) -> None:
        for collection, items in self._collections:
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(items)
        for container, contents in self._containers:
            now = _contents(container)
            if list(now) == list(contents) or isinstance(container, CellType):
                for place, value in contents.items():
                    if now.get(place, now) is not value:
                        _put(container, place, value)
            elif isinstance(container, list):
                container[:] = contents.values()
            else:
                container.clear()
                container.update(contents)

    def generator_states(self) -> list[Tensor]:
        others = [torch.get_device_module(d.type).get_rng_state(d) for d in self._devices]
        return [torch.get_rng_state(), *others, *[x.get_state() for x in self._generators]]

    def module_names(self) -> dict[nn.Module, str]:
        """Each module's path in the outermost one that has it."""
        inside_out = reversed(self.modules)
        return {part: name for module in inside_out for name, part in module.named_modules()}
