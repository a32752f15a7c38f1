"""The benchmark's workloads, and the commands that tune and run them."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.workloads.models import ModelSpec

ROOT = Path(__file__).parents[1]
OUT = ROOT / "bench" / "out"
AUTOTUNE = (sys.executable, "-m", "autotune")


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: ModelSpec | None = None
    script: str = ""  # a module, for a workload that is a program
    in_pytorch: bool = True

    @property
    def module(self) -> tuple[str, ...]:
        """What to give `python -m` to run one step. A built-in model has unwritten weights, as under `tune --model`."""
        return ("bench.steps", self.name) if self.model else (self.script,)

    @property
    def program(self) -> tuple[str, ...]:
        return sys.executable, "-m", *self.module

    @property
    def arguments(self) -> tuple[str, ...]:
        """For `autotune tune`."""
        if self.model is None:
            return "--", *self.program
        size = "--batch-size", str(self.model.batch)
        return "--model", self.model.name, "--dtype", self.model.dtype, *size


_ALL = (
    Workload("bert", "BERT-base", ModelSpec("bert")),
    Workload("bert-half", "BERT-base in float16, batch 8", ModelSpec("bert", 8, dtype="float16")),
    Workload("resnet50", "ResNet-50", ModelSpec("resnet50")),
    Workload("llama", "Llama step", script="bench.llama_step"),
    Workload("training", "Training step", script="bench.training_step"),
    Workload("mobile", "Pointwise and depthwise net", script="bench.mobile_net", in_pytorch=False),
    Workload("mixer", "MLP-Mixer", script="bench.mixer", in_pytorch=False),
    Workload("tiny", "One small kernel", script="bench.tiny_step", in_pytorch=False),
)
WORKLOADS = {each.name: each for each in _ALL}
USUAL = "bert", "resnet50", "llama"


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
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout
