"""torch.distributed's process groups and functional collectives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .lookup import private

_FEATURE = "exact derivatives of collectives"
_NAMESPACES = {
    f"torch._ops.{name}"
    for name in ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
}

# It is empty while this process has no group, and quicker to ask than `is_initialized`.
process_groups: Any = {}
if torch.distributed.is_available():
    process_groups = private("torch.distributed.distributed_c10d._pg_map", _FEATURE, True)
    _group_named = private("torch._C._distributed_c10d._resolve_process_group", _FEATURE)

IN_PLACE_MODULE = "torch.distributed.distributed_c10d"
OPERATOR_TYPES = frozenset([type(torch.ops.aten.neg), type(torch.ops.aten.neg.default)])
MAKE_DUAL = private("torch._C._VariableFunctions._make_dual", "forward mode on a DTensor")
is_unallocated_zero = private("torch._C._VariableFunctions._is_zerotensor", _FEATURE)
_operators = private("torch.ops._c10d_functional", _FEATURE)


def collective_name(operator: Any) -> str | None:
    """Of an operator or one of its overloads, if it belongs to the functional collectives."""
    packet = getattr(operator, "overloadpacket", operator)
    return packet.__name__ if packet.__module__ in _NAMESPACES else None


def arguments_by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, in the order of the schema."""
    overload = operator if hasattr(operator, "overloadpacket") else operator.default
    names = [argument.name for argument in overload._schema.arguments]
    return dict(zip(names, args, strict=False)) | {x: kwargs[x] for x in names if x in kwargs}


def functional_operator(name: str) -> Any:
    return getattr(_operators, name)


def wait(result: Tensor) -> Tensor:
    return _operators.wait_tensor(result)


def group_of(group: Any) -> Any:
    return _group_named(group) if isinstance(group, str) else group


def is_being_imported(module: Any) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))
