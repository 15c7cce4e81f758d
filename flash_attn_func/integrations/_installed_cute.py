"""What takes the place of a function of a FlashAttention-4 that works.

Its releases differ in their parameters and in what a negative window side means, so a call is read
as the installed one reads it. What worked before the patch must still work after it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from .. import cute
from .._compat.bypass import warn_of_bypass
from .._compat.flash_attn.cute import REFUSED, ResolvedWindow
from .._distributed.exact.refusals import without_second_derivative
from .._distributed.exact.tangents import inexact_among
from .._tracing.dynamo_leaves import by_name


def in_place_of(interface: ModuleType, name: str) -> Callable[..., Any]:
    theirs, ours = getattr(interface, name), getattr(cute, name)
    defaults = {key: p.default for key, p in inspect.signature(theirs).parameters.items()}
    parameters, computed = tuple(defaults), set(inspect.signature(ours).parameters) - set(REFUSED)
    resolve = getattr(interface, "_resolve_causal_local_window", None)

    @functools.wraps(theirs)
    def attend(*args: Any, **kwargs: Any) -> Any:
        given = by_name(parameters, args, kwargs)
        if len(given) < len(args) + len(kwargs) or any(key not in defaults for key in given):
            return theirs(*args, **kwargs)  # for its TypeError
        lacking = [
            key for key, x in given.items() if key not in computed and x is not defaults[key]
        ]
        causal, window = given.get("causal", False), given.get("window_size", (None, None))
        if resolve is not None:
            causal, _, *window = resolve(causal, *window)
        left, right = window
        is_negative = (left is not None and left < 0) or (right is not None and right < 0)
        is_empty = left is not None and right is not None and left + right < 0
        if is_empty or (is_negative and resolve is None):
            lacking.append("window_size with a negative side")
        if lacking:
            warn_of_bypass(
                f"patch_flash_attn leaves a call with {lacking[0]} to FlashAttention-4, which has "
                "only first derivatives and no torch.func. flash_attn_func.flash_attn_func takes "
                "score_mod and mask_mod written in torch, and moves the diagonal by q_offset."
            )
            result = theirs(*args, **kwargs)
            if not is_dynamo_compiling():  # a compiled graph refuses a second pass by itself
                # Autograd cannot see its backward kernel, and would take that term for zero.
                advice = "call flash_attn_func.flash_attn_func"
                without_second_derivative("FlashAttention-4", [*inexact_among([result])], advice)
            return result
        given.update(causal=causal, window_size=ResolvedWindow(left, right))
        return ours(**{key: x for key, x in given.items() if key in computed})

    return attend
