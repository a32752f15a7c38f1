"""`autotune replay`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from autotune.cli import options, output
from autotune.compiler.device.devices import DeviceName
from autotune.errors import AutotuneError, UsageError
from autotune.model.submission import Terms
from autotune.model.text import show_seconds
from autotune.system.processes import one_math_thread

if TYPE_CHECKING:
    from autotune.local.replay import Replay


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--device", metavar="D", help="Move it there, buffers and all.")
@click.option("--kernel", type=click.IntRange(0), metavar="N", help="Only this kernel, counted from 0 as first run.")
@click.option("--validate", is_flag=True, help="Check each kernel against its unoptimised form, on the real buffers.")
@click.option("--run", is_flag=True, help="Also time the whole JIT, before and after.")
@click.option("--output", "-o", "saved", type=click.Path(dir_okay=False), metavar="FILE", help="Save the new JIT.")
@options.terms
@options.redis
@options.as_json
def replay(
    file: str,
    device: str | None,
    kernel: int | None,
    validate: bool,
    run: bool,
    saved: str | None,
    terms: Terms,
    url: str | None,
    as_json: bool,
) -> None:
    """Give a pickled TinyJit its tuned opts, tuning the kernels that have no record.

    Loading a pickle runs code from it: replay only a local file that you trust.
    """
    name = None if device is None else DeviceName.parse(device)
    if saved and not Path(saved).absolute().parent.is_dir():
        raise UsageError(f"cannot save to {saved}: its folder does not exist")
    one_math_thread()
    from autotune.local import replay as job

    logging.getLogger("autotune").addHandler(logging.NullHandler())
    with output.live_progress() as show:
        result = job.replay(job.Request(file, name, kernel, validate, run, saved), terms, url, show)
    (output.print_json if as_json else _print)(result)
    if unknown := sum(row.state == "unknown" for row in result.kernels):
        click.echo(
            f"autotune: {unknown} programs are unknown, and were left as they are; {job.HOW_TO_RECORD}", err=True
        )
    if wrong := [str(row.index) for row in result.kernels if row.valid is False]:
        raise AutotuneError(f"kernel {', '.join(wrong)} differs from its unoptimised form, so nothing was saved")


def _print(result: Replay) -> None:
    checks = {True: "valid", False: "WRONG", None: ""}
    rows = (
        (
            row.index,
            row.label or row.name,
            row.shape,
            row.calls,
            *map(show_seconds, (row.before_s, row.after_s)),
            checks[row.valid],
            row.recipe or " ".join(row.opts) if row.state == "tuned" else f"({row.state})",
        )
        for row in result.kernels
    )
    click.echo(result.target)
    output.print_table(">#,label,shape,>calls,>before,>after,>,opts", rows)
    click.echo(f"Total: {show_seconds(result.before_s)} before, {show_seconds(result.after_s)} after")
    if result.run_after_s:
        click.echo(
            f"The whole JIT: {show_seconds(result.run_before_s)} before, {show_seconds(result.run_after_s)} after"
        )
    if result.saved:
        click.echo(f"Saved {result.saved}")
    if result.saved and result.left_out:
        click.echo(f"Left {result.left_out} tuned kernels out of it, since they would need its inputs to be aligned")
