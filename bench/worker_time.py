"""What a trial costs the worker's one thread, on the simulated GPU. That time limits the trials of a large box."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

import click

from bench.timing.launch import ROOT, environment, wall_time
from bench.workloads import WORKLOADS


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(WORKLOADS)))
@click.option("--budget", type=click.FloatRange(0, min_open=True), default=25.0, show_default=True, help="In seconds.")
@click.option("--cores", type=click.IntRange(1, 64), help="Simulate the compile pool of this many cores too.")
def main(names: tuple[str, ...], budget: float, cores: int | None) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            command = sys.executable, "-m", "bench.simulated.card", name, str(budget), str(cores or 0)
            figures = json.loads(wall_time(command, environment("NULL", Path(folder), PYTHONPATH=str(ROOT)))[1])
        if not figures:
            raise click.ClickException(f"{name} had no trial in {budget:g} s; give it a larger --budget")
        click.echo(
            f"SIMULATED {name}: {figures['trials']} trials, {figures['trials_a_second']:.1f} a second; "
            f"the pool is busy for {figures['pool_busy']:.0%} of the search. For each, the worker's thread takes\n"
            f"  {figures['serial_s'] * 1e3:5.1f} ms while searching, with its waits for the device and Redis\n"
            f"  {figures['serial_cpu_s'] * 1e3:5.1f} ms of CPU time while searching\n"
            f"  {figures['thread_cpu_s'] * 1e3:5.1f} ms of CPU time in all, with planning, set-up and promotions\n"
            f"  {figures['process_cpu_s'] * 1e3:5.1f} ms of CPU time with the other threads of its process"
        )


if __name__ == "__main__":
    main()
