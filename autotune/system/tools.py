"""The outside programs that autotune needs, and what to tell a user who lacks one."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.errors import AutotuneError

_PACKAGES = {  # for apt, for Homebrew, for conda-forge
    "redis-server": ("redis-server", "redis", "redis-server"),
    "clang": ("clang-19 && export CC=clang-19", "llvm@19", "clang=19"),
}
_FIRMWARE_HINT = (
    "; tinygrad's own PCI and USB drivers download the GPU's firmware from gitlab.com at first use. Allow that once, "
    "or copy ~/.cache/tinygrad/downloads/fw from a machine with the same GPU and tinygrad"
)
_LENT_VARIABLE = "AUTOTUNE_LENT_PATH"  # the folder that scripts/autotune put first on PATH
_appended = ""  # what extend_path added


def extend_path() -> None:
    """Let the programs that scripts/setup put in the virtual environment be found, after the user's own."""
    global _appended
    ours, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    if ours not in path.split(os.pathsep):
        _appended = f"{os.pathsep}{ours}"
        os.environ["PATH"] = path + _appended


def program_environment() -> dict[str, str]:
    """The environment for a user's program: ours, without what we added to PATH.

    The folder that scripts/autotune lends stays, so that `python` means the checkout's, unless the user has activated
    an environment. boot/sitecustomize.py takes it out in any other Python, and reads AUTOTUNE_CLANG.
    """
    environment = dict(os.environ)
    path = environment.get("PATH", os.defpath).removesuffix(_appended)
    users_path = path.removeprefix(environment[_LENT_VARIABLE] + os.pathsep) if _LENT_VARIABLE in environment else path
    if "VIRTUAL_ENV" in environment:
        environment.pop(_LENT_VARIABLE, None)
        path = users_path
    if (clang := shutil.which("clang")) and clang != shutil.which("clang", path=users_path):
        environment["AUTOTUNE_CLANG"] = clang  # records hold only for the compiler that they were tuned with
    return environment | {"PATH": path}


def locate(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Find a command's program. If the user's PATH lacks it, as with `python` on Debian, ours is searched."""
    name, *arguments = command
    return [name if shutil.which(name, path=environment["PATH"]) else shutil.which(name) or name, *arguments]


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
    if "urlopen error" in cause or "HTTP Error" in cause:
        hint = _FIRMWARE_HINT
    return f"{f'device {device}' if device else 'the default device'} does not open: {cause}{hint}"
