"""The torch functions that `score_mod` and `mask_mod` may call, and the dtypes of their results."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

# (what, which, dtype): a "step", a captured "tensor", or an "int" or "float" of the recording, by
# position; a "row" of a captured tensor, by both positions; a "constant" itself; a "literal"
# index; or an "empty" tensor.
# A "float" that a captured tensor holds has that tensor's reference for a position.
Reference = tuple[str, Any, torch.dtype | None]
# (name, dtype of the result, arguments, keyword arguments)
Step = tuple[str, torch.dtype, tuple[Reference, ...], tuple[tuple[str, Reference], ...]]

# By the dtype of their result: that of the promoted operands; the same, but floating; bool; and
# that of the first operand, or the one that they are given.
PROMOTED = (
    "add", "sub", "rsub", "mul", "neg", "positive", "abs", "sign", "square", "pow", "rpow",
    "floor_divide", "rfloordiv", "remainder", "rmod", "fmod", "minimum", "maximum", "min", "max",
    "clamp", "clamp_min", "clamp_max", "where", "tensor_where", "lerp", "floor", "ceil", "trunc",
    "round", "frac", "relu", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
    "bitwise_left_shift", "bitwise_right_shift", "rlshift", "rrshift",
)  # fmt: skip
FLOATING = (
    "div", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10",
    "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh",
    "acosh", "atanh", "erf", "sigmoid", "log_sigmoid", "softplus", "silu", "gelu", "elu",
    "leaky_relu", "hardtanh", "logaddexp", "hypot",
)  # fmt: skip
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
PREDICATES = (
    "logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite",
)  # fmt: skip
LIKE_THE_FIRST = (
    "clone", "contiguous", "detach", "masked_fill", "zeros_like", "ones_like", "full_like",
    "new_zeros", "new_ones", "new_full", "new_tensor",
)  # fmt: skip
_CASTS = {
    "bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16,
    "int": torch.int32, "long": torch.int64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "float": torch.float32, "double": torch.float64,
}  # fmt: skip
CONVERSIONS_TO_OTHER = ("to", "type_as")
CONVERSIONS = (*_CASTS, *CONVERSIONS_TO_OTHER, "type", "as_tensor")
KNOWN = frozenset(PROMOTED + FLOATING + COMPARISONS + PREDICATES + LIKE_THE_FIRST + CONVERSIONS)

# What a placeholder answers by itself.
QUESTIONS = frozenset(
    {"dtype", "shape", "ndim", "dim", "size", "numel", "len", "is_floating_point", "repr", "format"}
)
MAY_RETURN_SELF = (*CONVERSIONS, "contiguous", "positive")
TAKE_INPLACE = ("relu", "leaky_relu", "elu", "silu", "hardtanh")  # as their last argument
RANDOM = ("rand", "randn", "randint")
IDLE_KEYWORDS = ("dtype", "device", "inplace", "memory_format")
_OPERATOR_TYPES = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)
_ATTRIBUTES = {"aten.numpy_T": "T", "aten.mT": "mT"}  # as Dynamo 2.16 passes them
_BRANCHES = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero")

_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div", "pow": "pow",
    "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
_ALIASES = {
    **{f"__{operator}__": name for operator, name in _OPERATORS.items()},
    **{f"__i{operator}__": f"{name}_" for operator, name in _OPERATORS.items()},
    **{f"__r{operator}__": _OPERATORS[operator] for operator in ("add", "mul", "and", "or", "xor")},
    **{f"__{name}__": name for name in ("rsub", "rdiv", "rpow", "rfloordiv", "rmod", "rlshift")},
    **{f"__{name}__": name for name in ("rrshift", "neg", "abs", "getitem", "repr", "format")},
    **{f"__{name}__": name for name in ("len", "matmul", "rmatmul", *COMPARISONS)},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"special_{name}": name for name in ("exp2", "expm1", "log1p", "erf", "round")},
    "__rtruediv__": "rdiv", "__invert__": "bitwise_not", "__pos__": "positive",
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg",
    "absolute": "abs", "sgn": "sign", "clip": "clamp", "fix": "trunc", "special_expit": "sigmoid",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne",
}  # fmt: skip


def refusal(what: str) -> ValueError:
    """Not a TypeError, which a tensor's operators would swallow."""
    return ValueError(f"score_mod and mask_mod cannot use {what}")


def is_refusal(error: ValueError) -> bool:
    """Of an operation, or of a count that is beyond our limits."""
    return str(error).startswith("score_mod and mask_mod ")


def name_of(func: Any) -> str:
    """One name for a function, its method and its operator. An in-place one ends in "_".

    Dynamo runs this rather than trace it.
    """
    if isinstance(func, _OPERATOR_TYPES):  # whose last name says nothing of what it computes
        return _ATTRIBUTES.get(str(func), f"torch.ops.{func}")
    name: str = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        name = func.__self__.__name__
    if getattr(func, "__module__", None) == "_operator":  # as Dynamo passes them
        name = f"__{name.removesuffix('_')}__"
    if name == "where" and func is not torch.where:
        return "tensor_where"
    if name.endswith("_") and not name.endswith("__"):
        return _ALIASES.get(name[:-1], name[:-1]) + "_"
    return _ALIASES.get(name, name)


def require_known(name: str) -> None:
    if name in _BRANCHES:
        raise refusal(
            f"the value of a tensor ({name}), as `if`, `and`, `min` or a list index does; "
            "use torch.where, &, torch.minimum or a captured tensor"
        )
    if name.removesuffix("_") not in KNOWN:
        raise refusal(f"the operation {name}")


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name == "__setitem__" or "out" in kwargs or kwargs.get("inplace", False)


def selects_everything(index: object) -> bool:
    if isinstance(index, slice):
        return index.start is None and index.stop is None and index.step is None
    return index is Ellipsis


def common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """`torch.promote_types`, which torch 2.6 would export as a node that it cannot load."""
    if a is b or b is torch.bool:
        return a
    if a is torch.bool or a.is_floating_point != b.is_floating_point:
        return a if a.is_floating_point else b
    if a.itemsize != b.itemsize:
        return a if a.itemsize > b.itemsize else b
    return torch.float32 if a.is_floating_point else torch.int16 if a.itemsize == 1 else torch.int64


def promoted(
    tensors: Sequence[torch.dtype], has_int: bool, has_float: bool, default_dtype: torch.dtype
) -> torch.dtype:
    """A Python number counts only if no tensor is of its kind."""
    dtype = torch.bool
    for other in tensors:
        dtype = common_dtype(dtype, other)
    if has_float and not dtype.is_floating_point:
        return default_dtype
    return torch.int64 if has_int and dtype is torch.bool else dtype


def result_dtype(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    values = [*args, *kwargs.values()]
    dtypes = [value.dtype for value in values if isinstance(value, Tensor)]
    if name in COMPARISONS or name in PREDICATES:
        return torch.bool
    if name in _CASTS:
        return _CASTS[name]
    if name in LIKE_THE_FIRST or name in CONVERSIONS:
        given = [value for value in values if isinstance(value, torch.dtype)]
        if name == "type" and not given:
            raise refusal("type() without a dtype")
        return given[0] if given else dtypes[-1 if name in CONVERSIONS else 0]
    rounds = name == "div" and kwargs.get("rounding_mode") is not None
    numbers = [x for x in values if not (x is None or isinstance(x, (Tensor, bool, str)))]
    has_float = not all(isinstance(x, (Integral, torch.SymInt)) for x in numbers)
    is_floating = has_float or (name in FLOATING and not rounds)
    return promoted(dtypes, len(numbers) > 0, is_floating, torch.get_default_dtype())
