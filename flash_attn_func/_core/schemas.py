"""The operators' schemas. Saved `torch.export` programs name them, so each stays loadable.

The first and second derivatives of the first release's operands have an operator each, whose
arguments read well in a graph. Every other pass goes to `any_pass`, which takes any operands.
"""

from __future__ import annotations

from typing import get_type_hints

from .._problem import Options, Slot

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor? alibi_slopes, "
    "Tensor? q_segment_ids, Tensor? kv_segment_ids, Tensor? q_offsets, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? dropout_seeds, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, SymInt? q_offset, "
    "SymInt window_left, SymInt window_right, float? softmax_scale, float softcap, "
    "float dropout_p, bool kernel_dropout, bool deterministic, str? backend"
)
_TANGENTS = "Tensor? tq, Tensor? tk, Tensor? tv, Tensor? tmask, Tensor? tslopes"
_OUTPUTS = ("out", "lse")
_GRADIENTS = ("q", "k", "v", "mask", "slopes")  # `needs` has a flag for each

# Each operator's arguments, and the names of the tensors that it returns. These never change.
FIXED: dict[str, tuple[str, tuple[str, ...]]] = {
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
# Only programs saved by 0.1.0 call these. A tensor stacks its field's terms that are not zero, and
# each term has a bit for each field that it has.
STACKED: dict[str, tuple[str, tuple[str, ...]]] = {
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
RENAMED_OPTIONS = {"softmax_scale": "scale"}
SLOTS: dict[str, Slot] = {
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

_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    tuple[float, ...]: "float[]",
    tuple[int, ...]: "SymInt[]",
}
_OPTIONS = ", ".join(
    f"{_SCHEMA_TYPES[hint]} {name}={Options._field_defaults[name]}".replace("()", "[]")
    for name, hint in get_type_hints(Options).items()
)
# `slots` names the operands, as in "inputs.0.q inputs.1.q", and `results` what is returned.
ANY_PASS = f"(Tensor[] operands, str slots, int terms, str results, {_OPTIONS}) -> Tensor[]"
