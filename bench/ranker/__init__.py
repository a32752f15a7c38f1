"""Rebuilding a shipped ranker."""
