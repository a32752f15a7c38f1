"""Add up what a program ran, and how much of its time was on searched records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from autotune.model.record import Verdict
from autotune.serve.offers import INSTANT, MISSED, NEARBY, SIMILAR, Runs

_COVERED = (Verdict.TUNED, Verdict.DEFAULT, SIMILAR)
# An untuned kernel's launch in seconds, and its operations and bytes a second. Records correct their common scale.
_CPU_RATES, _CARD_RATES = (2e-6, 5e9, 1e10), (3e-6, 3e12, 8e11)
_NAMED_MISSES, _WORTH_NAMING = 3, 0.02


class Usage:
    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], Runs] = {}  # by kernel and target
        self._calls: Counter[Runs] = Counter()  # keyed with `calls` at 0. A kernel has several if its state changed

    def add(self, reported: Iterable[Runs]) -> list[Runs]:
        """Returns those of kernels that were not known before."""
        new = []
        for runs in reported:
            if (pair := (runs.kernel, runs.target)) not in self._latest:
                new.append(runs)
            self._latest[pair] = runs
            self._calls[runs._replace(calls=0)] += runs.calls
        return new

    def stats(self, errors: int) -> dict[str, Any]:
        """The fields of `autotune run --stats`."""
        latest, calls = self._latest.copy(), dict(self._calls)
        scale = _scale(calls)
        seconds, executions, covered_s = dict.fromkeys(latest, 0.0), dict.fromkeys(latest, 0), 0.0
        for runs, count in calls.items():
            if (pair := (runs.kernel, runs.target)) in latest:
                spent_s = max(0, count - runs.startup_calls) * (runs.tuned_s or scale * _rough_seconds(runs))
                seconds[pair] += spent_s
                executions[pair] += count
                covered_s += spent_s if runs.state in _COVERED else 0.0
        total_s = sum(seconds.values()) or 1.0
        states = Counter(runs.state for runs in latest.values())
        causes = Counter(runs.cause for runs in latest.values() if is_miss(runs))
        kernels = [
            {name: getattr(latest[pair], name) for name in ("kernel", "label", "shape", "state", "cause")}
            | {"calls": executions[pair], "share": seconds[pair] / total_s}
            for pair in sorted(latest, key=lambda pair: -seconds[pair])
        ]
        return {
            "hits": len(latest) - causes.total(),
            "misses": causes.total(),
            "errors": errors,
            "causes": dict(causes.most_common()),
            "tuned": states[Verdict.TUNED.value],
            "unsearched": states[Verdict.UNSEARCHED.value],
            "similar": states[SIMILAR],
            "nearby": states[NEARBY],
            "instant": states[INSTANT],
            "covered": round(covered_s / total_s, 9),  # so that a sum's rounding cannot fail `--require 100%`
            "kernels": kernels,
        }

    def missed(self) -> set[tuple[str, str]]:
        return {pair for pair, runs in self._latest.copy().items() if runs.state == MISSED}

    def covered_at_the_end(self) -> float:
        """What the coverage would have been if every kernel had always been in its last state."""
        again, latest = Usage(), self._latest.copy()
        again.add(latest[runs.kernel, runs.target]._replace(calls=count) for runs, count in dict(self._calls).items())
        return again.stats(errors=0)["covered"]


def is_miss(runs: Runs) -> bool:
    return runs.state in (MISSED, SIMILAR, NEARBY, INSTANT)


def summary(stats: dict[str, Any], notes: Sequence[str], at_the_end: float | None = None) -> str:
    hits, total = stats["hits"], stats["hits"] + stats["misses"]
    parts = [f"{hits} of {total} kernels hit" + (f", {percent(stats['covered'])} of the time covered" if total else "")]
    if total and at_the_end is not None:
        parts[0] += f", {percent(at_the_end)} at the end"
    if stats["similar"]:
        parts.append(f"used a similar target's records for {stats['similar']}")
    if causes := Counter(stats["causes"]) - Counter(e["cause"] for e in stats["kernels"] if e["state"] == SIMILAR):
        parts.append(f"missed {', '.join(f'{count} {cause}' for cause, count in causes.most_common())}")
    if stats["nearby"]:
        parts.append(f"refitted {stats['nearby']} from other sizes")
    if stats["instant"]:
        parts.append(f"ran {stats['instant']} on instant kernels")
    uncovered = [each for each in stats["kernels"] if each["state"] not in _COVERED and each["share"] >= _WORTH_NAMING]
    if uncovered:
        parts.append(f"heaviest: {', '.join(map(_describe, uncovered[:_NAMED_MISSES]))}")
    return "; ".join([*parts, *notes])


def percent(share: float) -> str:
    """Rounded down, so that a share that is too small never reads as enough."""
    return f"{int(share * 100 + 1e-6)}%"


def _describe(kernel: dict[str, Any]) -> str:
    why = kernel["cause"] if kernel["state"] == MISSED else kernel["state"]
    return f"{kernel['label']} {kernel['shape']} ({kernel['share']:.0%}, {why})"


def _rough_seconds(runs: Runs) -> float:
    launch_s, operations, bytes_ = _CPU_RATES if runs.device == "CPU" else _CARD_RATES
    return launch_s + max(runs.operations / operations, runs.bytes / bytes_)


def _scale(calls: dict[Runs, int]) -> float:
    """How much longer the kernels with records take by default than their rough estimates say."""
    timed = [(runs, count) for runs, count in calls.items() if runs.default_s and count]
    rough_s = sum(count * _rough_seconds(runs) for runs, count in timed)
    return sum(count * runs.default_s for runs, count in timed) / rough_s if rough_s else 1.0
