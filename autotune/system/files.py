"""Write a file so that a reader, or a crash, never finds half of it."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, data: bytes, make_folder: bool = False) -> None:
    if make_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device must not be replaced
        return
    real = path.resolve()
    draft = real.with_name(f".{secrets.token_hex(6)}.draft")
    try:
        draft.touch(0o600 if real.exists() else 0o666)
        draft.write_bytes(data)
        with contextlib.suppress(OSError):  # a file that it replaces may have been private
            shutil.copymode(real, draft)
        os.replace(draft, real)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
