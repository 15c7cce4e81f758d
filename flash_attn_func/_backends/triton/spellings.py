"""Each operation of `_mods/program/operations.py` in Triton. {0}, {1} and {2} are its operands."""

from __future__ import annotations

from ..._mods.program import Kind

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}
_IN_TRITON = "abs", "exp", "exp2", "log", "log2", "sin", "cos", "erf", "floor"
_OWN_UNARY = "expm1", "log10", "log1p", "atan", "tanh", "to_int", "round_to_bfloat16"
_OWN_BINARY = (
    *("times", "power", "fmod"),
    *("floor_divide", "remainder", "shift_left", "shift_right", "integer_power"),
)

_SPELLINGS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in _IN_TRITON},
    **{op: f"pointwise.{op}({{0}})" for op in _OWN_UNARY},
    **{op: f"pointwise.{op}({{0}}, {{1}})" for op in _OWN_BINARY},
    "negate": "{0} * -1",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "divide": "tl.div_rn({0}, {1})",  # with `/` and tl.sqrt, a whole result may fall just short
    "sqrt": "tl.sqrt_rn({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "round": "pointwise.round_to_even({0})",
    "detach": "{0}",
    "round_to_float32": "{0}",
    "round_to_float16": "{0}.to(tl.float16).to(tl.float32)",
    "not": "{0} ^ -1",
    "where": "tl.where({0}, {1}, {2})",
    "to_float": "{0}.to(tl.float32)",
    "to_double": "{0}.to(tl.float64)",
}
_BY_KIND: dict[Kind, dict[str, str]] = {
    "bool": {"not": "{0} == 0", "to_int": "{0}.to(tl.int64)"},
    "double": {
        "divide": "{0} / {1}",
        "sqrt": "tl.sqrt({0})",
        "expm1": "pointwise.expm1_of_double({0})",
        "tanh": "pointwise.tanh_of_double({0})",
    },
}
# Ours get their last digits by working in a wider type.
_ONLY_IN_FLOAT32 = "power", "fmod", "atan"


def spelling(op: str, first_operand: Kind) -> str:
    return _BY_KIND.get(first_operand, {}).get(op) or _SPELLINGS[op]


def is_spelled(op: str, kind: Kind) -> bool:
    return kind != "double" or op not in _ONLY_IN_FLOAT32
