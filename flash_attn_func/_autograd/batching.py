"""The vmap rule of every pass: fold the mapped axis into the batch and make one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._problem import Problem, Tensors, present
from .flat import INPUTS_START, MASK, Header

Mapped = tuple[Tensors, tuple[int | None, ...]]


def vmap_rule(
    run: Callable[[Problem], Tensors],
    size: int,
    in_dims: Sequence[int | None],
    header: Header,
    tensors: Tensors,
) -> Mapped:
    rule = _loop if header.options.kernel_dropout else _fold
    results = rule(run, size, in_dims, header, tensors)
    if not header.needs and len(results) == 4:  # rng_state and an empty S_dmask have no batch
        return results, (0, 0, None, 0 if header.return_dmask else None)
    return results, tuple(None if result is None else 0 for result in results)


def _mapped_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _fold(
    run: Callable[[Problem], Tensors],
    size: int,
    in_dims: Sequence[int | None],
    header: Header,
    tensors: Tensors,
) -> Tensors:
    masks = header.mask_positions()
    mask = tensors[masks[0]]
    mask_is_shared = all(in_dims[i] is None for i in masks) and not (
        header.needs and header.needs[MASK]
    )
    # Row b reads mask[b // (B // Bm)]. With the mapped axis innermost that still holds after
    # folding, so a shared mask is never copied.
    innermost = mask is not None and mask_is_shared and mask.shape[0] != 1

    folded: list[Any] = list(tensors)
    for i, (tensor, dim) in enumerate(zip(tensors, in_dims, strict=True)):
        if tensor is not None and not (mask_is_shared and i in masks):
            tensor = _mapped_first(tensor, dim, size)
            folded[i] = (tensor.transpose(0, 1) if innermost else tensor).flatten(0, 1)

    def batch_of(position: int) -> int:
        return _mapped_first(present(tensors[position]), in_dims[position], size).shape[1]

    def unfold(position: int, result: Tensor | None) -> Tensor | None:
        if result is None or result.dim() == 1:
            return result
        batch = batch_of(masks[0] if header.needs and position == MASK else INPUTS_START)
        if innermost:
            return result.unflatten(0, (batch, size)).transpose(0, 1)
        return result.unflatten(0, (size, batch))

    return tuple(unfold(*item) for item in enumerate(run(header.problem(folded))))


def _loop(
    run: Callable[[Problem], Tensors],
    size: int,
    in_dims: Sequence[int | None],
    header: Header,
    tensors: Tensors,
) -> Tensors:
    """A vendor kernel's dropout mask depends on the batch index, which folding would change."""
    if not header.needs and header.cotangents_start == len(tensors):
        raise RuntimeError(
            f"the dropout of the {header.options.backend!r} back end supports only a backward "
            "pass under vmap; make the attention call under use_backend('triton') or "
            "use_backend('tiled')"
        )

    def sample(index: int) -> Tensors:
        pairs = zip(tensors, in_dims, strict=True)
        values = [t if t is None or dim is None else t.select(dim, index) for t, dim in pairs]
        return run(header.problem(values))

    columns: Any = zip(*map(sample, range(size)), strict=True)
    return tuple(None if column[0] is None else torch.stack(column) for column in columns)
