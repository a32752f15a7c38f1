"""Benchmarks, and the command that rebuilds the shipped ranker. Run them from the repository root with `python -m`.

Each module or folder here is one command, but for the three that they share: workloads/, timing/ and simulated/.
"""
