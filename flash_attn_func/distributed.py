"""Attention over a sequence that is spread across the ranks of a process group."""

from ._api.merge import merge_attention
from ._api.sequence_parallel import gather_sequence, sequence_parallel_attn_func, shard_sequence

__all__ = ["gather_sequence", "merge_attention", "sequence_parallel_attn_func", "shard_sequence"]
