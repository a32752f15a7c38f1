"""Starting a program from the checkout, with a store and caches of its own."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]
OUT = ROOT / "bench" / "out"
AUTOTUNE = (sys.executable, "-m", "autotune")


def environment(device: str, folder: Path, **settings: str) -> dict[str, str]:
    """Every cache and the store live in `folder`, so a new folder means that all are empty."""
    folder.mkdir(parents=True, exist_ok=True)
    inherited = {k: v for k, v in os.environ.items() if k not in ("BEAM", "JITBEAM", "AUTOTUNE_REDIS_URL")}
    caches = {"CACHEDB": str(folder / "cache.db"), "POCL_CACHE_DIR": str(folder / "pocl")}
    caches |= {"CUDA_CACHE_PATH": str(folder / "cuda")}
    return inherited | caches | {"DEV": device, "AUTOTUNE_HOME": str(folder / "home")} | settings


def wall_time(command: Sequence[str], env: Mapping[str, str]) -> tuple[float, str]:
    """From launch to exit, with what it printed."""
    start = time.perf_counter()
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout
