"""Between padded batches and packed tokens, as `flash_attn.bert_padding`, in plain torch ops.

These work under every transform, as long as `vmap` does not map the mask: the number of tokens
would then vary.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._interface.scalars import LONGEST, as_size, describe
from ._interface.tensors import as_integers
from ._torch_internals import is_vmapped
from ._torch_internals.tracers import is_jit_tracing, is_tracing
from ._tracing.indices import checked_indices

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`, for 1-D indices.

    The gradients of repeated indices add, where in flash-attn one of them wins.

    Example:
        >>> index_first_axis(torch.tensor([5, 6, 7]), torch.tensor([2, 0]))
        tensor([7, 5])
    """
    return input.index_select(0, _as_indices(indices, input))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`(input[indices], input)`.

    Example:
        >>> index_first_axis_residual(torch.tensor([5, 6, 7]), torch.tensor([2]))
        (tensor([7]), tensor([5, 6, 7]))
    """
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the rows that `indices` names.

    Example:
        >>> index_put_first_axis(torch.tensor([7, 5]), torch.tensor([2, 0]), 4)
        tensor([5, 0, 7, 0])
    """
    indices = _as_indices(indices, values)
    if values.shape[:1] != indices.shape:
        raise ValueError(
            f"indices must name one row for each of {describe(values)}, got {len(indices)}"
        )
    zeros = values.new_zeros(as_size("first_axis_dim", first_axis_dim), *values.shape[1:])
    return zeros.index_put((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: (total, ...) to (batch, seqlen, ...), with zeros for the padding.

    Example:
        >>> pad_input(torch.tensor([5, 6, 7]), torch.tensor([0, 1, 2]), batch=2, seqlen=2).tolist()
        [[5, 6], [7, 0]]
    """
    batch, seqlen = as_size("batch", batch), as_size("seqlen", seqlen)
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.reshape(batch, seqlen, *padded.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Lay the tokens of a padded batch end to end.

    Args:
        hidden_states: (batch, seqlen, ...).
        attention_mask: (batch, seqlen), non-zero for a token.
        unused_mask: (batch, seqlen), non-zero for a slot to keep that holds no token.

    Returns:
        The kept slots (total, ...), their indices in the flattened batch, cu_seqlens, the longest
        length, and the number of tokens in each row. Under `torch.jit.trace` the longest length is
        a 0-d tensor, like any size there.

    Example:
        >>> from flash_attn_func import flash_attn_varlen_qkvpacked_func
        >>> qkv, mask = torch.randn(2, 3, 3, 4, 8), torch.tensor([[1, 1, 1], [1, 0, 0]])
        >>> tokens, indices, cu_seqlens, longest, _ = unpad_input(qkv, mask)
        >>> out = flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, longest)
        >>> pad_input(out, indices, *mask.shape).shape
        torch.Size([2, 3, 4, 8])
    """
    kept = used = _checked_mask("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = used | (_checked_mask("unused_mask", unused_mask, hidden_states) != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that hold several sequences, without its last result.

    Each row of `attention_mask_in_length` lists the lengths of that row's sequences, then zeros.

    Example:
        >>> x, lengths = torch.randn(2, 4, 8), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
        >>> tokens, _, cu_seqlens, longest = unpad_input_for_concatenated_sequences(x, lengths)
        >>> cu_seqlens.tolist(), longest
        ([0, 1, 3, 7], 4)
    """
    name = "attention_mask_in_length"
    lengths = _checked_mask(name, attention_mask_in_length, hidden_states)
    lengths, seqlen = as_integers(name, lengths, lengths.device), lengths.shape[1]
    totals = lengths.sum(1, keepdim=True)
    if is_tracing():  # a graph keeps these checks, but no branch on values
        lengths = checked_indices(lengths, LONGEST, name)
        totals = seqlen - checked_indices(seqlen - totals, LONGEST, f"the room left by {name}")
    elif ((lengths < 0) | (totals > seqlen)).any():
        raise ValueError(
            f"each row of {name} must hold lengths that fit in {seqlen}, got {lengths}"
        )
    kept = torch.arange(seqlen, device=lengths.device) < totals
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _packed(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = F.pad(lengths, (1, 0))
    largest = lengths.max()
    longest = as_size("the longest length", largest if is_jit_tracing() else largest.item())
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return padded.flatten(0, 1).index_select(0, indices), indices, offsets, longest


def _as_indices(indices: Tensor, tensor: Tensor) -> Tensor:
    indices = as_integers("indices", indices, tensor.device)
    if indices.dim() != 1:
        raise ValueError(f"indices must be 1-D, got shape {tuple(indices.shape)}")
    return indices


def _checked_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    shape = tuple(hidden_states.shape[:2])
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape != shape:
        raise ValueError(f"{name} must have shape (batch, seqlen) = {shape}, got {describe(mask)}")
    if not torch.compiler.is_compiling() and is_vmapped(mask):
        raise ValueError(
            f"{name} cannot be mapped by vmap, as the number of tokens would vary; keep the batch "
            "padded and pass q_segment_ids=attention_mask.long() - 1 to flash_attn_func"
        )
    return mask.to(hidden_states.device)
