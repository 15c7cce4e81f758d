"""What torch's `context_parallel` has done to the tokens. It tells nobody, so we read its state.

While its block is open, `F.scaled_dot_product_attention` is a wrapper that holds the mesh.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

import torch.nn.functional as F

from .interception import torch_sdpa
from .lookup import Missing, disproof

_PACKAGE = "torch.distributed.tensor.experimental"
_MODULES = f"{_PACKAGE}._context_parallel._attention", f"{_PACKAGE}._attention"
_FLASH_OPERATOR = "aten._scaled_dot_product_flash_attention.default"
_FEATURE = "attention inside context_parallel"


def is_context_parallel() -> bool:
    """Dynamo traces this, and so guards on the wrapper."""
    sdpa = F.scaled_dot_product_attention
    return sdpa is not torch_sdpa and getattr(sdpa, "__module__", None) in _MODULES


def mesh_and_balancing() -> tuple[Any, bool]:
    """Of the open block: its mesh, and whether it dealt each rank a head and a tail."""
    wrapper = F.scaled_dot_product_attention
    try:
        mesh = inspect.getclosurevars(wrapper).nonlocals["device_mesh"]
        is_balanced = wrapper.__globals__["_cp_options"].enable_load_balance
    except (KeyError, AttributeError):
        Missing(wrapper.__module__, _FEATURE, has_changed=True)()
    if is_balanced and (changed := _changed_order(wrapper.__module__)) is not None:
        changed()
    return mesh, is_balanced


@cache
def _changed_order(module: str) -> Missing | None:
    def deals_head_and_tail() -> bool:
        balancer = sys.modules[module]._create_default_load_balancer(8, 2, "cpu")
        return balancer._generate_indices().tolist() == [[0, 1, 6, 7, 2, 3, 4, 5]]

    return disproof(f"{module}._create_default_load_balancer", _FEATURE, deals_head_and_tail)


def may_have_reordered_tokens() -> bool:
    """Whether a DTensor's shards of a sequence may be out of order. Besides its block, torch has a
    parallel style for modules, which takes any load balancer."""
    module: Any = next(filter(None, map(sys.modules.get, _MODULES)), None)
    if module is None or not module._cp_options.enable_load_balance:
        return False
    handlers = module.DTensor._op_dispatcher._custom_op_handlers
    has_styles = getattr(getattr(module, "_dispatch_mode", None), "name", "") == "MODULE_WRAPPER"
    return has_styles or _FLASH_OPERATOR in map(str, handlers)
