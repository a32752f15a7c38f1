"""The outside programs that autotune needs, and what to tell a user who lacks one."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from autotune.errors import AutotuneError

_PACKAGES = {  # for apt, for Homebrew, for conda-forge
    "redis-server": ("redis-server", "redis", "redis-server"),
    "clang": ("clang-19 && export CC=clang-19", "llvm@19", "clang=19"),
}


def extend_path() -> None:
    """Let the programs that scripts/setup put in the virtual environment be found, after the user's own."""
    ours, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    if ours not in path.split(os.pathsep):
        os.environ["PATH"] = f"{path}{os.pathsep}{ours}"


def install_hint(program: str) -> str:
    apt, brew, conda = _PACKAGES[program]
    if shutil.which("apt-get"):
        return f"install it with: sudo apt-get install {apt}"
    if sys.platform == "darwin":
        return f"install it with: brew install {brew}"
    return f"install it with: conda install -c conda-forge {conda}"


def require(program: str) -> str:
    name = os.environ.get("CC", program) if program == "clang" else program
    if found := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent):
        return found
    raise AutotuneError(f"{name} was not found; {install_hint(program)}")


def explain_device_error(device: str | None, cause: str) -> str:
    if device in (None, "CPU"):
        require("clang")
    hint = "; install an OpenCL driver, such as: sudo apt-get install pocl-opencl-icd" if device == "CL" else ""
    return f"{f'device {device}' if device else 'the default device'} does not open: {cause}{hint}"
