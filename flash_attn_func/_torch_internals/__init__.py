"""Every use of a private torch API. tests/torch_internals pins what each one does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

_functorch = torch._C._functorch
_KEY = torch._C.DispatchKey

# The dispatcher stops here first while any torch.func transform is active.
TRANSFORM_DISPATCH_KEY = "FuncTorchDynamicLayerFrontMode"

_WRAPPER_KEYS = torch._C.DispatchKeySet(_KEY.ADInplaceOrView)
for _name, _key in _KEY.__members__.items():
    if _name.startswith("Autocast") or _name == "AutogradFunctionality":
        _WRAPPER_KEYS = _WRAPPER_KEYS.add(_key)


def below_autograd() -> AbstractContextManager[Any]:
    """Operators called inside skip their autograd kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def plain_tensor_ops() -> AbstractContextManager[Any]:
    """Operators called inside skip autograd, view tracking and autocast."""
    return torch._C._ExcludeDispatchKeyGuard(_WRAPPER_KEYS)


def transforms_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def only_one_backward_in_sight() -> bool:
    """False under vmap, forward mode or nested torch.func transforms."""
    stack = _functorch.get_interpreter_stack() or []
    transforms = [interpreter.key() for interpreter in stack]
    return not forward_mode_active() and transforms in ([], [_functorch.TransformType.Grad])


def is_transformed(tensor: Tensor) -> bool:
    """Whether a torch.func transform has wrapped the tensor."""
    return _functorch.is_functorch_wrapped_tensor(tensor)


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each torch.func transform sees it, innermost transform first."""
    yield tensor
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def is_vmapped(tensor: Tensor) -> bool:
    return any(map(_functorch.is_batchedtensor, _layers(tensor)))


def may_carry_derivative(tensor: Tensor) -> bool:
    """Whether reading the tensor as a number could drop a gradient or a tangent, at any level."""
    if not tensor.is_floating_point():
        return False
    if forward_mode_active() and (
        is_transformed(tensor) or forward_ad.unpack_dual(tensor).tangent is not None
    ):
        return True
    return any(layer.requires_grad for layer in _layers(tensor))


def any_legacy_batched(tensors: Iterable[Tensor | None]) -> bool:
    """Whether `is_grads_batched` or `vectorize=True` batches any tensor; they ignore vmap rules."""
    is_batched = _functorch.is_legacy_batchedtensor
    for tensor in tensors:  # noqa: SIM110 - a generator costs more, on every call
        if tensor is not None and is_batched(tensor):
            return True
    return False


def apply(function: Any, header: object, tensors: Iterable[Tensor | None]) -> Any:
    """`function.apply(header, *tensors)`, without its argument inspection where that is idle."""
    if transforms_active():
        return function.apply(header, *tensors)
    # A tensor may outlive the transform that wrapped it, as those in vjp's closure do.
    unwrap = _functorch.unwrap_if_dead
    base: Any = super(torch.autograd.Function, function)
    return base.apply(header, *[None if t is None else unwrap(t) for t in tensors])


def save_for_both_modes(ctx: Any, tensors: tuple[Tensor | None, ...]) -> None:
    """`save_for_backward` and `save_for_forward`, without the latter's slow type checks."""
    ctx.save_for_backward(*tensors)
    ctx.saved_for_forward = tensors


def backward_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_will_reach(node: Any) -> bool:
    """Whether the running backward pass uses a gradient sent to this graph node."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # raised for a leaf whose gradient autograd.grad returns
        return True


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors and for the stand-ins that compilers trace with."""
    *_, plain = _layers(tensor)
    return not (plain.is_meta or isinstance(plain, FunctionalTensor) or is_fake(plain))


def version(tensor: Tensor) -> int:
    """A count of in-place changes, shared by a tensor and its views."""
    return tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if a one-element tensor is False, without waiting for the device."""
    torch._assert_async(condition, message)


def softmax_backward(cotangent: Tensor, probabilities: Tensor, out: Tensor) -> Tensor:
    """P * (X - rowsum(P * X)) in one pass over memory. All three tensors are contiguous."""
    return torch._softmax_backward_data(
        cotangent, probabilities, -1, probabilities.dtype, grad_input=out
    )


def cpu_multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this processor has matrix instructions for a half type."""
    probe = "_is_avx512_bf16_supported" if dtype is torch.bfloat16 else "_is_amx_fp16_supported"
    return bool(getattr(torch.cpu, probe, lambda: False)())


def wants_tensors(flop_formula: Callable[..., int]) -> Callable[..., int]:
    """Have FlopCounterMode pass a custom formula the tensors rather than their shapes."""
    flop_formula._get_raw = True  # type: ignore[attr-defined]
    return flop_formula


def outside_transforms() -> AbstractContextManager[Any]:
    """Tensors made inside are plain, and their values can be read, even under torch.func."""
    return torch._C._DisableFuncTorch()


# Older kernels read out of bounds with fewer kv heads. This is the first release we checked.
CPU_FLASH_HAS_GQA = torch.__version__ >= "2.13"
cpu_flash_forward: Any = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward: Any = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)
