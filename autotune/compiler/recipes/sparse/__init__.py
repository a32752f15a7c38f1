"""Kinds that do only the work that a scatter, a gather, a scan, a sort or a copy needs."""
