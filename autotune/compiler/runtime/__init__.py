"""Apply records to a user's program, a saved JIT or tinygrad's own cache."""
