"""`from_local`, `to_local`, `redistribute` and `full_tensor`, also beneath torch.func's wrappers.

torch's Functions for them have no forward mode, raise under torch.func, and in places cut the
graph of a second backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._torch_internals import (
    beneath_transforms,
    forward_mode_active,
    innermost,
    is_transformed,
    transform_order,
    wrapped_layers,
)
from ..._torch_internals.dtensor import (
    FromLocal,
    Redistribute,
    ToLocal,
    add_alias_strategy,
    calling,
    is_in_distribute_tensor,
    is_parallel_loss,
)
from ..._torch_internals.engine import in_backward
from ..._torch_internals.interception import Override
from ..._torch_internals.lookup import require
from ..._torch_internals.tracers import is_tracing
from ..detection import is_dtensor
from .dual_dispatch import dispatch
from .linear import Linear, Rules, Tensors, is_beyond_autograd, is_forward_mode_on, is_recorded
from .refusals import without_second_derivative
from .tangents import agree_on_tangents, refuse_tangents

_PLACEMENTS = 2  # among the arguments of FromLocal


def _refuse_other_terms(placements: Any) -> None:
    raise NotImplementedError(
        f"a rank's own term of a DTensor placed as {placements} has no forward-mode or second "
        "derivative here; redistribute the DTensor first"
    )


class _FromLocal(Rules):
    def forward(self, *tensors: Tensor) -> Tensors:
        placements: Any = self._constants[_PLACEMENTS]
        if self._context is not None and not all(map(_is_linear, placements)):
            _refuse_other_terms(placements)
        return super().forward(*tensors)


class _ToLocal(Rules):
    """A tangent is the right DTensor, but its operations may have placed it otherwise."""

    placements: Any = None

    def forward(self, *tensors: Any) -> Tensors:
        (tensor,) = tensors
        if self.placements is None:
            self.placements = tensor.placements
        elif tensor.placements != self.placements or not all(map(_is_linear, self.placements)):
            if any(placement.is_partial() for placement in self.placements):
                _refuse_other_terms(self.placements)
            tensor = tensor.redistribute(placements=self.placements)
        return super().forward(tensor)


def _is_linear(placement: Any) -> bool:
    return not placement.is_partial() or placement in (Partial("sum"), Partial("avg"))


def _agree_where_it_sends(tensor: Tensor, targets: Any) -> None:
    beneath: Any = innermost(tensor)
    mesh = beneath.device_mesh
    for axis, (source, target) in enumerate(zip(beneath.placements, targets, strict=True)):
        if source != target and not source.is_replicate() and mesh.get_coordinate() is not None:
            agree_on_tangents("redistribute", [tensor], mesh.get_group(axis))


def _convert(function: Any, apply: Callable[..., Any], tensor: Tensor, *options: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return apply(tensor, *options)
    if not (is_beyond_autograd() or (is_recorded([tensor]) and not is_tracing())):
        return apply(tensor, *options)
    if function is FromLocal and is_transformed(tensor) and isinstance(innermost(tensor), DTensor):
        return redistribute(reveal(tensor), *options[:2])  # the caller could not tell it for one
    if function is Redistribute and is_forward_mode_on():
        _agree_where_it_sends(tensor, options[1])
    rules = _RULES[function](function, (tensor, *options), [0])
    finish = partial(as_dual, was_forward_mode=forward_mode_active())
    return reveal(Linear(rules.forward, rules.transpose, finish, sends_zeros=False)(tensor)[0])


_ALL_RULES = {FromLocal: _FromLocal, ToLocal: _ToLocal, Redistribute: Rules}
_RULES = {function: rules for function, rules in _ALL_RULES.items() if function}  # unless missing
_STAND_INS = {
    function: SimpleNamespace(apply=partial(_convert, function, function.apply))
    for function in _RULES
}
redistribute = calling(DTensor.redistribute, _STAND_INS)
full_tensor = calling(DTensor.full_tensor, _STAND_INS)


def _to_local(tensor: Tensor, *, grad_placements: Any = None) -> Tensor:
    placements = None if grad_placements is None else tuple(grad_placements)
    require(ToLocal)
    return _STAND_INS[ToLocal].apply(tensor, placements)


def heeding_tangents(to_local: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Under no_grad, torch's returns the bare shard, which has no tangent."""

    def method(tensor: DTensor, **options: Any) -> Tensor:
        is_needed = not torch.compiler.is_dynamo_compiling() and is_beyond_autograd()
        return (_to_local if is_needed else to_local)(tensor, **options)

    return method


