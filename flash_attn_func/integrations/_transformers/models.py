"""Follows each model that is built with, or switched to, our attention.

transformers accepts a registered name for every model, and has no hook for one being built.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from transformers import PreTrainedModel

from .._takeover.marking import set_marks
from .continuous_batching import allow_continuous_batching
from .own_attention import explain_closed_lists, watch_first_pass
from .positions import set_noting


@cache  # so that each method is wrapped once
def watch_models(name: str) -> None:
    _follow("get_correct_attn_implementation", partial(explain_closed_lists, name))
    _follow("post_init", partial(_take_over, name))
    _follow("set_attn_implementation", partial(_take_over, name))
    allow_continuous_batching(name)


def _follow(method_name: str, after: Callable[[PreTrainedModel], None]) -> None:
    method = getattr(PreTrainedModel, method_name, None)
    if method is None:
        return

    @wraps(method)
    def followed(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        result = method(model, *args, **kwargs)
        after(model)
        return result

    setattr(PreTrainedModel, method_name, followed)


def _take_over(name: str, model: PreTrainedModel) -> None:
    """A model is exact as a whole if any of its parts has chosen us."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    ours = [part for part in parts if part.config._attn_implementation == name]
    set_marks(model, bool(ours))
    watch_first_pass(model, ours)
    for part in parts:
        set_noting(part, part in ours)
