"""FlashAttention that works under every PyTorch transform."""

from . import distributed, reference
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
from ._kvcache import flash_attn_with_kvcache
from ._merge import merge_attention
from ._ops.flops import unmasked_flop_mapping
from ._patch import patch_flash_attn
from ._replace_sdpa import replace_sdpa
from ._sdpa import scaled_dot_product_attention

__version__ = "0.1.0"

__all__ = [
    "distributed",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge_attention",
    "patch_flash_attn",
    "reference",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "unmasked_flop_mapping",
    "use_backend",
]
