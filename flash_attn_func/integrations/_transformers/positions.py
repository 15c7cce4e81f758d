"""Finds the texts of a flattened batch in the `position_ids` that a model's caller gave.

transformers does not show the positions to a mask function, and some models keep them from their
layers. So `forward` notes them for as long as it runs, and the texts reach the layers in the mask.
Positions that a model counts itself are never noted, and cost nothing.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from ..._backends.probe.isolation import is_capturing
from ..._compat.context_parallel import WholeSequence
from ..._torch_internals import is_vmapped, never_compiled
from ..._torch_internals.context_parallel import is_context_parallel
from ..._torch_internals.tracers import is_readable
from .._takeover.entering import own_code
from .._takeover.marking import Mark
from .mask_pattern import MaskFunction, packed

_MARK = "_notes_its_positions"
_TEXT_AND_THREE_AXES = 4  # the rows of a multimodal model's positions, as in Qwen2-VL


class _Call:
    """A call whose positions may be those of a flattened batch."""

    def __init__(self, config: Any, positions: Tensor, given: dict[str, Any]) -> None:
        self.model_types = config.model_type, getattr(config, "text_config", config).model_type
        self.positions, self.mask = positions, given.get("attention_mask")
        self.is_decoder = given.get("encoder_hidden_states") is not None
        self.is_flattened: bool | None = None  # until it is read
        self.packing: Tensor | None = None  # transformers' own texts, inside context_parallel


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: _Call | None = None


_thread = _Thread()


def flattened_texts(
    config: Any, is_causal: bool, shape: tuple[int, int, int], q_offset: int | Tensor
) -> Tensor | None:
    """(batch, queries): the text of each token, or None if the mask is to stay as it is.

    `shape` is the mask's (batch, queries, keys).
    """
    call = _thread.call
    if call is None or getattr(config, "model_type", None) not in call.model_types:
        return None
    positions, (batch, length_q, length_k) = call.positions, shape
    if positions.shape[1] != length_q or positions.shape[0] not in (1, batch):
        return None
    if is_causal:
        call.is_decoder = True  # so any other mask is for cross-attention
    elif call.is_decoder or call.mask is not None or length_q != length_k or batch != 1:
        return None
    if call.is_flattened is False or (not isinstance(q_offset, Tensor) and q_offset != 0):
        return None

    begins = positions == positions[:, :1]
    is_flattened = (begins | (positions == positions.roll(1, 1) + 1)).all(1, keepdim=True)
    is_flattened = is_flattened & ~begins.all(1, keepdim=True)  # constant positions mark nothing
    if call.mask is not None:
        is_flattened = is_flattened & call.mask.bool().all().to(positions.device)
    if isinstance(q_offset, Tensor):
        is_flattened = is_flattened & (q_offset == 0).to(positions.device)
    texts = (begins.cumsum(1) - 1) * is_flattened
    if call.is_flattened is None and is_readable(texts) and not is_capturing(texts.device):
        call.is_flattened = bool(texts.any())
    return None if call.is_flattened is False else texts.expand(batch, length_q)


def with_packing(function: MaskFunction, batch: int) -> MaskFunction:
    """Inside context_parallel, adds what transformers would have for the whole sequence."""
    call = _thread.call
    if call is None or call.packing is None:
        return function
    texts, call.packing = call.packing, None
    return packed(function, call.positions.expand(batch, -1), texts.expand(batch, -1))


def set_noting(model: PreTrainedModel, is_wanted: bool) -> None:
    vars(model).pop(_MARK, None)
    if is_wanted and _classes_that_take_positions(type(model)):
        vars(model)[_MARK] = _Mark(type(model))


def _classes_that_take_positions(kind: type[PreTrainedModel]) -> list[Any]:
    """A subclass may make the positions itself, or pass them on unnamed."""
    owners: list[Any] = [base for base in kind.__mro__ if "forward" in vars(base)]
    return [base for base in owners if "position_ids" in inspect.signature(base.forward).parameters]


def _wrap_forward(kind: type[PreTrainedModel]) -> None:
    _follow_transformers_packing()
    for owner in _classes_that_take_positions(kind):
        if not hasattr(owner.forward, _MARK):
            owner.forward = _noting(owner.forward, f"{owner.__name__}_forward")


_Mark = partial(Mark, _wrap_forward)  # pickles may hold this name


def _noting(method: Callable[..., Any], code_name: str) -> Callable[..., Any]:
    names = tuple(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer, call = _thread.call, None
        if getattr(self, _MARK, None) is not None:
            by_position = {name: args[i] for i, name in enumerate(names[: len(args)])}
            given = {**by_position, **kwargs}
            call = _call_of(self.config, _of_all_ranks(given) if is_context_parallel() else given)
        if call is None and outer is None:
            return method(self, *args, **kwargs)
        try:
            _thread.call = call
            return method(self, *args, **kwargs)
        finally:
            _thread.call = outer

    noting: Any = forward
    noting.__code__ = own_code(noting.__code__, code_name)
    setattr(noting, _MARK, True)
    return forward


@never_compiled
def _of_all_ranks(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("position_ids") is None:
        raise ValueError(
            "inside context_parallel the model needs position_ids, among the buffers, or each rank "
            "would count its tokens from 0; got None"
        )
    whole, mask = WholeSequence(), given.get("attention_mask")
    gathered = {"position_ids": whole.gather(given["position_ids"], -1)}
    if isinstance(mask, Tensor) and mask.dim() == 2:
        gathered["attention_mask"] = whole.gather(mask, -1)
    return given | gathered


def _call_of(config: Any, given: dict[str, Any]) -> _Call | None:
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if not isinstance(positions, Tensor) or given.get("cu_seq_lens_q") is not None:
        return None
    if positions.dim() == 3 and positions.shape[0] == _TEXT_AND_THREE_AXES:
        positions = positions[0]
    if positions.dim() != 2 or positions.shape[1] == 1:
        return None
    # As in transformers' flash path, a mask decides alone, unless it is a single row of ones.
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[:-1] == (1,)):
        return None
    return _Call(config, positions, given)


@cache
def _follow_transformers_packing() -> None:
    """With no mask and no cache it finds the texts itself. It branches on their number, which fails
    under vmap, and takes the two chunks of a rank in context_parallel for two texts."""
    find = masking_utils.find_packed_sequence_indices

    def find_in_any_sample(position_ids: Tensor) -> Tensor | None:
        is_ours = not torch.compiler.is_dynamo_compiling() and _thread.call is not None
        if not (is_ours and is_vmapped(position_ids)):
            return find(position_ids)
        return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(1)

    @wraps(find)
    def find_for_our_models(position_ids: Tensor) -> Tensor | None:
        if _thread.call is None or not is_context_parallel():
            return find_in_any_sample(position_ids)
        _thread.call.packing = find_in_any_sample(_thread.call.positions)
        return None

    masking_utils.find_packed_sequence_indices = find_for_our_models
