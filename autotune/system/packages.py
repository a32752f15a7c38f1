"""What to tell a user when a job needs a package that their install left out."""

from __future__ import annotations

import shlex
import sys

_LEFT_OUT = {"redis", "rq", "prometheus_client", "rich", "numpy", "safetensors", "yaml", "psutil"}


def is_left_out(error: ModuleNotFoundError) -> bool:
    return str(error.name).partition(".")[0] in _LEFT_OUT


def missing_package(module: str) -> str:
    return (
        f"the Python package {module.partition('.')[0]} is not installed, and without it autotune only serves exported "
        "files; install autotune again, without --no-deps"
    )


def missing_extra(job: str, package: str, extra: str) -> str:
    """The command names this Python, since the `pip` on the user's PATH may belong to another."""
    command = shlex.join([sys.executable, "-m", "pip", "install", package])
    return f"{job} needs {package}, which only autotune's extra `{extra}` installs; run: {command}"
