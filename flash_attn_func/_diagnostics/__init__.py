"""The commands of `python -m flash_attn_func`. They need nothing but torch."""
