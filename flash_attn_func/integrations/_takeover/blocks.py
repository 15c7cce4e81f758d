"""The blocks, which hold for one thread."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..._functions.sdpa_subclasses import warn_of_nested
from ..._settings import Block, Interception, Settings, this_thread
from ..._torch_internals.interception import Override, without_function_modes
from .fast_path import has_nested_query
from .modes import ExactLayers, OurSdpa

_torch_fastpath_enabled = torch.backends.mha.get_fastpath_enabled


class SdpaBlock(Block):
    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=outer.backend, sdpa=_SDPA, layers=outer.layers)


class ExactBlock(Block):
    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=outer.backend, sdpa=outer.sdpa, layers=_LAYERS)


def _call_multi_head_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    settings = this_thread.settings
    if not has_nested_query(args, kwargs) or (settings.sdpa is None and settings.layers is None):
        return nn.Module.__call__(module, *args, **kwargs)
    if settings.sdpa is not None:
        warn_of_nested()
    with without_function_modes():
        return nn.Module.__call__(module, *args, **kwargs)


def _fastpath_enabled() -> bool:
    """Any mode turns the fast path off, but Dynamo overlooks that."""
    if torch.jit.is_scripting():
        return True
    return _torch_fastpath_enabled() and not torch.compiler.is_dynamo_compiling()


# In a thread that is in no block, the overrides give the originals' results.
_NESTED_INPUT = Override(nn.MultiheadAttention, "__call__", lambda _: _call_multi_head_attention)
_FAST_PATH = Override(torch.backends.mha, "get_fastpath_enabled", lambda _: _fastpath_enabled)
_SDPA = Interception(OurSdpa, (_NESTED_INPUT, _FAST_PATH))
_LAYERS = Interception(ExactLayers, (_NESTED_INPUT,))
