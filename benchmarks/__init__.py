"""Benchmarks against peers. Run `make bench`, or `python -m benchmarks --help`."""
