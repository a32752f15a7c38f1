"""`autotune policy train` and `autotune policy evaluate`."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import INTERRUPTED, options, output
from autotune.compiler.device.devices import DeviceName
from autotune.errors import AutotuneError, UsageError
from autotune.learn.ppo_settings import Settings
from autotune.model.text import show_seconds
from autotune.system import files
from autotune.system.processes import drop_beam_and_debug, one_math_thread

if TYPE_CHECKING:
    from autotune.learn.evaluation import Evaluation
    from autotune.workloads.capture import WorkloadSource

_FILE = click.Path(dir_okay=False, path_type=Path)


def _setting_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for field in reversed(dataclasses.fields(Settings)):
        default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        # --batch-size belongs to the model.
        flag = "--train-batch-size" if field.name == "batch_size" else f"--{field.name.replace('_', '-')}"
        described = f"{field.metadata['help']} Default: {default}."
        command = click.option(flag, f"set_{field.name}", metavar="N", help=described)(command)
    return command


@click.group()
def policy() -> None:
    """Train and evaluate the policy of `--strategy rl`."""
    drop_beam_and_debug()


@policy.command()
@options.optional_workload
@click.option("--config", type=_FILE, metavar="FILE", help="Settings and workloads, as YAML. Flags win over it.")
@click.option("--from-store", is_flag=True, help="Also learn from every kernel that the fleet has searched.")
@click.option("--resume", type=_FILE, metavar="FILE", help="Go on from this checkpoint.")
@click.option(
    "--output", "-o", "path", type=_FILE, metavar="FILE", help="Default: the resumed one, or policy.safetensors."
)
@click.option("--publish", is_flag=True, help="Store the result as this target's policy, for `guided` and `rl`.")
@_setting_flags
@options.local_device
@options.redis
@options.as_json
def train(
    source: WorkloadSource | None,
    config: Path | None,
    from_store: bool,
    resume: Path | None,
    path: Path | None,
    publish: bool,
    device: str | None,
    url: str | None,
    as_json: bool,
    **flags: str | None,
) -> int:
    """Train a policy with masked PPO. It writes the checkpoint and a learning curve after every iteration."""
    one_math_thread()
    from autotune.learn import config as configs
    from autotune.tune.search import policy as policies

    in_file = configs.read(config) if config else configs.Config({})
    given = {name.removeprefix("set_"): text for name, text in flags.items() if text is not None}
    resumed = policies.load(policies.read_file(resume)) if resume else None
    inherited = {"layers": resumed.layers, "depth": resumed.depth} if resumed else {}
    values = {**inherited, **in_file.settings, **{name: configs.value_of(name, text) for name, text in given.items()}}
    settings, sources = Settings(**values), [*in_file.workloads, *([source] if source else [])]
    path, name = path or resume or Path("policy.safetensors"), DeviceName.chosen(device or in_file.device)
    if not sources and not from_store:
        raise UsageError("name what to learn from: a workload, `workloads` in --config, or --from-store")
    if resumed and len(resumed.curve) >= settings.iterations:
        raise UsageError(f"{resume} has had {len(resumed.curve)} iterations; pass a larger --iterations to go on")
    if path.exists() and not (resume and path.samefile(resume)):
        raise UsageError(f"{path} exists; go on from it with --resume, or name another file with --output")
    _require_folder(path)
    from autotune.learn import training

    job = training.Training(settings, sources, from_store, name, url, resumed, path, publish)
    try:
        with output.live_line() as show:
            trained = training.train(
                job,
                say=_say,
                show=lambda point: show(
                    f"iteration {point.iteration} of {settings.iterations}: {point.speedup:.2f}x, "
                    f"entropy {point.entropy:.2f}, {point.real_trials} real trials",
                    point.iteration / settings.iterations,
                ),
            )
    except KeyboardInterrupt:
        _say(f"stopped early; go on with --resume {path}" if path.exists() else "interrupted")
        return INTERRUPTED
    if as_json:
        output.print_json({"checkpoint": str(path), "curve": str(job.curve_path), **vars(trained.curve[-1])})
    else:
        click.echo(f"wrote {path} and {job.curve_path}; the last episodes averaged {trained.curve[-1].speedup:.2f}x")
    return 0


@policy.command()
@options.workload
@options.checkpoint
@click.option("--depth", type=click.IntRange(1, 32), metavar="N", help="The most opts. Default: as it was trained.")
@click.option("--output", "-o", "path", type=_FILE, default="results.json", show_default=True, metavar="FILE")
@click.option(
    "--num-workers", type=click.IntRange(0, 256), default=0, metavar="N", help="Processes that lower kernels."
)
@options.local_device
@options.as_json
def evaluate(
    source: WorkloadSource,
    checkpoint: bytes,
    depth: int | None,
    path: Path,
    num_workers: int,
    device: str | None,
    as_json: bool,
) -> None:
    """Roll a policy out greedily on each kernel, check the output, and time it beside tinygrad's default."""
    name = DeviceName.chosen(device)
    _require_folder(path)
    one_math_thread()
    from autotune.learn import evaluation
    from autotune.local.tune import capture_for
    from autotune.tune.measure.measurer import Measurer
    from autotune.tune.search import policy as policies
    from autotune.tune.search import strategies

    trained = policies.load(checkpoint)
    trained = dataclasses.replace(trained, depth=depth or trained.depth)
    results: list[Evaluation] = []
    with Measurer(name, num_workers) as measurer, output.live_line() as show:
        workload = capture_for(measurer, source, name)
        if caution := strategies.caution("rl", checkpoint, measurer.device.target.device):
            _say(caution)
        for result in evaluation.evaluate(measurer, trained, workload):
            if isinstance(result, AutotuneError):
                _say(f"skipped {result}")
                continue
            results.append(result)
            files.write_atomically(path, json.dumps(results, indent=2, default=dataclasses.asdict).encode() + b"\n")
            show(f"{result.prog}: {result.speedup:.2f}x", len(results) / len(workload.entries))
    if not results:
        raise AutotuneError(f"no kernel of {workload.name} could be timed")
    if seen := sum(not result.held_out for result in results):
        _say(f"the policy was trained on {seen} of these kernels, so they are not held out")
    (output.print_json if as_json else _print_results)(results)


def _print_results(results: list[Evaluation]) -> None:
    rows = (
        (each.prog, each.calls, show_seconds(each.default_s), f"{each.speedup:.2f}x", each.failure or each.schedule_str)
        for each in results
    )
    output.print_table("kernel,>calls,>default,>speed-up,opts", rows)
    seconds = [each.calls * each.default_s for each in results]
    total = sum(seconds) / sum(spent / each.speedup for spent, each in zip(seconds, results))
    mean = statistics.geometric_mean(each.speedup for each in results)
    click.echo(f"Geometric mean {mean:.2f}x; the whole workload {total:.2f}x")


def _require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")


def _say(text: str) -> None:
    click.echo(f"autotune: {text}", err=True)
