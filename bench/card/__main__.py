"""Measure on a GPU all that only a GPU can show, in ten minutes.

It goes on past a failure, and saves card.json after each figure. Name some steps to give them all of the time: the
others keep their earlier figures, and a BEAM search that was stopped goes on from its cache, except in `bert`.

With no GPU it rehearses, on small programs: on CL if that runs on the host's cores, and else on the simulated GPU.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from autotune.system import files
from autotune.system.cores import usable_cores
from bench.card.runs import Card, Failed, Runs
from bench.card.steps import STEPS, Goal, Step
from bench.timing.launch import OUT, ROOT

SIMULATED = "NULL:CUDA:sm_90"
_FORMAT = 1
_OPENING_S = 120
_DESCRIBE = (
    "import json; from autotune.compiler.device import launch, target; found = launch.open_device(None); "
    "print(json.dumps([found.name, str(found.target), found.on_host_cores, target.is_exclusive(found.name)]))"
)


def find_card(dev: str) -> Card:
    """In another process, since some drivers let only one open the GPU."""
    env = {name: value for name, value in os.environ.items() if name != "DEV"} | ({"DEV": dev} if dev else {})
    try:
        command = [sys.executable, "-c", _DESCRIBE]
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=_OPENING_S)
    except subprocess.TimeoutExpired:
        raise click.ClickException(f"{dev or 'the default device'} did not open in {_OPENING_S} s") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise click.ClickException(f"{dev or 'the default device'} does not open: {cause}")
    name, target, on_host_cores, is_exclusive = json.loads(done.stdout.splitlines()[-1])
    return Card(dev, name, target, not on_host_cores and name != "NULL", is_exclusive)


def run_step(step: Step, runs: Runs, figures: dict[str, Any], save: Callable[[], None]) -> None:
    start = time.monotonic()
    try:
        for name, figure in step.run(runs):
            figures[name] = figure
            save()
    except Exception as error:
        figures["failure"] = str(error) if isinstance(error, Failed) else repr(error)
    figures["took_s"] = time.monotonic() - start
    save()


def row(goal: Goal, figures: dict[str, Any], is_judged: bool) -> str:
    if (figure := figures.get(goal.figure)) is None:
        return f"{goal.title}: not measured"
    reaches = [figure <= each if goal.is_a_cost else figure >= each for each in (goal.must, goal.aim)]
    verdict = ("MISSED", "reached", "reached the aim")[sum(reaches)] if is_judged else "not judged"
    return f"{goal.title}: {figure:.3g} (must reach {goal.must:g}, aim {goal.aim:g}): {verdict}"


def _earlier_steps(path: Path, heading: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if heading.items() <= (earlier := json.loads(path.read_text())).items():
            return earlier["steps"]
    return {}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(STEPS)))
@click.option("--device", help=f"A value for DEV, or `simulated` for {SIMULATED}. Default: DEV, or tinygrad's choice.")
@click.option("--size", type=click.Choice(["full", "small"]), help="Default: full on a GPU, and else small.")
@click.option("--minutes", type=click.FloatRange(0, 1440, min_open=True), default=10.0, show_default=True)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=OUT / "card", help="Gets card.json.")
def main(names: tuple[str, ...], device: str | None, size: str | None, minutes: float, out: Path) -> None:
    end = time.monotonic() + 60 * minutes
    dev = (os.environ.get("DEV", "") if device is None else device).strip()
    card = find_card(SIMULATED if dev.lower() == "simulated" else dev)
    if card.name == "CPU" and device is None:
        card = find_card(SIMULATED)
    size = size or ("full" if card.is_real else "small")
    is_judged = card.is_real and size == "full"
    label = "" if is_judged else "SIMULATED: " if card.is_simulated else "REHEARSAL: "
    heading = {"format": _FORMAT, "target": card.target, "size": size, "simulated": card.is_simulated}
    path = out.absolute() / "card.json"
    steps = _earlier_steps(path, heading) if names else {}

    def save() -> None:
        document = heading | {"rehearsal": not is_judged, "dev": card.dev, "cores": usable_cores(), "steps": steps}
        files.write_atomically(path, json.dumps(document, indent=1).encode() + b"\n", make_folder=True)

    click.echo(f"{label}{card.target}, saving to {path}")
    waiting, has_failed = [name for name in STEPS if name in (names or STEPS)], False
    for at, name in enumerate(waiting):
        now, step = time.monotonic(), STEPS[name]
        seconds = (end - now) * step.share / sum(STEPS[each].share for each in waiting[at:])
        steps[name] = figures = dict[str, Any]()
        run_step(step, Runs(card, size, path.parent / name, now + seconds), figures, save)
        for goal in step.goals:
            click.echo(label + row(goal, figures, is_judged))
        if "failure" in figures:
            has_failed = True
            click.echo(f"  {name} FAILED: {figures['failure']}")
    for trials in sorted(path.parent.glob("*/*.trials")):
        click.echo(f"Trials, for `autotune store import` and then `autotune ranker fit`: {trials}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
