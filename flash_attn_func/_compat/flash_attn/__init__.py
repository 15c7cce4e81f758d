"""What flash-attn and FlashAttention-3 have besides the six attention functions."""
