"""Each operation of `_program/operations.py` in Triton, with its operands as {0}, {1} and {2}."""

from __future__ import annotations

from ..._program import Kind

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
_OWN_UNARY = "expm1", "log10", "log1p", "atan", "tanh", "to_int"
_OWN_BINARY = "times", "power", "fmod", "floor_divide", "remainder", "shift_left", "shift_right"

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
    "not": "{0} ^ -1",
    "where": "tl.where({0}, {1}, {2})",
    "to_float": "{0}.to(tl.float32)",
}
_ON_BOOLS = {"not": "{0} == 0", "to_int": "{0}.to(tl.int64)"}


def spelling(op: str, first_operand: Kind) -> str:
    return _ON_BOOLS[op] if first_operand == "bool" and op in _ON_BOOLS else _SPELLINGS[op]
