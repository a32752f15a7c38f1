"""Load a C function of our own into this process, with the compiler and loader that tinygrad's CPU device has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tinygrad.device import TinyELF
from tinygrad.renderer.cstyle import ClangRenderer


def is_cpu(device: Any) -> bool:
    return type(device).__name__ == "CPUDevice"


def load(device: Any, source: str) -> Any:
    """A program whose `fxn` calls the source's first function, which lies at `addr`. Keep it for as long as it runs."""
    target = replace(device.renderer.target, renderer="CLANG")
    return device.runtime(TinyELF(ClangRenderer(target).compiler.compile_cached(source), "native", target, ()))
