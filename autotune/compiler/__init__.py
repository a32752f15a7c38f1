"""The only package that knows tinygrad's internals. Importing it, or `version` or `devices`, loads no tinygrad."""
