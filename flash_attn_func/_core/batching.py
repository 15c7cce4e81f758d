"""The vmap rule of every pass: give each tensor one more batch axis, and make one call.

Nothing is copied. A tensor that is not mapped gets an axis of stride 0, or of size 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._backends.registry import USE_OUR_DROPOUT
from .._problem import Header, Slot
from .._torch_internals import legacy_vmap

Apply = Callable[[Header, Sequence[Tensor]], Sequence[Tensor]]
Mapped = tuple[Sequence[Tensor], tuple[int, ...]]


def vmap_rule(
    apply: Apply,
    size: int,
    in_dims: Sequence[int | None],
    header: Header,
    tensors: Sequence[Tensor],
) -> Mapped:
    rule = _one_call_for_each if header.options.kernel_dropout else _one_call
    results = rule(apply, size, in_dims, header, tensors)
    return results, (0,) * len(results)


def _one_call(
    apply: Apply,
    size: int,
    in_dims: Sequence[int | None],
    header: Header,
    tensors: Sequence[Tensor],
) -> Sequence[Tensor]:
    # A gradient has its input's shape. So an input is shared only if no term of it is mapped, and
    # this pass does not give each sample's gradient of it.
    pairs = zip(header.slots, in_dims, strict=True)
    unshared = {slot.name for slot, dim in pairs if dim is not None} | {"q", *header.results}

    def with_axis(tensor: Tensor, dim: int | None, slot: Slot) -> Tensor:
        if dim is not None:
            return tensor if dim == 0 else tensor.movedim(dim, 0)
        if slot.part == "inputs" and slot.name not in unshared:
            return tensor.unsqueeze(0)
        return tensor.expand(size, *tensor.shape)

    operands = zip(tensors, in_dims, header.slots, strict=True)
    return apply(header, [with_axis(*operand) for operand in operands])


def _one_call_for_each(
    apply: Apply,
    size: int,
    in_dims: Sequence[int | None],
    header: Header,
    tensors: Sequence[Tensor],
) -> Sequence[Tensor]:
    """A vendor kernel's dropout mask depends on the batch index, which one call would change."""
    if not header.returns_gradients:
        raise RuntimeError(
            f"the dropout of the {header.options.backend!r} back end supports only a backward "
            f"pass under vmap; {USE_OUR_DROPOUT}"
        )

    def sample(index: int) -> Sequence[Tensor]:
        pairs = zip(tensors, in_dims, strict=True)
        return apply(header, [t if dim is None else t.select(dim, index) for t, dim in pairs])

    return tuple(map(torch.stack, zip(*map(sample, range(size)), strict=True)))


def legacy_vmap_rule(apply: Apply, header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`is_grads_batched` and `vectorize=True` know nothing of vmap rules, so apply it for them."""
    level = max(map(legacy_vmap.innermost_level, tensors))
    mapped = [legacy_vmap.unbatched(tensor, level) for tensor in tensors]
    size = next(len(tensor) for tensor in mapped if tensor is not None)
    in_dims = [None if tensor is None else 0 for tensor in mapped]
    plain = [t if samples is None else samples for t, samples in zip(tensors, mapped, strict=True)]
    results, _ = vmap_rule(apply, size, in_dims, header, plain)
    return tuple(legacy_vmap.batched(result, level) for result in results)
