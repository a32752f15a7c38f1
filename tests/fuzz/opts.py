"""Look for opts that tinygrad miscompiles: random pairs of kernel and opts, against an exact reference.

The opts include those that are known to miscompile, which shows that the list is needed and that the output check
catches them by itself. It fails if a wrong pair is not on the list, or if the check misjudges any pair.
"""

from __future__ import annotations

import functools
import itertools
import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
from tinygrad import Tensor
from tinygrad.codegen.opt import KernelOptError

from autotune.compiler.codegen.lowering import Lowerer
from autotune.compiler.device import launch
from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel import capture
from autotune.model.candidate import DEFAULT, Candidate, show_opts
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Program
from autotune.system.child import Child, ChildError
from autotune.system.cores import usable_cores
from autotune.tune.measure import choose_cases
from autotune.tune.measure.cases import UNCHECKABLE, Case, Effort, Fill
from autotune.tune.measure.examination import Examination
from autotune.tune.measure.loaded import LoadedKernel, Outputs
from autotune.tune.space.moves import LoopNest, Move, Space, Variant
from tests import exact, odd_kernels

ROOT = Path(__file__).parents[2]
DEVICES = ("CPU", "CL", "PYTHON::sm_80", "PYTHON::gfx1100", "PYTHON::METAL")
PAIRS_PER_KERNEL = 6
_MOST_TILE = 48  # lowering takes time in proportion to it
_MOST_CASES = {True: 4, False: 16}  # on the emulator, and on a real device
_LIMIT_S = 120.0
_LEAST_HALF = 2.0**-14


@dataclass(frozen=True)
class Pair:
    device: str
    kernel: str
    opts: str
    wrong: bool = False
    listed: bool = False  # as a known miscompile
    check_refuses: bool = False
    reason: str = ""  # that the check gave
    failure: str = ""  # why it did not compile or run
    must_run: bool = False  # tinygrad may refuse opts, but a recipe that was built has no excuse

    @property
    def verdict(self) -> str:
        if self.failure:
            return "DID NOT RUN" if self.must_run else "did not run"
        if self.wrong != self.check_refuses:
            return "MISJUDGED by the check"
        if self.wrong:
            return "wrong and listed" if self.listed else "WRONG and not listed"
        return "right but listed" if self.listed else "right"


class _WholeSpace(Space):
    def miscompiles(self, nest: LoopNest, move: Move) -> bool:
        return False


class Fuzzer:
    """Lives in a child process, since a wrong kernel may crash it."""

    def open(self, name: str, tensor_cores: bool) -> None:
        self._name, self._tensor_cores, self._device = name, tensor_cores, launch.open_device(None)
        self._lowerer = Lowerer()
        self._lowerer.use(self._device.name, self._device.renderer)

    def choose_kernel(self, seed: int) -> None:
        self._title, tensor = self._random_kernel(random.Random(seed))
        seen = capture.of_tensors([tensor])[-1]
        self._instance = instance = KernelInstance(Kernel(seen.data), seen.flags, tuple(sorted(seen.values.items())))
        self._space = _WholeSpace(self._lowerer.structure(instance))
        self._kernel = LoadedKernel(launch.KernelBuffers(self._device.name, instance))
        cases = choose_cases.choose(self._kernel, self._exact)
        own = random.Random(seed).sample(cases, min(len(cases), _MOST_CASES[self._device.name == "PYTHON"]))
        # The check never sees the last case, so it can show what the check misses.
        unseen = Case(Fill.SIGNED if self._kernel.buffers.operands.has_product else Fill.WIDE, seed=1000 + seed)
        self._default = functools.cache(lambda: self._lowerer.lower(instance, DEFAULT))
        self._expected = {case: self._exact(case) for case in (*own, unseen)}

    def try_one(self, seed: int) -> Pair:
        opts = self._space.opts(self._random_variant(self._space, random.Random(seed)))
        pair = Pair(self._name, self._title, show_opts(opts))
        try:
            program = self._lowerer.lower(self._instance, Candidate(opts))
        except KernelOptError as error:
            return replace(pair, failure=str(error))
        except Exception as error:
            return replace(pair, failure=f"{type(error).__name__} while compiling")
        return self._judged(pair, program)

    def _random_kernel(self, rng: random.Random) -> tuple[str, Tensor]:
        return odd_kernels.random_kernel(rng, self._tensor_cores)

    def _judged(self, pair: Pair, program: Program) -> Pair:
        wrong = any(self._differs(program, case, expected) for case, expected in self._expected.items())
        effort: Effort = "glance" if self._device.name == "PYTHON" and not wrong else "brief"  # an emulator is slow
        reason = Examination(self._kernel, program, self._default, 2).why_wrong(effort)
        # Nothing here knows the default's bits or NaNs. And a listed miscompile may show only on a case left out here.
        is_unknown = not wrong and (reason == UNCHECKABLE or "the default" in reason or bool(program.miscompile))
        refuses = bool(reason) and not is_unknown
        return replace(pair, wrong=wrong, listed=bool(program.miscompile), check_refuses=refuses, reason=reason)

    def _differs(self, program: Program, case: Case, expected: Outputs) -> bool:
        found = self._kernel.run(program, case)[0]
        if case.fill is Fill.INFINITE:  # an infinite weight times a padding is NaN in a loop, and nothing if unrolled
            found = [np.where(np.isnan(b), b, a) if a.dtype.kind == "f" else a for a, b in zip(found, expected)]
        if "float16" in self._kernel.buffers.float_types:  # a device may flush its subnormal numbers to zero
            with np.errstate(invalid="ignore"):
                found = [
                    np.where(abs(a - b) < _LEAST_HALF, b, a) if a.dtype.kind == "f" else a
                    for a, b in zip(found, expected)
                ]
        return self._kernel.error(found, expected, case) > 1

    def _exact(self, case: Case) -> Outputs:
        return exact.outputs(self._kernel, case)

    def _random_variant(self, space: Space, rng: random.Random) -> Variant:
        """Each kind of opt is as likely as any other, however many amounts it has."""
        variant: Variant = ()
        for _ in range(rng.randint(1, 5)):
            moves = [m for m in space.moves(variant) if space.nest((*variant, m)).tile <= _MOST_TILE]  # type: ignore[union-attr]
            if kinds := sorted({move.op for move in moves}):
                kind = "TC" if self._tensor_cores and "TC" in kinds else rng.choice(kinds)
                variant = (*variant, rng.choice([move for move in moves if move.op == kind]))
        return variant


