"""Counts from GPU kernels' machine code. They need no GPU."""
