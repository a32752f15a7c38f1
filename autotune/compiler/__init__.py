"""The only package that knows tinygrad's internals. Its `version` and `device.devices` load no tinygrad."""