def fuzz(device: str, seeds: Iterable[int], tensor_cores: bool, fuzzer: type[Fuzzer] = Fuzzer) -> Iterator[Pair]:
    """Each seed is one kernel."""
    child = None
    try:
        for seed, turn in ((seed, turn) for seed in seeds for turn in range(PAIRS_PER_KERNEL)):
            if fresh := child is None:
                path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
                environment = {"DEV": DeviceName.parse(device).dev, "PYTHONPATH": path, "NUM_CPU_THREADS": "8"}
                child = Child(fuzzer, environment | {"OPENBLAS_NUM_THREADS": "1", "SPEC": "0"})
                child.call("open", device, tensor_cores, timeout=_LIMIT_S)
            assert child is not None
            if fresh or not turn:
                child.call("choose_kernel", seed, timeout=_LIMIT_S)
            try:
                yield child.call("try_one", PAIRS_PER_KERNEL * seed + turn, timeout=_LIMIT_S)
            except ChildError as error:
                yield Pair(
                    device,
                    f"seed {seed}",
                    f"turn {turn}",
                    failure=f"while running: {error}",
                    must_run=fuzzer != Fuzzer,
                )
                child.finish()
                child = None
    finally:
        if child is not None:
            child.finish()


@click.command(help=__doc__)
@click.option("--device", "devices", multiple=True, default=DEVICES, show_default=True)
@click.option("--pairs", default=3300, show_default=True, help="In all, shared equally among the devices.")
@click.option("--seed", default=0, show_default=True)
@click.option("--tensor-cores", is_flag=True, help="Only matrix products, on tensor cores. Emulators always do so.")
@click.option("--processes", default=usable_cores())
@click.option("--verbose", is_flag=True, help="Print every pair, and not only those that need a look.")
def main(devices: tuple[str, ...], pairs: int, seed: int, tensor_cores: bool, processes: int, verbose: bool) -> None:
    report(devices, pairs, seed, tensor_cores, processes, verbose, Fuzzer)


def report(
    devices: tuple[str, ...],
    pairs: int,
    seed: int,
    tensor_cores: bool,
    processes: int,
    verbose: bool,
    fuzzer: type[Fuzzer],
) -> None:
    kernels = -(-pairs // (len(devices) * PAIRS_PER_KERNEL))

    def work(device: str, seeds: range) -> list[str]:
        verdicts = []
        for pair in fuzz(device, seeds, tensor_cores or device.startswith("PYTHON"), fuzzer):
            verdicts.append(pair.verdict)
            if verbose or pair.verdict[0].isupper():
                click.echo(f"{pair.verdict}: {pair.device}, {pair.kernel}, {pair.opts} {pair.failure or pair.reason}")
        return verdicts

    total: Counter[str] = Counter()
    with ThreadPoolExecutor(processes) as threads:
        for at, device in enumerate(devices):
            first = 100_000 * seed + at * kernels
            shares = (range(first + share, first + kernels, processes) for share in range(processes))
            counts = Counter(itertools.chain.from_iterable(threads.map(work, itertools.repeat(device), shares)))
            click.echo(f"{device}: {', '.join(f'{count} {verdict}' for verdict, count in counts.most_common())}")
            total += counts
    if any(verdict[0].isupper() for verdict in total):
        raise SystemExit("the pairs in capitals above need a look")


if __name__ == "__main__":
    from tests.fuzz import opts  # by a name that its children can import

    opts.main()
