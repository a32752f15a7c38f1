"""An ONNX file as a workload. Run as a program, it feeds the model once at each size, as its users would."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any

from autotune.errors import AutotuneError, UsageError, one_line
from autotune.system import scripts
from autotune.workloads import model_files, recorder

MOST_SIZES = 64
Shape = list[int]


@dataclass(frozen=True)
class OnnxFile:
    path: str
    # By the name of an input, or of a dynamic dimension: each `--shape` that names it, split at its commas.
    shapes: dict[str, list[list[Shape]]]
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)  # of the process that runs it

    @classmethod
    def parse(cls, path: str, shapes: Iterable[str]) -> OnnxFile:
        model_files.require(path)
        parsed: dict[str, list[list[Shape]]] = {}
        for text in shapes:
            name, _, sizes = (part.strip() for part in text.rpartition("="))
            if not name or not re.fullmatch(r"scalar|\d{1,18}( ?[xX,] ?\d{1,18})*", sizes):
                raise UsageError(f"malformed shape {text!r}; write NAME=SIZES, as in input_ids=1x128 or batch=1,8")
            listed = [[int(size) for size in re.findall(r"\d+", part)] for part in sizes.split(",")]
            parsed.setdefault(name, []).append(listed)
        return cls(path, parsed)

    def __str__(self) -> str:
        given = (f"{name}={','.join(map(_spelled, chain(*lists)))}" for name, lists in self.shapes.items())
        return " ".join([scripts.file_name(self.path), *given])


def all_shapes(
    declared: Mapping[str, Sequence[int | str]], given: Mapping[str, list[list[Shape]]]
) -> list[dict[str, Shape]]:
    """The inputs' shapes at each size of the model. Inputs' sizes pair up in order, and dimensions' all combine."""
    sizes = {name: _sizes(len(declared.get(name, ())), lists) for name, lists in given.items()}
    inputs = {name: its for name, its in sizes.items() if name in declared}
    dimensions = {name: its for name, its in sizes.items() if name not in declared}
    count = max(map(len, inputs.values()), default=1)
    if uneven := [name for name, its in inputs.items() if len(its) not in (1, count)]:
        raise UsageError(
            f"{uneven[0]} has {len(inputs[uneven[0]])} sizes and another input has {count}; give each one or {count}"
        )
    if (total := count * math.prod(map(len, dimensions.values()))) > MOST_SIZES:
        raise UsageError(f"these shapes make {total} sizes, and one command takes at most {MOST_SIZES}")
    found = []
    for at, chosen in product(range(count), product(*dimensions.values())):
        paired = {name: its[at % len(its)] for name, its in inputs.items()}
        if (shapes := concrete_shapes(declared, paired | dict(zip(dimensions, chosen)))) not in found:
            found.append(shapes)
    return found


def _sizes(rank: int, lists: Sequence[list[Shape]]) -> list[Shape]:
    """Commas separate sizes, unless all the numbers make one shape of this input: `1,128` may stand for `1x128`."""
    return [shape for its in lists for shape in ([[*chain(*its)]] if sum(map(len, its)) == rank else its)]


def shape_for_unknown_rank(name: str, given: Mapping[str, list[list[Shape]]]) -> tuple[None, ...]:
    """An input that declares no shape at all gets as many open dimensions as its `--shape` has."""
    advice = f"--shape {name}=1x128, or --shape {name}=scalar"
    if name not in given:
        raise UsageError(f"input {name} declares no shape, not even a rank; give one, as in {advice}")
    if any(len(its) > 1 and all(len(shape) == 1 for shape in its) for its in given[name]):
        raise UsageError(
            f"input {name} declares no rank, so the commas in its shape are ambiguous; "
            f"join dimensions with x, as in --shape {name}=1x128, and repeat --shape for several sizes"
        )
    if len(ranks := {len(shape) for shape in chain(*given[name])}) > 1:
        raise UsageError(f"the sizes of input {name} differ in their number of dimensions; tune each rank by itself")
    return (None,) * ranks.pop()


def name_open_dimensions(name: str, shape: Sequence[int | str | None]) -> tuple[int | str, ...]:
    """Exporters also mark a dynamic dimension with no size, or with -1. Each gets a name of its own, as in `x[0]`."""
    return tuple(
        f"{name}[{axis}]" if size is None or size in (-1, "-1", "?") else size for axis, size in enumerate(shape)
    )


