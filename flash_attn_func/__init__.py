"""FlashAttention that works under every PyTorch transform."""

from . import reference
from ._explain import explain
from ._forcing import use_backend
from ._interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._ops.flops import unmasked_flop_mapping

__version__ = "0.1.0"

__all__ = [
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "reference",
    "unmasked_flop_mapping",
    "use_backend",
]
