"""Keeps a public function whole in a torch.fx graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Proxy


def record_if_proxied(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    values: Iterable[object],
) -> Any:
    """If any of `values` is a Proxy, the call as one node of its graph. Otherwise None."""
    for value in values:
        if isinstance(value, Proxy):
            if any(callable(x) and not isinstance(x, Proxy) for x in (*args, *kwargs.values())):
                raise TypeError(
                    "a torch.fx graph cannot hold score_mod or mask_mod; use torch.export or "
                    "torch.compile, or make the calling module a leaf"
                )
            return value.tracer.create_proxy("call_function", function, args, kwargs)
    return None
