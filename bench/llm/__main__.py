"""Quantised models, tuned by the default command, beside llama.cpp and onnxruntime on as many threads.

Each model is tuned with empty caches, or with --no-tune runs on instant kernels. Both engines are then timed in turn.
It needs llama-cpp-python, built for this CPU: pip builds it so unless told otherwise. Run nothing else meanwhile.
"""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from autotune.system.cores import usable_cores
from autotune.workloads.gguf import EARLIER_TOKENS, TURN_TOKENS
from bench.llm import gguf_files
from bench.llm.paced import LONGEST_CONTEXT, ONNX_TOKENS
from bench.timing.launch import AUTOTUNE, OUT, ROOT, environment, wall_time

_PACED = sys.executable, "-m", "bench.llm.paced"
_LEAST_ROUNDS = 5
Times = list[dict[str, float]]


class Model:
    def __init__(self, path: Path, peer: str, folder: Path, keep: bool) -> None:
        """With `keep`, the records and caches of an earlier run stay."""
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
        self._path, self._peer, self._env = path, peer, environment("CPU", folder)
        self._folder = folder
        self.reported_s: float | None = None  # the tuned time of one call, as the report has it

    def tune(self, *arguments: str) -> None:
        seconds, printed = wall_time([*AUTOTUNE, "tune", "--json", *arguments], self._env)
        (self._folder / "report.json").write_text(printed)
        self.reported_s = json.loads(printed)["targets"][0]["tuned_s"]
        click.echo(f"  tuned in {seconds:.0f} s")

    def says_the_same_words(self) -> bool:
        command = *_PACED, "words", str(self._path), "1"
        return wall_time(command, self._env)[1] == wall_time([*AUTOTUNE, "run", "--", *command], self._env)[1]

    def times(self, threads: int, seconds: float, context: int = EARLIER_TOKENS) -> tuple[Times, Times]:
        """Ours and the peer's, round by round."""
        run = *AUTOTUNE, "run", "--threads", str(threads), "--"
        engines = [*run, *_PACED, "tinygrad"], [*_PACED, self._peer]
        processes = [_start([*each, str(self._path), str(threads), str(context)], self._env) for each in engines]
        found: tuple[Times, Times] = [], []
        end = time.monotonic() + seconds
        while len(found[0]) < _LEAST_ROUNDS or time.monotonic() < end:
            for process, rounds in zip(processes, found):
                assert process.stdout
                time.sleep(0.02)  # for the other's threads to stop spinning
                print(file=process.stdin, flush=True)
                rounds.append(json.loads(process.stdout.readline()))
        for process in processes:
            process.communicate()
        return found


def _start(command: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[str]:
    process = subprocess.Popen(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if not process.stdout or process.stdout.readline() != "ready\n":
        raise SystemExit(f"{' '.join(command)} did not start")
    return process


def _median(times: Times, phase: str) -> float:
    return statistics.median(each[phase] for each in times)


def _speed_over_peer(ours: Times, theirs: Times, phase: str) -> float:
    return statistics.median(b[phase] / a[phase] for a, b in zip(ours, theirs))


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(list(gguf_files.SHAPES)), default="1b", show_default=True)
@click.option("--format", "formats", type=click.Choice(gguf_files.FORMATS), multiple=True)
@click.option("--onnx", type=Path, help="Time this file instead: Xenova/all-MiniLM-L6-v2's onnx/model_quantized.onnx.")
@click.option("--threads", "counts", multiple=True, type=int, help="By default one, and all cores.")
@click.option("--seconds", default=15.0, show_default=True, help="Of timing, for each model and number of threads.")
@click.option("--tune/--no-tune", default=True, help="Without tuning, the store is empty and instant kernels run.")
@click.option(
    "--context",
    type=click.IntRange(1, LONGEST_CONTEXT),
    default=EARLIER_TOKENS,
    show_default=True,
    help="The tokens that come before each timed turn.",
)
@click.option("--words/--no-words", default=True, help="Also run it on stock tinygrad, and compare the replies.")
@click.option("--keep", is_flag=True, help="Keep an earlier run's records. The time to tune then means nothing.")
@click.option("--out", type=Path, default=OUT)
def main(
    shape: str,
    formats: tuple[str, ...],
    onnx: Path | None,
    counts: tuple[int, ...],
    seconds: float,
    tune: bool,
    context: int,
    words: bool,
    keep: bool,
    out: Path,
) -> None:
    counts = counts or tuple(sorted({1, usable_cores()}))
    suffix = "" if tune else "-untuned"  # of the folder, so that --keep never finds records there
    if onnx:
        click.echo(onnx.name)
        model = Model(onnx.absolute(), "onnxruntime", out / f"{onnx.stem}{suffix}", keep)
        if tune:
            model.tune("--onnx", str(onnx.absolute()), "--shape", f"input_ids=1x{ONNX_TOKENS}")
        for threads in counts:
            ours, theirs = model.times(threads, seconds)
            click.echo(
                f"  on {threads} threads: {_median(ours, 'step') * 1e3:.1f} ms, "
                f"{1 / _speed_over_peer(ours, theirs, 'step'):.2f}x onnxruntime's time"
            )
        return
    ratios: dict[str, list[float]] = {}
    for format_ in formats or ("Q4_K_M", "Q8_0", "F16"):
        if not (path := out.absolute() / f"{shape}-{format_}.gguf").exists():
            out.mkdir(parents=True, exist_ok=True)
            gguf_files.write(path, gguf_files.SHAPES[shape], format_)
        click.echo(f"{path.stem}, after {context} tokens")
        model = Model(path, "llama.cpp", path.with_name(f"{path.stem}{suffix}"), keep)
        if tune:
            model.tune("--gguf", str(path))
        if words and not model.says_the_same_words():
            raise SystemExit("with autotune, it says other words")
        for threads in counts:
            ours, theirs = model.times(threads, seconds, context)
            for phase, tokens in (("decoding", 1), ("prompt", TURN_TOKENS)):
                speeds = " against ".join(f"{tokens / _median(each, phase):.1f}" for each in (ours, theirs))
                (own := ratios.setdefault(f"{phase} on {threads} threads", [])).append(
                    _speed_over_peer(ours, theirs, phase)
                )
                click.echo(f"  {phase} on {threads} threads: {speeds} tokens a second, {own[-1]:.2f}x")
            if model.reported_s and (threads, context) == (usable_cores(), EARLIER_TOKENS):  # as it was tuned
                turn_s = _median(ours, "prompt") + TURN_TOKENS * _median(ours, "decoding")
                click.echo(f"  the report's time for a turn, over that: {model.reported_s / turn_s:.2f}x")
    for name, each in ratios.items():
        click.echo(f"{name}, over llama.cpp: {statistics.geometric_mean(each):.2f}x")


if __name__ == "__main__":
    main()