class WrappedDTensor(Tensor):
    """torch.func wraps a DTensor in a plain tensor. This class lets code know it for one."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # which is none
    __class__ = property(lambda _: DTensor)  # for isinstance
    to_local, redistribute, full_tensor = _to_local, redistribute, full_tensor

    @property
    def _local_tensor(self) -> Tensor:
        """`redistribute` asks it for its dtype, also where a rank's own term has no tangent."""
        beneath: Any = innermost(self)
        if any(placement.is_partial() for placement in beneath.placements):
            return beneath._local_tensor.to("meta")
        return _to_local(self)

    @property
    def device_mesh(self) -> Any:
        return innermost(self).device_mesh  # type: ignore[attr-defined]

    @property
    def placements(self) -> tuple[Any, ...]:
        """An axis that vmap hides counts as whole."""
        beneath, axes = beneath_transforms(self)

        def seen(placement: Any) -> Any:
            if not placement.is_shard() or axes[placement.dim] == placement.dim:
                return placement
            if type(placement) is not Shard:
                raise NotImplementedError(f"vmap cannot map a DTensor placed as {placement!r}")
            axis = axes[placement.dim]
            return Replicate() if axis is None else Shard(axis)

        return tuple(map(seen, beneath.placements))  # type: ignore[attr-defined]


def reveal(result: Any) -> Any:
    """Gives that class to each wrapped DTensor in a result."""
    if type(result) is Tensor:
        if is_transformed(result) and isinstance(innermost(result), DTensor):
            result.__class__ = WrappedDTensor
    elif isinstance(result, (tuple, list)):
        for item in result:
            reveal(item)
    return result


class DualDTensor(DTensor):
    """A DTensor that can have a tangent, which torch's cannot.

    Results keep the class while forward mode or a backward pass lasts. So it also serves a backward
    pass under or over `jvp`, which may come after the block has ended.
    """

    __slots__ = ()
    to_local, redistribute, full_tensor = (
        heeding_tangents(DTensor.to_local),
        redistribute,
        full_tensor,
    )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {}, as_dual)


def as_dual(fresh: Tensor, was_forward_mode: bool = True) -> Tensor:
    """`was_forward_mode` is about the forward pass, if this is for its backward pass."""
    if type(fresh) is DTensor and (forward_mode_active() or (was_forward_mode and in_backward())):
        fresh.__class__ = DualDTensor
    return fresh


def for_a_tangent(value: Any) -> Any:
    """A DTensor becomes one that can have a tangent, or be one."""
    if not is_dtensor(value):
        return value
    return Linear(_alias, _alias, as_dual, sends_zeros=False)(value)[0]


def _alias(tensor: Tensor) -> Tensors:
    return (tensor.detach(),)


def check_detach(tensor: Tensor) -> None:
    """`distribute_tensor` makes a leaf, by detaching what it is given."""
    if is_forward_mode_on() and is_in_distribute_tensor():
        refuse_tangents("distribute_tensor", [tensor], "use DTensor.from_local and redistribute")


def check_loss(result: Any) -> None:
    """`loss_parallel` moves log_softmax's gradient into nll_loss's, which misleads their own."""
    if not (is_dtensor(result) and any(map(is_parallel_loss, wrapped_layers(result)))):
        return
    advice = "gather the logits with full_tensor(), outside it"
    if (order := transform_order()) not in ("", "R"):  # a tangent here has a gradient to come
        raise NotImplementedError(f"loss_parallel has no second derivative; {advice}")
    if not order:
        without_second_derivative("loss_parallel", [result], advice)


def overrides() -> list[Override]:
    def wrap(function: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: _convert(function, apply, *args)

    add_alias_strategy()
    applies = [Override(function, "apply", partial(wrap, function)) for function in _RULES]
    return [*applies, Override(DTensor, "to_local", heeding_tangents)]
