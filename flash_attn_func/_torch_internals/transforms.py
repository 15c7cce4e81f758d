"""Sees which transforms are active, and what they have done to a tensor.

Where a name is missing, each answer errs on the side that costs speed rather than a derivative.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from .legacy_vmap import is_legacy_batched
from .lookup import first_missing, private, proven, require, sample, shortcut

MAKE_FX_MODULE = "torch.fx.experimental.proxy_tensor"  # slow to import, and loaded if in use


def _under_transforms(ask: Callable[[Tensor], object]) -> bool:
    """Whether `ask` holds of one of three samples of size 2, inside a vjp inside a vmap."""
    answers = []

    def visit(tensor: Tensor) -> Tensor:
        answers.append(bool(ask(tensor)))
        return tensor

    torch.func.vmap(lambda x: torch.func.vjp(visit, x)[0], in_dims=1)(sample(2, 3))
    return answers[0]


_UNWRAPPING = "looking beneath torch.func's wrappers"
_unwrapped = proven(
    "torch._C._functorch.get_unwrapped",
    _UNWRAPPING,
    lambda unwrap: _under_transforms(lambda x: unwrap(unwrap(x)).shape == (2, 3)),
)
_is_wrapped = proven(
    "torch._C._functorch.is_functorch_wrapped_tensor",
    _UNWRAPPING,
    lambda says: (
        _under_transforms(lambda x: says(x) and says(_unwrapped(x))) and not says(sample(1))
    ),
)
_is_batched = proven(
    "torch._C._functorch.is_batchedtensor",
    _UNWRAPPING,
    lambda says: _under_transforms(lambda x: says(_unwrapped(x)) and not says(x)),
)
_batch_axis = proven(
    "torch._C._functorch.maybe_get_bdim",
    "vmap over a distributed call",
    lambda axis_of: _under_transforms(lambda x: axis_of(_unwrapped(x)) == 1),
)
_CAN_UNWRAP = first_missing(_is_wrapped, _is_batched, _unwrapped) is None

_GRAD = private("torch._C._functorch.TransformType.Grad", "a vendor kernel's dropout")
_JVP = private("torch._C._functorch.TransformType.Jvp", "a vendor kernel's dropout")
_VMAP = private("torch._C._functorch.TransformType.Vmap", "a vendor kernel's dropout")
_interpreters = proven(
    "torch._C._functorch.get_interpreter_stack",
    "a vendor kernel's dropout",
    lambda stack: _under_transforms(lambda _: [x.key() for x in stack()] == [_VMAP, _GRAD]),
)
_SEES_TRANSFORMS = first_missing(_interpreters, _GRAD, _JVP, _VMAP) is None


def _level_follows_forward_mode(_: object) -> bool:
    with forward_ad.dual_level():
        return forward_ad._current_level >= 0


def _is_off_only_without_autograd(is_enabled: Callable[[], bool]) -> bool:
    with torch.no_grad():
        without_grad = is_enabled()
    with torch.inference_mode():
        return without_grad and not is_enabled()


_level = proven(
    "torch.autograd.forward_ad._current_level",
    "skipping work outside forward mode",
    _level_follows_forward_mode,
)
_LEVEL_IS_KNOWN = first_missing(_level) is None
_unpack_dual = shortcut(
    "torch._unpack_dual", lambda tensor, level: forward_ad.unpack_dual(tensor, level=level)
)
_forward_grad_enabled = proven(
    "torch._C._is_fwd_grad_enabled",
    "noticing a Function in a score_mod under no_grad",
    _is_off_only_without_autograd,
    fallback=lambda: True,
)

_TRACING = "telling a compiler's tensors from other subclasses"
_is_fake = private("torch._subclasses.fake_tensor.is_fake", _TRACING)
_FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor", _TRACING)
_FunctionalTensor = private("torch._subclasses.functional_tensor.FunctionalTensor", _TRACING)

_any_active = proven(
    "torch._C._are_functorch_transforms_active",
    "a shorter call",
    lambda are_active: _under_transforms(lambda _: are_active()) and not are_active(),
)
TRANSFORMS_ARE_KNOWN = first_missing(_any_active) is None
transforms_active: Callable[[], bool] = _any_active or (lambda: True)
# Tensors made inside are plain, and their values can be read, even under torch.func.
outside_transforms: Callable[[], AbstractContextManager[Any]] = private(
    "torch._C._DisableFuncTorch", "comparing ranks under torch.func", nullcontext
)


def forward_mode_active() -> bool:
    """In eager code. A captured graph opens its level without telling Python."""
    return not _LEVEL_IS_KNOWN or forward_ad._current_level >= 0


def derivative_modes() -> tuple[bool, bool]:
    """Whether reverse and forward mode are enabled. A Function's `forward` runs with neither."""
    if torch.compiler.is_dynamo_compiling():
        return torch.is_grad_enabled(), True
    return torch.is_grad_enabled(), _forward_grad_enabled()


def _unpacks_with_tangent(tensor: Tensor) -> bool:
    try:
        return _unpack_dual(tensor, 0)[1] is not None
    except RuntimeError:  # torch cannot tell beneath autograd, as in a `__torch_dispatch__`
        return True


def tangent_of(tensor: Tensor) -> Tensor | None:
    """As the innermost transform sees it, if torch can tell."""
    if not (_forward_grad_enabled() and tensor.is_floating_point()):
        return None
    try:
        return _unpack_dual(tensor, 0)[1]
    except RuntimeError:  # as above
        return None


