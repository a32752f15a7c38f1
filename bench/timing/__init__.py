"""What the benchmarks share: starting programs with caches of their own, and timing them in turn."""
