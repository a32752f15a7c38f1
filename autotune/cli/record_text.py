"""One record in full, as `store show` prints it, and the JSON of records."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import output
from autotune.db import wire
from autotune.model.candidate import Candidate, Opts
from autotune.model.record import Record, Verdict
from autotune.model.text import show_seconds
from autotune.model.trial import Outcome, Trial

if TYPE_CHECKING:
    from autotune.compiler.device.listing import Listing


@dataclass(frozen=True)
class Shown:
    record: Record
    trials: tuple[Trial, ...]
    listing: Listing | None  # with `--src`

    @property
    def parts(self) -> list[tuple[Candidate, float | None]]:
        """A rewrite's parts, each with its time. A record that lacks their shares takes its trial's."""
        record = self.record
        parts = record.best.recipe.parts if record.best.recipe else ()
        timed = (trial.shares for trial in reversed(self.trials) if trial.candidate == record.best)
        shares = next((each for each in (record.shares, *timed) if len(each) == len(parts)), None)
        return [(part, shares[at] * record.tuned_s if shares else None) for at, part in enumerate(parts)]


def print_in_full(shown: Shown) -> None:
    record = shown.record
    check = f", passed check version {record.check}" if record.verdict is Verdict.TUNED else ""
    advice = "; `autotune store verify` checks it again" if record.is_outdated else ""
    opts = f"\nbest opts: {record.plain.candidate}, {show_seconds(record.plain.seconds)}" if record.best.recipe else ""
    if record.is_untimed:
        click.echo(f"{record.kernel}\n{record.label} {record.shape} on {record.target}\nunsearched, and not timed")
        return
    line = f"{record.line} {'backward' * record.backward}".strip()
    threads = f" on {record.threads} thread{'s' * (record.threads > 1)}" if record.target.device == "CPU" else ""
    click.echo(
        f"{record.kernel}\n{record.label} {record.shape}{line and f' ({line})'} on {record.target}\n"
        f"{record.verdict}: {record.best}{opts}\n"
        f"{'an estimated ' * record.estimated}{show_seconds(record.default_s)} by default, "
        f"{show_seconds(record.tuned_s)} tuned{threads}, "
        f"spread {record.spread:.1%}{check}{advice}\n"
        f"{record.strategy or 'no'} search on {record.host} ({record.driver}), {date(record.created)}"
    )
    parts = [
        f"part {at} of {len(shown.parts)}: {show_seconds(seconds)}, {part}"
        for at, (part, seconds) in enumerate(shown.parts, 1)
    ]
    if shown.listing is None or not shown.listing.sources:
        click.echo("".join(f"{part}\n" for part in parts), nl=False)
    if shown.listing is None:
        trials = sorted(shown.trials, key=lambda trial: trial.ratio)
        rows = ((f"{each.ratio:.2f}", each.outcome, str(each.candidate), each.detail) for each in trials)
        output.print_table(">ratio,outcome,opts,detail", rows)
    else:
        if shown.listing.note:
            click.echo(f"Note: {shown.listing.note}")
        for title, source in zip(parts or [str(record.best)], shown.listing.sources):
            click.echo(f"\n// {title}\n{source.strip()}")
    click.echo()


def full_json(shown: Shown) -> dict[str, Any]:
    parts = [_candidate_json(part.opts or (), part) | {"seconds": seconds} for part, seconds in shown.parts]
    found = as_json(shown.record) | {"trials": list(map(_trial_json, shown.trials)), "parts": parts}
    if listing := shown.listing:
        for part, source in zip(parts, listing.sources):
            part["source"] = source
        found |= {"source": "\n".join(listing.sources) or None, "source_note": listing.note}
    return found


def as_json(record: Record) -> dict[str, Any]:
    found = {name: value for name, value in wire.fields(record).items() if name != "candidates"}
    times = {"tuned_s": record.tuned_s, "opts_s": record.plain.seconds if record.best.recipe else 0.0}
    return found | times | {"target": str(record.target), **_candidate_json(record.opts, record.best)}


def date(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when))


def _candidate_json(opts: Opts, candidate: Candidate) -> dict[str, Any]:
    return {"opts": list(map(str, opts)), "kind": candidate.kind, "recipe": str(candidate.recipe or "")}


def _trial_json(trial: Trial) -> dict[str, Any]:
    ratio = trial.ratio if trial.outcome is Outcome.TIMED else None
    result = {"outcome": trial.outcome, "ratio": ratio, "detail": trial.detail}
    return _candidate_json(trial.opts, trial.candidate) | result
