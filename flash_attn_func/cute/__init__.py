"""FlashAttention-4's `flash_attn.cute`, in its own argument order, on any device.

These only tune its kernels, and have no effect: `num_splits`, `pack_gqa`, `min_seqlen_k`,
`scheduler_metadata`, `seqlen_k_per_split`, `disable_scheduler_metadata`, `config` and the two
`gather_bwd_` arguments. `aux_tensors` and `aux_scalars` serve only its score functions.

These raise NotImplementedError, which says what to call instead: `score_mod`, `score_mod_bwd` and
`mask_mod`, which are CuTe code, and `block_sparse_tensors`, `block_sparse_tensors_bwd`,
`gather_kv_indices` and `scales`.
"""

from .interface import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
