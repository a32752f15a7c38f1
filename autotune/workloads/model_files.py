"""What ONNX and GGUF files share."""

from __future__ import annotations

import os

from autotune.errors import UsageError


def require(path: str) -> None:
    if os.path.isfile(path):
        return
    if "://" in path:  # not repeated, since it may be signed
        raise UsageError("a model must be a local file, and this is a URL; download it first")
    raise UsageError(f"there is no file {path}")
