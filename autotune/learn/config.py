"""Read a training run's settings and workloads from YAML or from flags, which pass the same checks."""

from __future__ import annotations

import dataclasses
import difflib
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import UsageError, one_line
from autotune.learn.ppo_settings import Settings
from autotune.workloads.capture import Command, WorkloadSource
from autotune.workloads.models import ModelSpec
from autotune.workloads.onnx import OnnxFile

_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_MODEL_KEYS = ("model", "batch_size", "seq_len", "dtype", "train", "optimizer")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


@dataclasses.dataclass(frozen=True)
class Config:
    settings: Mapping[str, Any]
    workloads: tuple[WorkloadSource, ...] = ()
    device: str | None = None


class _Loader(yaml.BaseLoader):
    """Every value stays text, since YAML's own rules read `1e-3` as a word and `010` as eight."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [str(key.value).replace("-", "_") for key, _ in node.value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{twice[0]} is set twice")
        return dict(zip(names, super().construct_mapping(node, deep).values()))


def read(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            found = yaml.load(file, _Loader) or {}
        if not isinstance(found, dict):
            raise UsageError("it must hold lines of `name: value`")
        _refuse_unknown(found, (*_FIELDS, "workloads", "device"))
        workloads, device = found.pop("workloads", None) or [], found.pop("device", None)
        sources = map(source_of, workloads if isinstance(workloads, list) else [workloads])
        return Config(
            {name: value_of(name, each) for name, each in found.items()}, tuple(sources), device and str(device)
        )
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {one_line(error)}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def value_of(name: str, given: Any) -> Any:
    default, limits = _FIELDS[name].default, _FIELDS[name].metadata
    if isinstance(default, tuple):
        parts = given if isinstance(given, list) else str(given).replace(",", " ").split()
        if not 1 <= len(parts) <= 8:
            raise UsageError(f"{name} must list 1 to 8 widths, as in 64,64")
        return tuple(_number(name, part, int, limits["least"], limits["most"]) for part in parts)
    return _number(name, given, type(default), limits["least"], limits["most"])


def source_of(given: Any) -> WorkloadSource:
    """A model's name, a program's words, or a mapping with `model` and its settings, `onnx` or `program`."""
    if isinstance(given, str):
        return ModelSpec(given)
    if isinstance(given, Sequence) and given:
        return Command(tuple(map(str, given)))
    if isinstance(given, Mapping) and "program" in given:
        _refuse_unknown(given, ("program",))
        try:
            words = given["program"]
            return source_of(shlex.split(words) if isinstance(words, str) else words)
        except ValueError as error:
            raise UsageError(f"malformed program: {error}") from None
    if isinstance(given, Mapping) and "onnx" in given:
        _refuse_unknown(given, ("onnx", "shape"))
        shapes = given.get("shape", [])
        return OnnxFile.parse(str(given["onnx"]), tuple(map(str, shapes if isinstance(shapes, list) else [shapes])))
    if isinstance(given, Mapping):
        _refuse_unknown(given, (*_MODEL_KEYS, "onnx", "program"))
        if "model" in given:
            return ModelSpec(str(given["model"]), **{k: _model_value(k, v) for k, v in given.items() if k != "model"})
    raise UsageError(f"a workload is a model's name, or has `model`, `onnx` or `program`; {given!r} is none of these")


def _model_value(name: str, given: Any) -> Any:
    if name == "train":
        if str(given).lower() not in _TRUTHS:
            raise UsageError(f"train must be true or false, not {given!r}")
        return _TRUTHS[str(given).lower()]
    return _number(name, given, int, 1, 1 << 31) if name in ("batch_size", "seq_len") else str(given)


def _number(name: str, given: Any, kind: Any, least: float, most: float) -> Any:
    try:
        if least <= (number := kind(str(given))) <= most:
            return number
    except ValueError:
        pass
    raise UsageError(f"{name} must be a {'whole ' if kind is int else ''}number from {least} to {most}, not {given!r}")


def _refuse_unknown(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in (str(name) for name in given if name not in known):
        close = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
        raise UsageError(f"unknown key {name!r}; {hint}")
