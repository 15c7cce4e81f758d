"""Modules that answer to the names of a package that cannot be imported."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn


class StandIns:
    """Puts modules with the given contents in `sys.modules`, until `remove`.

    Other modules of an installed package still load from its folder, and import the stand-ins.
    """

    def __init__(self, contents: Mapping[str, Mapping[str, Any]]) -> None:
        """`contents` has the attributes of each module, a package before its modules."""
        self._prefixes = tuple(f"{name}." for name in contents)
        self._before = self._imported()
        for name, attributes in contents.items():
            _register(name, _stand_in(name, attributes))
        for name, module in self._before.items():
            if name not in contents and name.rpartition(".")[0] in contents and module is not None:
                _register(name, module)

    def remove(self) -> None:
        """Also forgets the package's modules that were imported meanwhile, as they hold ours."""
        for name, module in self._imported().items():
            del sys.modules[name]
            parent, _, child = name.rpartition(".")
            is_inside = f"{parent}.".startswith(self._prefixes)
            siblings = getattr(
                (self._before if is_inside else sys.modules).get(parent), "__dict__", {}
            )
            if module is not self._before.get(name) and siblings.get(child, self) is module:
                del siblings[child]
        sys.modules.update(self._before)

    def _imported(self) -> dict[str, ModuleType]:
        modules = sys.modules.copy()
        return {name: m for name, m in modules.items() if f"{name}.".startswith(self._prefixes)}


def _stand_in(name: str, attributes: Mapping[str, Any]) -> ModuleType:
    spec = ModuleSpec(name, None, origin="a stand-in from flash_attn_func", is_package=True)
    parent = name.rpartition(".")[0]
    installed = PathFinder.find_spec(name, sys.modules[parent].__path__ if parent else None)
    if installed is not None:
        spec.submodule_search_locations = list(installed.submodule_search_locations or ())
    module = module_from_spec(spec)
    vars(module).update(attributes, __getattr__=partial(_missing_attribute, name))
    return module


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _missing_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(
        f"flash_attn_func does not provide {module}.{name}. patch_flash_attn() stands in for "
        f"{module.partition('.')[0]}, which cannot be imported here, with its attention, padding "
        "and rotary functions only"
    )
