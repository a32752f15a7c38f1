"""Propose what to try next for a kernel, from its trials so far. strategies.py lists the ways."""
