"""The benchmark's workloads, and the commands that tune and run them."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from autotune.workloads.models import ModelSpec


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
        return ("bench.workloads.steps", self.name) if self.model else (self.script,)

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
    Workload("resnet50", "ResNet-50", ModelSpec("resnet50")),
    Workload("llama", "Llama step", script="bench.workloads.llama_step"),
    Workload("training", "Training step", script="bench.workloads.training_step"),
    Workload("mobile", "Pointwise and depthwise net", script="bench.workloads.mobile_net", in_pytorch=False),
    Workload("mixer", "MLP-Mixer", script="bench.workloads.mixer", in_pytorch=False),
    Workload("tiny", "One small kernel", script="bench.workloads.tiny_step", in_pytorch=False),
)
WORKLOADS = {each.name: each for each in _ALL}
USUAL = "bert", "resnet50", "llama"
