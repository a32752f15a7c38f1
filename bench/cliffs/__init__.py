"""Single operations under `autotune run`, beside PyTorch."""
