"""Workloads: a built-in model, any tinygrad program, or tensors. `capture` turns each into kernels."""
