"""`dist.all_reduce` and its kin, which write to a tensor's memory behind autograd's back.

They all end in a method of the process group, however they were imported.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._torch_internals.engine import in_backward
from ..._torch_internals.interception import Override
from .linear import Linear, Tensors, is_beyond_autograd
from .refusals import refuse_gradients_under_func, without_later_pass
from .tangents import agree_on_tangents, inexact_among, refuse_tangents

_METHODS = (  # by the start of their names
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "broadcast"),
    *("reduce", "_reduce_scatter", "gather", "scatter", "send", "recv"),
)


def is_linear(reduction: Any) -> bool:
    kinds = torch.distributed.ReduceOp
    return bool(reduction == kinds.SUM or reduction == kinds.AVG)


def _no_gradient(*cotangents: Tensor) -> NoReturn:
    raise NotImplementedError(
        "the in-place dist.all_reduce has a tangent but no gradient; use all_reduce from "
        "torch.distributed._functional_collectives"
    )


def _all_reduce(method: Callable[..., Any], group: Any, tensor: Tensor, options: Any) -> Any:
    works = []

    def total(term: Tensor) -> Tensors:
        term = term.clone(memory_format=torch.contiguous_format)
        works.append(method(group, [term], options))
        if works[-1] is not None:
            works[-1].wait()
        return (term,)

    tensor.copy_(Linear(total, _no_gradient)(tensor)[0])
    return works[0]


def _guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def collective(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_beyond_autograd():
            tensors = list(inexact_among([*args, *kwargs.values()]))
            reduction = getattr(args[-1], "reduceOp", None) if args else None
            is_sum = name == "allreduce" and reduction is not None and is_linear(reduction)
            if is_sum and len(tensors) == 1 and agree_on_tangents("all_reduce", tensors, group):
                return _all_reduce(method, group, tensors[0], args[-1])
            refuse_tangents(f"the in-place collective {name}", tensors)
            refuse_gradients_under_func(f"the in-place collective {name}", tensors)
        elif in_backward() and torch.is_grad_enabled():
            without_later_pass(f"the in-place collective {name}", [*args, *kwargs.values()])
        return method(group, *args, **kwargs)

    return collective


def overrides(module: Any) -> list[Override]:
    names = [name for name in vars(module.ProcessGroup) if name.startswith(_METHODS)]
    return [Override(module.ProcessGroup, name, partial(_guarded, name)) for name in names]
