"""How long `tune` takes from launch to exit, with empty caches, where tinygrad's defaults are slow.

`attention` is a program whose step takes seconds by default, tuned with a budget. `gguf` is a language model with
random weights, tuned by the default command. Run nothing else meanwhile.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from autotune.model.text import show_seconds
from bench.llm import gguf_files
from bench.timing.launch import AUTOTUNE, OUT, environment, wall_time

ROWS = "attention", "gguf"


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option("--budget", type=click.FloatRange(0, min_open=True), default=20.0, show_default=True, help="In seconds.")
@click.option("--tokens", type=click.IntRange(1), default=2048, show_default=True, help="Of the attention.")
@click.option("--shape", type=click.Choice(list(gguf_files.SHAPES)), default="1b", show_default=True)
@click.option("--out", type=click.Path(path_type=Path), default=OUT / "budget", help="For the model and the reports.")
def main(rows: tuple[str, ...], budget: float, tokens: int, shape: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if "attention" in (rows or ROWS):
        arguments = (
            "--budget",
            f"{budget:g}s",
            "--",
            sys.executable,
            "-m",
            "bench.workloads.long_attention",
            str(tokens),
        )
        _tune(f"tune --budget {budget:g}s, attention over {tokens} tokens", arguments, out / "attention.json")
    if "gguf" in (rows or ROWS):
        if not (model := out / f"{shape}-Q4_K_M.gguf").exists():
            gguf_files.write(partial := model.with_suffix(".partial"), gguf_files.SHAPES[shape], "Q4_K_M")
            partial.rename(model)
        _tune(f"tune --gguf, {shape} in Q4_K_M", ("--gguf", str(model.resolve())), out / "gguf.json")


def _tune(title: str, arguments: Sequence[str], report: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds, printed = wall_time([*AUTOTUNE, "tune", "--json", *arguments], environment("CPU", Path(folder)))
    report.write_text(printed)
    [target] = json.loads(printed)["targets"]
    searched = sum(kernel["share"] for kernel in target["kernels"] if kernel["state"] in ("tuned", "default"))
    click.echo(
        f"{title}: {seconds:.1f} s from launch to exit\n"
        f"  {target['spent_s']:.1f} s of it went to the search, for {target['trials']} trials\n"
        f"  {show_seconds(target['default_s'])} by default and {show_seconds(target['tuned_s'])} tuned, "
        f"of which {searched:.0%} was searched"
    )


if __name__ == "__main__":
    main()
