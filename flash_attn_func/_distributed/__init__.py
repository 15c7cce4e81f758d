"""DTensor inputs, and the collectives of sequence parallelism."""
