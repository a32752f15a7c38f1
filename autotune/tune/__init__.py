"""Find the fastest candidate of a kernel: what can be tried, what to try next, and how to check and time it."""