def concrete_shapes(
    declared: Mapping[str, Sequence[int | str]], given: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    """A dimension that several inputs share by name need only be given for one of them."""
    names = {size for shape in declared.values() for size in shape if isinstance(size, str)}
    known = {name: shape[0] for name, shape in given.items() if name in names - declared.keys() and len(shape) == 1}
    for name, shape in given.items():
        if name in known and name not in declared:
            continue
        if name not in declared:
            raise UsageError(f"the model has no input {name!r}; it has {', '.join(declared)}")
        wanted = [
            known.setdefault(size, ours) if isinstance(size, str) else size for size, ours in zip(declared[name], shape)
        ]
        if len(shape) != len(declared[name]) or any(0 <= size != ours for size, ours in zip(wanted, shape)):
            raise UsageError(
                f"{name}={_spelled(shape)} does not fit its shape {_spelled(declared[name])} and the others"
            )
    shapes = {}
    for name, sizes in declared.items():
        shapes[name] = given.get(name) or [known.get(size, -1) if isinstance(size, str) else size for size in sizes]
        if missing := [str(size) for size, ours in zip(sizes, shapes[name]) if ours < 0]:
            example = _spelled([ours if ours >= 0 else "N" for ours in shapes[name]])
            raise UsageError(f"input {name} has no size for {' and '.join(missing)}; add --shape {name}={example}")
    return shapes


def _spelled(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def main(model: OnnxFile, count_as: Callable[[int], None] = lambda runs: None) -> None:
    """A smaller size counts as several runs, so that the largest does not get the whole budget."""
    from tinygrad import Tensor

    runner = _load(model)
    sizes = all_shapes({name: spec.shape for name, spec in runner.graph_inputs.items()}, model.shapes)
    elements = [max(1, sum(map(math.prod, shapes.values()))) for shapes in sizes]
    for at, shapes in enumerate(sizes):
        runner = _load(model) if at else runner  # it keeps the shapes that it has worked out for its first inputs
        count_as(round(max(elements) / elements[at]))
        inputs = {name: _ones(shapes[name], spec.dtype) for name, spec in runner.graph_inputs.items()}
        for output in runner(inputs).values():
            if isinstance(output, Tensor):
                output.realize()


def _load(model: OnnxFile) -> Any:
    from tinygrad.nn.onnx import OnnxRunner

    path = model.path
    try:
        runner = OnnxRunner(path)
    except Exception as error:
        raise AutotuneError(f"{path} does not read as an ONNX model ({one_line(error)})") from None
    if not runner.graph_nodes:
        raise AutotuneError(f"{path} does not read as an ONNX model (it holds no graph)")
    if unsupported := sorted({node.op for node in runner.graph_nodes} - runner.onnx_ops.keys()):
        raise AutotuneError(f"{path} uses ops that tinygrad does not support: {', '.join(unsupported)}")
    # The runner checks its inputs against these too, and knows only sizes and names.
    unknown = _of_unknown_rank(path) if any(not spec.shape for spec in runner.graph_inputs.values()) else set()
    for name, spec in runner.graph_inputs.items():
        shape = shape_for_unknown_rank(name, model.shapes) if name in unknown else spec.shape
        runner.graph_inputs[name] = replace(spec, shape=name_open_dimensions(name, shape))
    return runner


def _of_unknown_rank(path: str) -> set[str]:
    """tinygrad's runner takes these inputs for scalars, so the file is asked."""
    from tinygrad.nn.onnx import OnnxPBParser

    types = {each["name"]: each.get("type", {}) for each in OnnxPBParser(path).parse()["graph"]["input"]}
    return {name for name, its in types.items() if "tensor_type" in its and "shape" not in its["tensor_type"]}


def _ones(shape: Sequence[int], dtype: Any) -> Any:
    """Ones, since an input may be a length or a divisor. Made on the host, so that making them takes no kernel."""
    import numpy as np
    from tinygrad import Tensor, dtypes

    # numpy lacks bfloat16 and the 8-bit floats, which a user would cast to as well.
    return Tensor(np.ones(shape, dtype.fmt or dtypes.float32.fmt)).cast(dtype)


if __name__ == "__main__":
    address = os.environ[recorder.RELAY_VARIABLE]
    try:
        main(OnnxFile(**json.loads(sys.argv[1])), lambda runs: recorder.count_as(address, runs))
    except AutotuneError as refusal:
        recorder.refuse(address, refusal)
