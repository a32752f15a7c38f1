"""Compile, check and time candidates. Whatever may hang or crash runs in a child process."""
