"""Stand-ins for torch's and flash-attn's other entry points, and the patches for them."""