def any_plain_dual(tensors: Iterable[Tensor]) -> bool:
    """`is_dual`, where no transform or tracer is active."""
    if _forward_grad_enabled():
        for tensor in tensors:
            if tensor.is_floating_point() and _unpacks_with_tangent(tensor):
                return True
    return False


def is_last_derivative(tensors: Iterable[Tensor]) -> bool:
    """Whether an eager backward pass is running, and nothing will differentiate or map what it
    computes from these tensors."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or transforms_active():
        return False
    return not any(is_legacy_batched(t) or _unpacks_with_tangent(t) for t in tensors)


def only_one_backward_in_sight() -> bool:
    """False under vmap, jvp or nested torch.func transforms."""
    if not _SEES_TRANSFORMS:
        return False
    transforms = [interpreter.key() for interpreter in _interpreters() or []]
    return transforms in ([], [_GRAD])


def transform_stack(with_idle: bool = False) -> str:
    """torch.func's active transforms, outermost first.

    F is forward mode, R is reverse mode, V is vmap, and ? is one that we do not know. Under
    no_grad, reverse mode is idle.
    """
    if not transforms_active():
        return ""
    if not _SEES_TRANSFORMS:
        return "?"
    letters = {_JVP: "F", _GRAD: "R" if with_idle or torch.is_grad_enabled() else "", _VMAP: "V"}
    return "".join([letters.get(interpreter.key(), "?") for interpreter in _interpreters() or []])


def transform_order() -> str:
    """The derivatives among them."""
    return transform_stack().replace("V", "")


def is_transformed(tensor: Tensor) -> bool:
    """Whether a torch.func transform is known to have wrapped the tensor."""
    return _CAN_UNWRAP and _is_wrapped(tensor)


def wrapped_layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each torch.func transform sees it, innermost transform first."""
    yield tensor
    while is_transformed(tensor):
        tensor = _unwrapped(tensor)
        yield tensor


def innermost(tensor: Tensor) -> Tensor:
    """What torch.func has wrapped. Its wrappers are plain tensors, whatever they wrap."""
    while is_transformed(tensor):
        tensor = _unwrapped(tensor)
    return tensor


def is_vmapped(tensor: Tensor) -> bool:
    return any(map(_is_batched, wrapped_layers(tensor))) if _CAN_UNWRAP else transforms_active()


def beneath_transforms(tensor: Tensor) -> tuple[Tensor, list[int | None]]:
    """The tensor that torch.func has wrapped, and which axis of `tensor` each of its axes is.

    An axis that vmap hides is None.
    """
    if transforms_active():
        require(_is_wrapped, _is_batched, _unwrapped)
    axes: list[int | None] = list(range(tensor.dim()))
    while is_transformed(tensor):
        if _is_batched(tensor):
            axes.insert(_batch_axis(tensor), None)
        tensor = _unwrapped(tensor)
    return tensor, axes


def _under_jvp() -> bool:
    if not _SEES_TRANSFORMS:
        return True
    return any(interpreter.key() == _JVP for interpreter in _interpreters() or [])


def unrecorded() -> AbstractContextManager[Any]:
    """Operations inside stay out of any graph that make_fx or torch.export is tracing."""
    module = sys.modules.get(MAKE_FX_MODULE)
    if module is None or module.get_proxy_mode() is None:
        return nullcontext()
    return getattr(module, "disable_proxy_modes_tracing", nullcontext)()


def is_dual(tensor: Tensor) -> bool:
    """Whether it has a tangent from `torch.autograd.forward_ad`, beneath any of torch.func's."""
    if not _forward_grad_enabled():  # as in a torch.cond, where the question would fail
        return False
    with outside_transforms(), unrecorded():  # vmap over a graph would fail on this question
        return _unpacks_with_tangent(innermost(tensor))


def shows_tangent(tensor: Tensor) -> bool:
    """Unlike `may_carry_tangent`, it is true of a tensor without one only beneath autograd."""
    if not may_carry_tangent(tensor):
        return False
    if is_dual(tensor):
        return True
    layers = (x for x in wrapped_layers(tensor) if _CAN_UNWRAP and not _is_batched(x))
    return any(_unpack_dual(layer, 0)[1] is not None for layer in islice(layers, 1))


def may_carry_tangent(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return False
    if not _CAN_UNWRAP and transforms_active():
        return True
    if is_transformed(tensor) and (forward_mode_active() or _under_jvp()):
        return True
    return is_dual(tensor)


def may_carry_derivative(tensor: Tensor) -> bool:
    """Whether reading the tensor as a number could drop a gradient or a tangent, at any level."""
    return any(layer.requires_grad for layer in wrapped_layers(tensor)) or may_carry_tangent(tensor)


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors and for the stand-ins that compilers trace with."""
    plain = innermost(tensor)
    if type(plain) in (Tensor, Parameter) and not plain.is_meta:
        return not (_is_fake and _is_fake(plain))
    if plain.is_meta or not _is_fake or not _FunctionalTensor:
        return False
    return not (isinstance(plain, _FunctionalTensor) or _is_fake(plain))


def is_ordinary_type(tensor: Tensor) -> bool:
    """Whether it is a plain tensor, or what a compiler traces with in the place of one."""
    return type(tensor) in (Tensor, Parameter, _FakeTensor, _FunctionalTensor)
