"""Which tinygrad is installed, and whether we know its internals."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import sys
from pathlib import Path

from autotune.errors import AutotuneError

SUPPORTED = "0.14"
_INSTALL = f"pip install 'tinygrad=={SUPPORTED}.*'"
# Whatever turns a kernel and its opts into code. A git checkout differs from the wheel under one version number.
_CODEGEN_SOURCES = ("codegen/**/*.py", "renderer/*.py", "uop/*.py", "dtype.py")
_NEEDED_FILES = ("engine/worker.py", "codegen/opt/postrange.py", "uop/weak.py")


@functools.cache
def package_dir() -> Path:
    spec = importlib.util.find_spec("tinygrad")
    if spec is None or spec.origin is None:
        raise AutotuneError(f"tinygrad is not installed; run: {_INSTALL}")
    return Path(spec.origin).parent


def device_kinds() -> set[str]:
    return {path.stem.removeprefix("ops_").upper() for path in (package_dir() / "runtime").glob("ops_*.py")}


def installed() -> str:
    # The first dist-info on the path is what importlib.metadata would find, without its 30 ms of imports.
    for folder in sys.path:
        for info in Path(folder).glob("tinygrad-*.dist-info"):
            return info.name.removeprefix("tinygrad-").removesuffix(".dist-info")
    project = package_dir().parent / "pyproject.toml"
    if not project.is_file():
        return "of unknown version"
    import tomllib

    return str(tomllib.loads(project.read_text()).get("project", {}).get("version", "of unknown version"))


@functools.cache
def require_supported() -> str:
    root, version = package_dir(), installed()
    if version.split(".")[:2] != SUPPORTED.split(".") or not all((root / name).is_file() for name in _NEEDED_FILES):
        raise AutotuneError(f"tinygrad {version} is not supported: autotune needs release {SUPPORTED}; run: {_INSTALL}")
    return version


@functools.cache
def build() -> str:
    """The version and a hash of the code generator, as in `0.14.0+1a2b3c4d`."""
    version, sources = require_supported(), hashlib.sha256()
    for pattern in _CODEGEN_SOURCES:
        for path in sorted(package_dir().glob(pattern)):
            sources.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{version}+{sources.hexdigest()[:8]}"
