"""Look for attention that one pass gets wrong: random forms, sizes, masks and numbers, beside the kernels one by one.

Some inputs hold NaNs, infinities or wholly masked rows, which must show in the very same outputs.
"""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
from tinygrad import Context, Device, Tensor, Variable, dtypes
from tinygrad.engine import realize
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.codegen import guess, parts, scratch
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.device.thread_pool import POOL
from autotune.compiler.kernel import capture, codec, grouping, groups
from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.runtime.builder import pickled
from autotune.model.candidate import DEFAULT, Candidate, Recipe
from autotune.model.program import KernelInstance, Program
from autotune.tune.measure import inputs, task_check
from autotune.tune.measure.examination import Examination
from autotune.tune.measure.loaded import LoadedKernel

STYLES = "library", "by hand", "divided last", "capped", "merged heads"
MASKS = "none", "causal", "bools", "added", "selected", "finite", "padding", "bias"
ODDITIES = "none", "NaN", "infinity", "minus infinity", "masked row", "wide"
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1.5e-1}
_PRODUCTS = 400_000  # about so many, which is enough to be grouped


@dataclass(frozen=True)
class Form:
    style: str = "library"
    mask: str = "none"
    dtype: str = "float32"
    heads: int = 2  # of keys
    sharing: int = 1  # heads of queries for each of those
    queries: int = 37
    keys: int = 131
    head: int = 20
    value_head: int = 24
    layout: str = "heads first"
    spare_keys: int = 0  # with any, the keys are the start of a cache, and their number is symbolic
    spare_queries: int = 0  # the same for the queries
    oddity: str = "none"
    seed: int = 0

    @classmethod
    def random(cls, seed: int) -> Form:
        pick = random.Random(seed).choice
        heads, sharing, queries = pick((1, 2, 3)), pick((1, 1, 2, 5)), pick((1, 1, 2, 7, 16, 33, 70, 150))
        head = pick((4, 8, 16, 20, 33, 64))
        value_head = pick((head, head, 5, 16, 72))
        keys = max(17, _PRODUCTS // (heads * sharing * queries * (head + value_head))) + pick((0, 1, 30, 64))
        dtype, layout = pick(("float32", "float32", *_TOLERANCES)), pick(("heads first", "tokens first", "transposed"))
        sizes = heads, sharing, queries, keys, head, value_head
        return cls(
            pick(STYLES), pick(MASKS), dtype, *sizes, layout, pick((0, 0, 9)), pick((0, 0, 0, 12)), pick(ODDITIES), seed
        )

    def tensor(self) -> Tensor:
        rng, room = np.random.default_rng(self.seed), self.keys + self.spare_keys
        length: Any = Variable("length", 1, room).bind(self.keys) if self.spare_keys else self.keys
        shapes = (
            (self.heads * self.sharing, self.queries + self.spare_queries, self.head),
            (self.heads, room, self.head),
        )
        arrays = [rng.standard_normal(shape, "float32") for shape in (*shapes, (self.heads, room, self.value_head))]
        if odd := {"NaN": np.nan, "infinity": np.inf, "minus infinity": -np.inf}.get(self.oddity):
            array = arrays[rng.integers(3)]
            array[0, rng.integers(array.shape[1]), 0] = odd
        arrays[0] *= 30 if self.oddity == "wide" and self.dtype == "float32" else 1
        query, key, value = map(self._laid_out, arrays)
        if self.spare_queries:
            query = query[:, :, : Variable("queries", 1, self.queries + self.spare_queries).bind(self.queries)]
        return self._attend(query, key[:, :, :length], value[:, :, :length], rng, length).contiguous()

    def _laid_out(self, array: np.ndarray) -> Tensor:
        order = {"heads first": (0, 1, 2), "tokens first": (1, 0, 2), "transposed": (0, 2, 1)}[self.layout]
        return self._stored(array.transpose(order)).permute(order).unsqueeze(0)

    def _stored(self, array: np.ndarray) -> Tensor:
        raw = np.ascontiguousarray(inputs.as_raw(array, self.dtype))
        return Tensor(raw).bitcast(self.dtype).contiguous().realize()

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rng: np.random.Generator, length: Any) -> Tensor:
        room = self.keys + self.spare_keys
        shown = np.tri(self.queries + self.spare_queries, room, max(0, self.keys // 2 - self.queries), bool)
        shown[self.queries // 2] &= self.oddity != "masked row"
        added = {
            "added": np.where(shown, 0, -np.inf),
            "finite": np.where(shown, 0, -1e4),
            "padding": np.where(shown[-1:], 0, -np.inf),
            "bias": rng.standard_normal((self.heads * self.sharing, *shown.shape)),
        }.get(self.mask)
        mask = (Tensor(shown).realize() if added is None else self._stored(added))[..., :length]
        mask = mask if self.mask == "padding" else mask[..., : query.shape[2], :]
        if self.style == "library":
            given = None if self.mask in ("none", "causal") else mask
            return query.scaled_dot_product_attention(key, value, given, 0, self.mask == "causal", self.sharing > 1)
        key, value = (each.repeat_interleave(self.sharing, 1) for each in (key, value))
        scores = query @ key.transpose(-1, -2) / math.sqrt(self.head)
        scores = (scores / 4).tanh() * 4 if self.style == "capped" else scores
        if self.mask == "causal":
            scores = scores.const_like(True, dtypes.bool).tril().where(scores, -math.inf)
        elif self.mask != "none":
            scores = scores + mask if added is not None else mask.where(scores, -math.inf)
        if self.style == "divided last":
            weights = (scores - scores.max(-1, keepdim=True)).exp()
            return weights @ value / weights.sum(-1, keepdim=True)
        result = scores.softmax(-1) @ value
        return (
            result.transpose(1, 2).reshape(query.shape[2], self.heads * self.sharing * self.value_head) + 1
            if self.style == "merged heads"
            else result
        )


class Step:
    """A form's kernels, and the same with their group."""

    def __init__(self, form: Form) -> None:
        self.form, self._tensor = form, form.tensor()  # which keeps its inputs alive
        self._linear, self._values = capture.schedule_of([self._tensor])
        self._output = self._linear.src[-1].src[1]
        self._grouped = grouping.merged(self._linear, {self._output}, lambda device: True)
        self.group = next((call.src[0] for call in self._grouped.src if groups.is_group(call.src[0])), None)

    def compiled(self, candidate: Candidate | None = None) -> UOp:
        """With none, its instant kernel."""
        renderer = Device["CPU"].renderer
        assert self.group is not None
        candidate = candidate or guess.by_rule(self.group, renderer)
        assert candidate is not None
        return build_and_compile(self.group, candidate, renderer)

    def why_wrong(self, program: UOp) -> str:
        with Context(NOOPT=1):  # which lowers far sooner
            right = self._run(self._linear)
        bound = program.replace(src=(*program.src[:3], program.src[3].replace(arg=POOL.bound(program.to_elf()).lib)))
        calls = [
            x for call in self._grouped.src for x in (parts.calls(bound, call) if call.src[0] is self.group else [call])
        ]
        found = []
        for threads in (1, 3):
            with task_check.on_threads(threads):
                found.append(self._run(self._grouped.replace(src=scratch.supplied(calls))))
        if found[0].tobytes() != found[1].tobytes():
            return "its bits depend on the threads"
        tolerance = _TOLERANCES[self.form.dtype]
        off = np.flatnonzero(~np.isclose(found[0], right, tolerance, tolerance, equal_nan=True))
        return f"{len(off)} outputs differ, such as {found[0][off[0]]} for {right[off[0]]}" if len(off) else ""

    def why_refused(self, program: UOp) -> str:
        """By the check that comes before a first use."""
        assert self.group is not None
        instance = KernelInstance(codec.encode(self.group), (), tuple(self._values.items()))
        ours = Program((), "ours", "", 0.0, "", pickled(program), recipe=Recipe.of("attention", grain=16))

        def default() -> Program:
            return Program((), "default", "", 0.0, "", pickled(self.compiled(DEFAULT)))

        return Examination(LoadedKernel(launch.KernelBuffers("CPU", instance)), ours, default, 2).why_wrong("brief")

    def _run(self, linear: UOp) -> np.ndarray:
        buffer: Any = self._output.buffer
        buffer.ensure_allocated()
        launch.write(buffer, memoryview(bytearray(b"\x55" * buffer.nbytes)))
        realize.run_linear(linear, self._values)
        return inputs.from_bytes(buffer.as_memoryview(), launch.dtype_name(buffer.dtype)).copy()


def outcome(seed: int) -> tuple[str, str]:
    """One word for it, and what was wrong. Every other seed has random numbers, and the rest their instant kernel."""
    step, rng = Step(Form.random(seed)), random.Random(seed)
    if step.group is None:
        return "ungrouped", ""
    numbers = {name: rng.choice(number.values) for name, number in recipes.KINDS["attention"].numbers.items()}
    try:
        program = step.compiled(Candidate.of(Recipe("attention").with_numbers(**numbers)) if seed % 2 else None)
    except Unfit:
        program = step.compiled()
    fault = step.why_wrong(program) or step.why_refused(program)
    return ("wrong", f"{fault}; {numbers if seed % 2 else 'instant'}") if fault else ("right", "")


@click.command(help=__doc__)
@click.option("--programs", default=300, show_default=True)
@click.option("--seed", default=0, show_default=True, help="Of the first program.")
@click.option("--minutes", default=60.0, show_default=True, help="Start no program after this long.")
def main(programs: int, seed: int, minutes: float) -> None:
    counts, end = Counter[str](), time.monotonic() + 60 * minutes
    for each in (each for each in range(seed, seed + programs) if time.monotonic() < end):
        word, fault = outcome(each)
        counts[word] += 1
        if word != "right":
            click.echo(f"{word}: {Form.random(each)} {fault}")
    click.echo(", ".join(f"{count} {name}" for name, count in counts.items()))
    if counts["wrong"]:
        raise SystemExit("the programs above need a look")


if __name__ == "__main__":
    main()
