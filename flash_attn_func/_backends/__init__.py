"""Back ends compute one pass on plain tensors, or say why they decline. See `selection`."""
