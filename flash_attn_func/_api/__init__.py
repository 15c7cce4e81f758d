"""Our own public functions."""
