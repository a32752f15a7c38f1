"""What each part of the guided search buys, on random layers that the ranker was not fitted on.

Each arm gets the same seconds on each kernel. A trial is measured once, and every arm that asks for it is
charged what it cost, so they are compared on the same timings. Trials are timed beside the default, so that no arm
inherits the error of another's leader. At the end the arms' picks are timed again, side by side.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import click

from autotune import search
from autotune.compiler.device.devices import DeviceName
from autotune.cost import rankers
from autotune.cost.history import History
from autotune.cost.scored_space import ScoredSpace
from autotune.measure.measurer import Measurer
from autotune.program import KernelInstance
from autotune.search import guided
from autotune.search.problem import Problem, Strategy
from autotune.search.trials import leader
from autotune.structure import KernelStructure
from autotune.types import Candidate, Search, Trial
from bench import variations
from bench.layers import instances

HELD_OUT_SEED = 1000
_ROUNDS = 3


@dataclass
class Arm:
    name: str
    strategy: Strategy = guided.propose
    learned: bool = True
    transfers: bool = True
    lowering_processes: int = 2
    seen: list[History] = field(default_factory=list)
    speedups: list[float] = field(default_factory=list)


class Trials:
    """One kernel's trials, each with the time that measuring it took."""

    def __init__(self, measurer: Measurer, instance: KernelInstance) -> None:
        self._measurer, self._instance = measurer, instance
        self.structure: KernelStructure
        self.structure, self.default, self.default_s = measurer.baseline(instance)
        self._known: dict[Candidate, tuple[Trial, float]] = {self.default.candidate: (self.default, 0.0)}

    def get(self, candidate: Candidate) -> tuple[Trial, float]:
        if candidate not in self._known:
            trials = [trial for trial, _ in self._known.values()]
            self._measurer.program(self._instance, candidate)
            start = time.perf_counter()
            trial = self._measurer.trial(self._instance, candidate, trials, self.default, self.default_s)
            self._known[candidate] = trial, time.perf_counter() - start
        return self._known[candidate]

    def speedups(self, picks: Sequence[Candidate]) -> list[float]:
        programs = [self._measurer.program(self._instance, each) for each in (self.default.candidate, *picks)]
        rounds = [self._measurer.time_together(self._instance, programs) for _ in range(_ROUNDS)]
        default, *picked = (program.binary for program in programs)
        return [statistics.median(times[default] / times[binary] for times in rounds) for binary in picked]


def play(arm: Arm, kernel: Trials, seconds: float) -> Candidate:
    scored = ScoredSpace(kernel.structure, None if arm.learned else rankers.rules_alone(1.0))
    history = History(scored, (kernel.default,), kernel.default_s)
    relatives = history.nearest(arm.seen) if arm.transfers else ()
    while proposal := next(arm.strategy(Problem(history, Search(), relatives)), None):
        trial, measure_s = kernel.get(scored.space.candidate(proposal.variant))
        if (seconds := seconds - measure_s - trial.compile_s / arm.lowering_processes) < 0:
            break
        history = replace(history, trials=(*history.trials, trial))
    arm.seen.append(history)
    return leader(history.trials).candidate


@click.command(help=__doc__)
@click.option("--kernels", default=48, show_default=True)
@click.option("--seconds", default=2.0, show_default=True, help="For each arm on each kernel.")
def main(kernels: int, seconds: float) -> None:
    arms = [
        Arm("guided"),
        Arm("without the ranker or the policy", variations.without_policy, learned=False),
        Arm("without the policy's pick", variations.without_policy),
        Arm("without transfer", transfers=False),
        Arm("without local descent", variations.without_descent),
        Arm("with one lowering process", lowering_processes=1),
        *(Arm(name, search.load(name)) for name in ("mcts", "beam", "random")),
    ]
    with Measurer(DeviceName.parse("CPU")) as measurer:
        measurer.open()
        for name, instance in itertools.islice(instances(HELD_OUT_SEED), kernels):
            kernel = Trials(measurer, instance)
            for arm, speedup in zip(arms, kernel.speedups([play(arm, kernel, seconds) for arm in arms])):
                arm.speedups.append(speedup)
            click.echo(f"{name:32}{' '.join(f'{arm.speedups[-1]:5.2f}' for arm in arms)}", err=True)
    for arm in arms:
        gaps = [ours / full for ours, full in zip(arm.speedups, arms[0].speedups)]
        record = f"better on {sum(gap > 1.03 for gap in gaps)}, worse on {sum(gap < 0.97 for gap in gaps)}"
        mean = statistics.geometric_mean(gaps)
        margin = math.exp(2 * statistics.pstdev(map(math.log, gaps)) / math.sqrt(len(gaps)))
        against = f"{mean:.3f} of guided's speed ({mean / margin:.3f} to {mean * margin:.3f})"
        click.echo(f"{arm.name:36}{statistics.geometric_mean(arm.speedups):.2f}x over the default; {against}; {record}")


if __name__ == "__main__":
    main()
