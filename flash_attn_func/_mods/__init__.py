"""Score and mask functions: `callables` records them, and `program` is the record."""
