"""Records at work in a user's program, a saved JIT or tinygrad's own cache."""
