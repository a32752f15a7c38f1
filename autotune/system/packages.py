"""What to tell a user of the smallest install, which only serves files, when a job needs more."""

from __future__ import annotations

_LEFT_OUT = {"redis", "rq", "prometheus_client", "rich", "numpy", "safetensors", "yaml", "lightgbm", "psutil"}


def is_left_out(error: ModuleNotFoundError) -> bool:
    return str(error.name).partition(".")[0] in _LEFT_OUT


def missing_package(module: str) -> str:
    return (
        f"the Python package {module.partition('.')[0]} is not installed, and without it autotune only serves exported "
        "files; install autotune again, without --no-deps"
    )
