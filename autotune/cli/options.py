"""Options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from autotune import settings
from autotune.errors import UsageError
from autotune.system.processes import one_math_thread

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

redis = click.option("--redis", "url", metavar="URL", help="Default: AUTOTUNE_REDIS_URL, or the embedded Redis.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on stdout.")
local_device = click.option("--device", metavar="D", help="CPU, CL, AMD:1, ... Default: tinygrad's default device.")
stored_workload = click.option(
    "--workload", metavar="NAME", help="A script, a model, part of a workload's name, or a submission's id."
)
every_kernel = click.option("--all", "every", is_flag=True, help="List every kernel, and fold none into one row.")
_NAME_A_WORKLOAD = "name one workload: --model NAME, --onnx FILE, --gguf FILE, or a program as in `-- python app.py`"
_POSITIVE = click.IntRange(1, 1 << 31)


def _stacked(function: Callable[..., Any], *decorators: Decorator) -> Callable[..., Any]:
    return functools.reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), function)


def _read_checkpoint(_context: click.Context, _option: click.Parameter, path: Path | None) -> bytes:
    if path is None:
        return b""
    one_math_thread()
    from autotune.tune.search import policy

    return policy.read_file(path)


checkpoint = click.option(
    "--checkpoint",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_read_checkpoint,
    metavar="FILE",
    help="A policy of `autotune policy train`, for rl. Default: the shipped one.",
)


def optional_workload(command: Callable[..., Any]) -> Callable[..., Any]:
    return workload(command, required=False)


def require_a_workload(source: object, kernel: str | None) -> None:
    """For a command that may be given a stored kernel in its place."""
    if source is None and kernel is None:
        raise UsageError(f"{_NAME_A_WORKLOAD}; or name a stored kernel with --kernel ID")


def workload(command: Callable[..., Any], required: bool = True) -> Callable[..., Any]:
    """Add the options that name a workload. The command gets one `source`: a model, a file or a program."""
    from autotune.workloads.models import DTYPES, ModelSpec

    @functools.wraps(command)
    def with_source(
        model: str | None,
        onnx: str | None,
        gguf: str | None,
        max_context: int | None,
        shape: tuple[str, ...],
        program: tuple[str, ...],
        capture_for: str | None,
        workload_name: str | None,
        **given: Any,
    ) -> Any:
        from autotune.cli.capturing import CaptureAudience
        from autotune.db import workload_names
        from autotune.workloads.capture import Command
        from autotune.workloads.gguf import GgufFile
        from autotune.workloads.onnx import OnnxFile
        from autotune.workloads.watching import audience

        names = ("batch_size", "seq_len", "dtype", "train", "optimizer")
        chosen = {name: value for name in names if (value := given.pop(name)) not in (None, False)}
        if (model is not None) + (onnx is not None) + (gguf is not None) + bool(program) not in (1, required):
            raise UsageError(_NAME_A_WORKLOAD)
        if model is None and chosen:
            raise UsageError(f"--{next(iter(chosen)).replace('_', '-')} goes with --model")
        if onnx is None and shape:
            raise UsageError("--shape goes with --onnx")
        if gguf is None and max_context:
            raise UsageError("--max-context goes with --gguf")
        if capture_for is not None and not program:
            raise UsageError("--capture-for goes with a program, as in `--capture-for 30s -- python app.py`")
        if workload_name is not None and not program:
            raise UsageError("--name goes with a program, as in `--name nightly -- python app.py`")
        audience.set(CaptureAudience(may_go_on=bool(program)))
        if model is not None:
            return command(source=ModelSpec(model, **chosen), **given)
        if onnx is not None:
            return command(source=OnnxFile.parse(onnx, shape), **given)
        if gguf is not None:
            return command(source=GgufFile.parse(gguf, max_context), **given)
        limit_s = None if capture_for is None else settings.seconds(capture_for, "--capture-for")
        name = None if workload_name is None else workload_names.checked(workload_name)
        return command(source=Command(program, limit_s, name=name) if program else None, **given)

    return _stacked(
        with_source,
        click.option("--model", metavar="NAME", help="A built-in model; `autotune models` lists them."),
        click.option("--batch-size", type=_POSITIVE, metavar="N"),
        click.option("--seq-len", type=_POSITIVE, metavar="N"),
        click.option("--dtype", metavar="TYPE", help=f"{', '.join(DTYPES)}. Default: {DTYPES[0]}."),
        click.option("--train", is_flag=True, help="One training step: forward, loss, backward and optimizer."),
        click.option("--optimizer", metavar="NAME", help="With --train."),
        click.option("--onnx", metavar="FILE", help="An ONNX model."),
        click.option(
            "--shape",
            multiple=True,
            metavar="NAME=1x128",
            help="The size of a dynamic input or dimension. Several: NAME=1x64,1x128.",
        ),
        click.option("--gguf", metavar="FILE", help="A language model, as `python -m tinygrad.llm` runs it."),
        click.option(
            "--max-context", "--max_context", type=_POSITIVE, metavar="N", help="As for that app. Default: 4096."
        ),
        click.option("--capture-for", metavar="TIME", help="Stop the program then, as in 30s, and take what it ran."),
        click.option(
            "--name", "workload_name", metavar="NAME", help="The program's name. Default: its script, and a hash."
        ),
        click.argument("program", nargs=-1, metavar="[-- PROGRAM ...]"),
    )


def search_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    return _stacked(
        command,
        click.option("--beam-width", type=_POSITIVE, default=2, metavar="N", help="For beam. Default: 2."),
        click.option(
            "--rollouts", type=_POSITIVE, default=200, metavar="N", help="For mcts, per kernel. Default: 200."
        ),
        click.option("--seed", type=int, default=0, metavar="N", help="For mcts, rl and random."),
        checkpoint,
        click.option("--opts-only", is_flag=True, help="Only candidates that stock tinygrad can apply."),
    )


def terms(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that say how to tune. The command gets them as one `terms`."""
    from autotune.model.submission import STRATEGIES, Search, Terms

    @functools.wraps(command)
    def with_terms(
        strategy: str, budget: str | None, force: bool, priority: int, checkpoint: bytes, **given: Any
    ) -> Any:
        how = Search(strategy, **{name: given.pop(name) for name in ("beam_width", "rollouts", "seed", "opts_only")})
        budget_s = None if budget is None else settings.seconds(budget)
        return command(terms=Terms(how, budget_s, force, priority, checkpoint), **given)

    return _stacked(
        with_terms,
        click.option("--strategy", default=STRATEGIES[0], metavar="NAME", help=f"{', '.join(STRATEGIES)}."),
        click.option(
            "--budget",
            metavar="TIME",
            help="Worker time per target, as in 90s, 10m or 2h. Default: 2m, and guided stops once its gains dry up.",
        ),
        click.option(
            "--priority", type=int, default=1, metavar="N", help="Its weight in the fleet's time. Default: 1."
        ),
        search_settings,
        click.option("--force", is_flag=True, help="Measure afresh what is already tuned. Records stay unless beaten."),
    )
