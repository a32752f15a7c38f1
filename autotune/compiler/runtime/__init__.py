"""How autotune sits inside a running tinygrad: its compiles, its JITs and its caches. serve/ decides what to run."""
