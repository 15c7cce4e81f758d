"""Gathers the evidence about a GPU in one run of fixed length. docs/checking.md describes it."""
