"""Kernels in C for the CPU, whose loops a generator writes around tinygrad's expressions."""
