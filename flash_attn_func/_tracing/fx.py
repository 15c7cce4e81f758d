"""Keeps a public function whole in a torch.fx graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Proxy


def record_if_proxied(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    values: Iterable[object],
    *,
    is_plain_torch: bool = False,
) -> Any:
    """If any of `values` is a Proxy, the call as one node of its graph. Otherwise None.

    nnScaler records the calls that it finds by itself, and traces into any other. That serves only
    a function that is plain torch inside.
    """
    if torch.compiler.is_dynamo_compiling():  # which sees no Proxy, and not every `__class__`
        return None
    for value in values:
        if not issubclass(value.__class__, Proxy):
            continue
        if isinstance(value, Proxy):  # which nnScaler patches, to answer for the proxy's value
            if any(callable(x) and not isinstance(x, Proxy) for x in (*args, *kwargs.values())):
                raise TypeError(
                    "a torch.fx graph cannot hold score_mod or mask_mod; use torch.export or "
                    "torch.compile, or make the calling module a leaf"
                )
            return value.tracer.create_proxy("call_function", function, args, kwargs)
        if not is_plain_torch:
            raise TypeError(
                f"nnScaler cannot trace into {function.__name__}. It takes the functions that "
                "flash_attn_func.integrations.nnscaler.register() names: call that first, and call "
                "them through the package, as in flash_attn_func.flash_attn_func(...)"
            )
    return None
