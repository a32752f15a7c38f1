"""Kinds that do only the work that a scatter, a gather, a scan or a sort needs."""
