"""DTensor inputs, the collectives of sequence parallelism, and merging partial results."""
