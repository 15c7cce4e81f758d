"""`replace_sdpa` and `exact_derivatives`: each is a block, a decorator or a call on a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from ..._interface.scalars import as_bool, describe
from ..._settings import Block
from ..._torch_internals.modules import ScriptModule
from .attachment import Reason, attach, reasons_of
from .blocks import ExactBlock, SdpaBlock
from .marking import set_marks

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def replace_sdpa() -> Block: ...
@overload
def replace_sdpa(model: Target, *, undo: bool = False) -> Target: ...
def replace_sdpa(model: Any = None, *, undo: bool = False) -> Any:
    """Send calls of torch's `scaled_dot_product_attention` to ours, with `exact_derivatives`.

    It sees them however the function was imported, and inside `nn.MultiheadAttention` and the
    `nn.Transformer` layers. torch's `flex_attention` and `varlen_attn` come to us in the same way.

    `replace_sdpa(model)` holds from then on wherever the model, one of its modules or one of their
    methods runs: in any thread, in a checkpoint's rerun, under DDP, FSDP2, `functional_call` and
    `torch.compile`, and in a copy or a pickle of the model. It changes neither the `state_dict`
    nor any other model. A module that you add later is covered while the model calls it, and
    so is the code in a property or in a `__call__` of its own. From outside, those need a block.

    `with replace_sdpa():` holds for whatever this thread runs in the block. Blocks nest, and end
    cleanly on an error. `@replace_sdpa()` decorates a function, a generator or a coroutine.

    - `nn.MultiheadAttention` calls no SDPA with `need_weights=True`, its default. That gets a
      warning, as do strided nested tensors and subclasses that keep their own attention.
    - The inference fast path of those layers is off, except for nested input. So
      `nn.TransformerEncoder` does not zero its padded positions.
    - A checkpoint, torch's or any `autograd.Function`, recomputes with the attention that its
      forward pass used, wherever and whenever the backward pass runs.
    - A block covers a tensor's hook or an unpack hook that was registered in it, and a module's
      full backward hook if the module was called there. A hook on a built-in operation's `grad_fn`
      must open a block of its own.
    - `torch.compile` follows a block, with one graph for inside it and one for outside. On torch
      2.6, a block inside a compiled function needs a graph break.
    - TorchScript is not covered.
    - Every other torch call costs one more Python call, which a small eager model will notice.

    Args:
        model: An `nn.Module`, which is changed in place. Any other callable is decorated.
        undo: Take back an earlier `replace_sdpa(model)`.

    Returns:
        The same model, the decorated function or, without an argument, a block.

    Example:
        >>> layer = replace_sdpa(torch.nn.TransformerEncoderLayer(16, 2, dropout=0.0))
        >>> x = torch.randn(10, 1, 16)
        >>> out, tangent = torch.func.jvp(layer, (x,), (torch.randn_like(x),))
        >>> tangent.square().mean().backward()
        >>> layer is replace_sdpa(layer, undo=True)
        True
    """
    return _take_over("replace_sdpa", SdpaBlock(), model, undo)


@overload
def exact_derivatives() -> Block: ...
@overload
def exact_derivatives(model: Target, *, undo: bool = False) -> Target: ...
def exact_derivatives(model: Any = None, *, undo: bool = False) -> Any:
    """Give LayerNorm, and the other layers that torch gets wrong, right derivatives of every order.

    It has the three forms of `replace_sdpa`, which includes it, and reaches as far: a call on a
    model, a `with` block and a decorator. It must be in force in the forward pass; the backward
    pass can come anywhere. The manual's page "Exact derivatives" lists the layers.

    Inference and first-order training still run torch's fused layers, and get the same bits. Only
    the inference fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder` is off in a
    block; a call on the model keeps it.

    Args:
        model: An `nn.Module`, which is changed in place. Any other callable is decorated.
        undo: Take back an earlier `exact_derivatives(model)`, or the one that comes with
            `attn_implementation="func_attention"`.

    Returns:
        The same model, the decorated function or, without an argument, a block.

    Example:
        >>> norm = exact_derivatives(torch.nn.LayerNorm(4))
        >>> def energy(x):
        ...     return norm(x).sin().sum()
        >>> x = torch.tensor([0.5, -1.0, 2.0, 0.0])
        >>> twice_forward = torch.func.jacfwd(torch.func.jacfwd(energy))(x)
        >>> torch.allclose(twice_forward, torch.func.hessian(energy)(x), atol=1e-5)
        True
    """
    return _take_over("exact_derivatives", ExactBlock(), model, undo)


def _take_over(reason: Reason, block: Block, model: object, undo: object) -> Any:
    undo = as_bool("undo", undo)
    if not isinstance(model, nn.Module):
        if undo or isinstance(model, type) or not (model is None or callable(model)):
            expected = "an nn.Module" if undo else "an nn.Module or a function"
            raise TypeError(f"model must be {expected}, got {describe(model)}")
        return block if model is None else block(model)
    if isinstance(model, ScriptModule):
        raise TypeError(f"model must not be TorchScript, which {reason} cannot reach")
    kind = type(model)
    has_forward = kind.forward is not nn.Module.forward or "forward" in vars(model)
    if not (undo or has_forward) and kind.__call__ is not nn.Module.__call__:
        raise TypeError(
            f"model must compute in forward, but {kind.__name__} has only a __call__, which "
            f"{reason}(model) cannot reach; call it inside `with {reason}():`"
        )
    if undo and reason == "exact_derivatives":
        set_marks(model, False)
    for module in model.modules():
        if not isinstance(module, ScriptModule):
            reasons = reasons_of(module)
            attach(module, reasons - {reason} if undo else reasons | {reason})
    return model
