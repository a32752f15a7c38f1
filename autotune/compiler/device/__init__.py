"""An open device: its name, its target, and launching programs on it."""
