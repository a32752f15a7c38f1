"""Fuzzers for opts and for recipes. The tests run a few seeds of each; `python -m` runs thousands."""
