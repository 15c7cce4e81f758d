"""FlashAttention that works under every PyTorch transform."""

from . import distributed, reference
from ._api.checkpointing import checkpoint_operators
from ._api.explain import explain
from ._api.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._api.merge import merge_attention
from ._api.use_backend import use_backend
from ._api.weights import attention_weights
from ._compat import saved_programs as _saved_programs  # noqa: F401 (defines their operators)
from ._compat.flash_attn.kvcache import flash_attn_with_kvcache
from ._compat.flex.attention import flex_attention
from ._compat.sdpa.attention import scaled_dot_product_attention
from ._derivative_check import check_derivatives
from ._tracing.flops import unmasked_flop_mapping
from .integrations._patch_flash_attn import patch_flash_attn
from .integrations._takeover import exact_derivatives, replace_sdpa

__version__ = "0.3.0"

__all__ = [
    "attention_weights",
    "check_derivatives",
    "checkpoint_operators",
    "distributed",
    "exact_derivatives",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "merge_attention",
    "patch_flash_attn",
    "reference",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "unmasked_flop_mapping",
    "use_backend",
]
