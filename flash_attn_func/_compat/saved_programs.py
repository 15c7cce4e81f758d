"""Decodes the operators that only `torch.export` programs from releases up to 0.2.0 call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.operators import LIBRARY
from .._problem import AUXILIARY, Header, Options, Problem, Slot
from .._tracing.graphs import intercept_transforms, run_or_record

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor? alibi_slopes, "
    "Tensor? q_segment_ids, Tensor? kv_segment_ids, Tensor? q_offsets, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? dropout_seeds, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, SymInt? q_offset, "
    "SymInt window_left, SymInt window_right, float? softmax_scale, float softcap, "
    "float dropout_p, bool kernel_dropout, bool deterministic, str? backend"
)
_TANGENTS = "Tensor? tq, Tensor? tk, Tensor? tv, Tensor? tmask, Tensor? tslopes"
_TAGS = (torch.Tag.pt2_compliant_tag,)
_OUTPUTS = ("out", "lse")
_GRADIENTS = ("q", "k", "v", "mask", "slopes")  # `needs` has a flag for each

# Each operator's arguments, and the names of the tensors that it returns. These never change.
_FIXED: dict[str, tuple[str, tuple[str, ...]]] = {
    "forward": (_CALL, _OUTPUTS),
    "dropout_forward": (f"bool return_dmask, {_CALL}", (*_OUTPUTS, "rng_state", "dmask")),
    "backward": (
        "Tensor out, Tensor lse, Tensor? rng_state, Tensor? dout, Tensor? dlse, "
        f"bool[] needs, {_CALL}",
        _GRADIENTS,
    ),
    "tangent": (f"Tensor out, Tensor lse, {_TANGENTS}, {_CALL}", _OUTPUTS),
    "curvature": (
        f"Tensor out, Tensor lse, Tensor? tout, Tensor? tlse, {_TANGENTS}, "
        f"Tensor? dout, Tensor? dlse, Tensor? tdout, Tensor? tdlse, bool[] needs, {_CALL}",
        _GRADIENTS,
    ),
}
# A tensor stacks its field's terms that are not zero. Each term has a bit for each field it has.
_STACKED: dict[str, tuple[str, tuple[str, ...]]] = {
    "higher_pushforward": (
        f"Tensor out, Tensor lse, {_TANGENTS}, int[] input_terms, {_CALL}",
        _OUTPUTS,
    ),
    "higher_pullback": (
        f"Tensor out, Tensor lse, {_TANGENTS}, int[] input_terms, "
        f"Tensor? dout, Tensor? dlse, int[] cotangent_terms, bool[] needs, {_CALL}",
        _GRADIENTS,
    ),
}

# What the arguments above stand for. Any other is the field of Options with its name.
_RENAMED_OPTIONS = {"softmax_scale": "scale"}
_SLOTS: dict[str, Slot] = {
    "q": Slot("inputs", 0, "q"),
    "k": Slot("inputs", 0, "k"),
    "v": Slot("inputs", 0, "v"),
    "attn_mask": Slot("inputs", 0, "mask"),
    "alibi_slopes": Slot("inputs", 0, "slopes"),
    "tq": Slot("inputs", 1, "q"),
    "tk": Slot("inputs", 1, "k"),
    "tv": Slot("inputs", 1, "v"),
    "tmask": Slot("inputs", 1, "mask"),
    "tslopes": Slot("inputs", 1, "slopes"),
    "dout": Slot("cotangents", 0, "out"),
    "dlse": Slot("cotangents", 0, "lse"),
    "tdout": Slot("cotangents", 1, "out"),
    "tdlse": Slot("cotangents", 1, "lse"),
    "q_segment_ids": Slot("layout", 0, "q_segments"),
    "kv_segment_ids": Slot("layout", 0, "kv_segments"),
    "q_offsets": Slot("layout", 0, "q_offsets"),
    "cu_seqlens_q": Slot("layout", 0, "cu_seqlens_q"),
    "cu_seqlens_k": Slot("layout", 0, "cu_seqlens_k"),
    "dropout_seeds": Slot("layout", 0, "seeds"),
    "out": Slot("saved", 0, "out"),
    "lse": Slot("saved", 0, "lse"),
    "tout": Slot("saved", 0, "out_tangent"),
    "tlse": Slot("saved", 0, "lse_tangent"),
    "rng_state": Slot("saved", 0, "rng_state"),
}


class _Decoder:
    """An operator with an argument for each operand. The names in its schema say what they are."""

    def __init__(self, name: str, parameters: str, returns: tuple[str, ...]) -> None:
        self._returns = returns
        names = [parameter.split()[-1] for parameter in parameters.split(", ")]
        # A slot, a field of Options, or a flag of its own.
        self._meanings = [_SLOTS.get(name) or _RENAMED_OPTIONS.get(name, name) for name in names]
        self._slots = [meaning for meaning in self._meanings if isinstance(meaning, Slot)]
        LIBRARY.define(
            f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(returns))})", tags=_TAGS
        )
        LIBRARY.impl(name, self._run, "CompositeImplicitAutograd")
        intercept_transforms(name, self._run)

    def _run(self, *arguments: Any) -> Sequence[Tensor | None]:
        """A gradient that is not needed is left undefined."""
        problem = self._problem(dict(zip(self._meanings, arguments, strict=True)))
        results = run_or_record(problem)
        for name in set(AUXILIARY).intersection(self._returns).difference(results):
            results[name] = problem.new_auxiliary(name)
        return tuple(map(results.get, self._returns))

    def _problem(self, values: dict[Any, Any]) -> Problem:
        options = Options(**{name: values[name] for name in Options._fields if name in values})
        results: tuple[str, ...] = (*_OUTPUTS, "dmask") if values.get("return_dmask") else _OUTPUTS
        if "needs" in values:
            flags = zip(self._returns, values["needs"], strict=True)
            results = tuple(name for name, is_needed in flags if is_needed)
        operands = {slot: values[slot] for slot in self._slots if values[slot] is not None}
        terms = 2 if _SLOTS["tq"] in values else 1
        if "input_terms" in values:
            terms = 1 + len(values["input_terms"])
            self._unstack(operands, "inputs", 1, values["input_terms"])
            self._unstack(operands, "cotangents", 0, values.get("cotangent_terms", ()))
        return Header(tuple(operands), terms, results, options).problem(operands.values())

    def _unstack(
        self, operands: dict[Slot, Tensor], part: str, first: int, bits: Sequence[int]
    ) -> None:
        stacks = [slot for slot in self._slots if (slot.part, slot.term) == (part, first)]
        for field, slot in enumerate(stacks):
            if slot in operands:
                terms = [term for term, has in enumerate(bits, first) if has >> field & 1]
                for term, tensor in zip(terms, operands.pop(slot).unbind(), strict=True):
                    operands[slot._replace(term=term)] = tensor


for _name, _schema in (_FIXED | _STACKED).items():
    _Decoder(_name, *_schema)
