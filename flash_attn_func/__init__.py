"""FlashAttention that works under every PyTorch transform."""

from . import distributed, reference
from ._distributed.merge import merge_attention
from ._drop_in.kvcache import flash_attn_with_kvcache
from ._drop_in.patch import patch_flash_attn
from ._drop_in.replace_sdpa import replace_sdpa
from ._drop_in.sdpa import scaled_dot_product_attention
from ._interface.explain import explain
from ._interface.forcing import use_backend
from ._interface.functions import (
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
