"""The benchmark's workloads, and the commands that tune and run them."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
OUT = ROOT / "bench" / "out"
AUTOTUNE = str(Path(sys.executable).with_name("autotune"))
_LLAMA = (sys.executable, str(ROOT / "bench" / "llama_step.py"))
_MODEL = (sys.executable, str(ROOT / "examples" / "run_model.py"))


@dataclass(frozen=True)
class Workload:
    title: str
    tune: tuple[str, ...]  # for `autotune tune`
    other_size: tuple[str, ...]  # what a warm store holds
    program: tuple[str, ...]  # one step, in plain tinygrad


WORKLOADS = {
    "bert": Workload(
        "BERT-base", ("--model", "bert"), ("--model", "bert", "--seq-len", "64"), (*_MODEL, "bert", "--steps", "1")
    ),
    "resnet50": Workload(
        "ResNet-50",
        ("--model", "resnet50"),
        ("--model", "resnet50", "--batch-size", "2"),
        (*_MODEL, "resnet50", "--steps", "1"),
    ),
    "llama": Workload("Llama step", ("--", *_LLAMA, "1"), ("--", *_LLAMA, "2"), (*_LLAMA, "1")),
}


def environment(device: str, folder: Path, **settings: str) -> dict[str, str]:
    """Every cache and the store live in `folder`, so a new folder means that all are empty."""
    folder.mkdir(parents=True, exist_ok=True)
    inherited = {k: v for k, v in os.environ.items() if k not in ("BEAM", "JITBEAM", "AUTOTUNE_REDIS_URL")}
    caches = {"CACHEDB": str(folder / "cache.db"), "POCL_CACHE_DIR": str(folder / "pocl")}
    return inherited | caches | {"DEV": device, "AUTOTUNE_HOME": str(folder / "home")} | settings


def wall_time(command: Sequence[str], env: Mapping[str, str]) -> tuple[float, str]:
    """From launch to exit, with what it printed."""
    start = time.perf_counter()
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout
