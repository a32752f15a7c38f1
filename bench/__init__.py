"""Benchmarks, and the command that rebuilds the shipped ranker. Run them from the repository root with `python -m`."""
