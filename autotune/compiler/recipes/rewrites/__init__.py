"""Recipes that cut a kernel into parts, on any device."""
