"""Devices with made-up clocks, behind a real worker. They show what a worker and a fleet can carry."""
