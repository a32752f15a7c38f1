"""Look for whole programs that tuning breaks: small random graphs, forward and backward, run stock and tuned.

A check of single kernels cannot see two kernels that have to agree. Here each kernel gets an arbitrary candidate that
passes the check, fast or not, and the program's results are compared with stock tinygrad's.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import click
import numpy as np
from tinygrad.engine import realize
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import parts, scratch
from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel import capture
from autotune.compiler.runtime.recomputed import RecomputedSums
from autotune.model.candidate import Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Seed
from autotune.model.structure import KernelStructure
from autotune.system.child import ChildError
from autotune.tune.measure.check import Uncheckable
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.pool import Task
from autotune.tune.space.moves import Space, Variant
from tests.fuzz.graphs import Graph

_TOLERANCES = {"float32": 2e-3, "float16": 5e-2, "bfloat16": 1e-1}
_DRAWS = 3  # of inputs, for each program
_TRIES, _MOST_TILE = 3, 16
_SLOW_DEFAULT_S = 1.0  # said of every kernel, so that the check takes the default as its only reference


class AnyCandidates:
    """Serves each kernel the first of a few arbitrary candidates that passes the check."""

    def __init__(self, measurer: Measurer, seed: int, share_of_recipes: float = 0.7) -> None:
        self._measurer, self._rng, self._share_of_recipes = measurer, random.Random(seed), share_of_recipes
        self._programs: dict[UOp, UOp] = {}
        self._recomputed = RecomputedSums()
        self.served: list[Candidate] = []
        self.refused: list[tuple[Candidate, str]] = []

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        stock = realize.lower_and_compile

        def compile_(linear: UOp) -> UOp:
            self._recomputed.look_at(linear)
            calls = [each for call in linear.src for each in self._calls(call)]
            return stock(linear.replace(src=scratch.supplied(calls)))

        with contextlib.ExitStack() as undo:
            capture.patch(undo, realize, "lower_and_compile", compile_)
            yield

    def _calls(self, call: UOp) -> list[UOp]:
        if call.op is not Ops.CALL or (ast := call.src[0]).op is not Ops.SINK or not (seen := capture.sighting(ast)):
            return [call]
        if ast in self._recomputed.kernels:
            return [call]
        if ast not in self._programs:
            self._programs[ast] = self._program(ast, KernelInstance(Kernel(seen.data), seen.flags))
        return parts.calls(self._programs[ast], call)

    def _program(self, ast: UOp, instance: KernelInstance) -> UOp:
        measurer = self._measurer
        structure, seeds = measurer.pool.result(Task("structure", instance)), measurer.seeds(instance)
        for _ in range(_TRIES):
            candidate = self._candidate(structure, tuple(seeds))
            with contextlib.suppress(ChildError, Uncheckable):  # as a worker would, it drops what does not compile
                program = measurer.served(instance, candidate)
                if wrong := measurer.check(instance, _SLOW_DEFAULT_S).why_wrong(program):
                    self.refused.append((candidate, wrong))
                else:
                    self.served.append(candidate)
                    return pickle.loads(program.payload)
        return ast

    def _candidate(self, structure: KernelStructure, seeds: tuple[Seed, ...]) -> Candidate:
        rng = self._rng
        if seeds and rng.random() < self._share_of_recipes:
            [seed] = rng.choices(seeds, [max(each.chance, 0.05) for each in seeds])
            own = (rng.choice((part, self._candidate(*start))) for part, start in zip(seed.recipe.parts, seed.parts))
            return Candidate.of(replace(seed.recipe, parts=tuple(own)))
        space = Space(structure)
        variant: Variant = ()
        for _ in range(rng.randint(0, 3)):
            if moves := [m for m in space.moves(variant) if space.nest((*variant, m)).tile <= _MOST_TILE]:  # type: ignore[union-attr]
                variant = *variant, rng.choice(moves)
        return Candidate(space.opts(variant))


def why_worse(graph: Graph, device: str, candidates: AnyCandidates) -> str:
    """How the tuned program's results are worse than the stock one's, or ""."""
    faults = []
    for seed in range(_DRAWS):
        stock = graph.run(device, seed)
        with candidates.serving():
            tuned = graph.run(device, seed)
        if (off := _count_off(tuned, stock, graph)) and graph.layer:
            right = graph.run(device, seed, stores_its_values=True)
            missed = _count_off(stock, right, graph)  # where stock misses some values, other sums make it miss others
            off = _count_off(tuned, right, graph) - (missed and missed * 3 // 2 + 10)
        faults += [f"{off} of its results differ"] * (off > 0)
    # Another order of a sum may now and then let the other of two close values win.
    return faults[0] if len(faults) > bool(graph.layer) else ""


def _count_off(ours: list[np.ndarray], theirs: list[np.ndarray], graph: Graph) -> int:
    """Indices and counts must be equal."""
    count, tolerance = 0, _TOLERANCES[graph.dtype]
    for mine, other in zip(ours, theirs, strict=True):
        finite = other[np.isfinite(other)].astype("float64")
        is_whole = np.array_equal(finite, finite.round())
        scale = 0 if is_whole else tolerance * np.sqrt(np.mean(finite**2))
        count += int((~np.isclose(mine, other, 0 if is_whole else tolerance, scale, equal_nan=True)).sum())
    return count


@click.command(help=__doc__)
@click.option("--device", default="CPU", show_default=True)
@click.option("--programs", default=300, show_default=True)
@click.option("--seed", default=0, show_default=True, help="Of the first program.")
@click.option("--minutes", default=60.0, show_default=True, help="Start no program after this long.")
@click.option("--verbose", is_flag=True, help="Print every program and every refusal.")
def main(device: str, programs: int, seed: int, minutes: float, verbose: bool) -> None:
    counts, end = Counter[str](), time.monotonic() + 60 * minutes
    with Measurer(DeviceName.parse(device), pool_size=1) as measurer:
        measurer.open()
        for each in (each for each in range(seed, seed + programs) if time.monotonic() < end):
            graph, candidates = Graph.random(random.Random(each)), AnyCandidates(measurer, each)
            if (fault := why_worse(graph, device, candidates)) or verbose:
                click.echo(f"{each}: {fault or 'right'}: {graph}")
                click.echo("".join(f"  served {one}\n" for one in candidates.served if fault), nl=False)
                click.echo("".join(f"  refused {one}: {why}\n" for one, why in candidates.refused), nl=False)
            counts.update(programs=1, wrong=bool(fault), served=len(candidates.served), refused=len(candidates.refused))
    click.echo(f"{device}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    if counts["wrong"]:
        raise SystemExit("the programs above need a look")


if __name__ == "__main__":
    main()
