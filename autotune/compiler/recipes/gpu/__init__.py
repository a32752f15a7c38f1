"""Recipes that write a whole kernel as UOps, for any device with workgroups."""
