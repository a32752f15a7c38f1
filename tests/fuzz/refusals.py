"""Put right kernels through the check before first use: count those that it refuses, and time it.

The kernels are those of public models (see bench/public_models.py), of training steps, of quantised layers, or of
random layers. Each is built with the recipe that `run` would choose. It fails if one is refused.
"""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import click
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.nn.onnx import OnnxRunner

from autotune.compiler.codegen.lowering import Lowerer
from autotune.compiler.device import launch
from autotune.compiler.kernel import capture
from autotune.compiler.recipes.loops import Unfit
from autotune.model.candidate import Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Program
from autotune.model.workload import Sighting
from autotune.system.child import Child
from autotune.tune.measure.spot_check import SpotCheck
from bench import public_models
from bench.workloads import training_step
from tests import packed_kernels
from tests.fuzz import layers

_LIMIT_S = 600


class TimedCheck(SpotCheck):
    def timed(self, instance: KernelInstance, program: Program) -> tuple[str, float, bool]:
        """The reason, the processor time with a compiler's, and whether it needed the default."""
        self.open("CPU")
        self._has_built, start = False, time.process_time() + sum(os.times()[2:4])
        reason = self.why_wrong(instance.kernel, instance.flags, program.payload, program.candidate)
        return reason, time.process_time() + sum(os.times()[2:4]) - start, self._has_built

    def _default(self, instance: KernelInstance) -> Program:
        self._has_built = True
        return super()._default(instance)


def _public(name: str) -> list[Sighting]:
    runner, inputs = OnnxRunner(public_models.file_of(name)), public_models.inputs_of(public_models.MODELS[name], {})
    outputs = runner({each: Tensor(values).realize() for each, values in inputs.items()})
    return capture.of_tensors(each for each in list(outputs.values())[:1] if isinstance(each, Tensor))


def _training() -> list[Sighting]:
    step = training_step.make_step()
    with capture.dry_run() as seen:
        step()
    return seen


def _transformer_gradients(dtype: DType) -> list[Sighting]:
    empty = functools.partial(Tensor.empty, dtype=dtype)
    x, attention = empty(2, 128, 256), [empty(256, 256) for _ in range(4)]
    gain, up, down, head = empty(256), empty(1024, 256), empty(256, 1024), empty(2000, 256)
    q, k, v = (((x.layernorm() * gain) @ each.T).reshape(2, 128, 4, 64).transpose(1, 2) for each in attention[:3])
    x = x + q.scaled_dot_product_attention(k, v, is_causal=True).transpose(1, 2).reshape(x.shape) @ attention[3].T
    x = x + (x.layernorm() @ up.T).gelu() @ down.T
    loss = (x @ head.T).float().sparse_categorical_crossentropy(Tensor.empty(2, 128, dtype=dtypes.int))
    return capture.of_tensors([loss, *loss.gradient(*attention, gain, up, down, head)])


def _quantised() -> list[Sighting]:
    weights = [packed_kernels.sized_weights(name, 1536, 2048) for name in packed_kernels.MAIN_FORMATS]
    uses = [packed_kernels.USES[name] for name in ("decoding", "normed", "prompt")]
    return [seen for each in weights for use in uses for seen in capture.of_tensors([use(each, 32)])]


def _random_layers(seed: int) -> list[Sighting]:
    return [seen for name in layers.LAYERS for seen in capture.of_tensors([layers.random_layer(name, seed)[1]])]


SOURCES: dict[str, Callable[[], list[Sighting]]] = {
    **{name: functools.partial(_public, name) for name in public_models.MODELS},
    "training": _training,
    "bfloat16": functools.partial(_transformer_gradients, dtypes.bfloat16),
    "float16": functools.partial(_transformer_gradients, dtypes.float16),
    "quantised": _quantised,
}


def _candidates(lowerer: Lowerer, instance: KernelInstance, with_seeds: bool) -> Iterator[Candidate]:
    if guess := lowerer.guess(instance):
        yield guess
    for seed in lowerer.seeds(instance) if with_seeds else ():
        starts = zip(seed.recipe.parts, seed.parts)
        parts = tuple(Candidate.of(its[0].recipe) if its else part for part, (_, its) in starts)
        yield Candidate.of(replace(seed.recipe, parts=parts))


def _count(name: str, kernels: list[Sighting], lowerer: Lowerer, with_seeds: bool) -> int:
    programs = []
    for seen in {each.data: each for each in kernels if each.data}.values():
        instance = KernelInstance(Kernel(seen.data), seen.flags, tuple(sorted(seen.values.items())))
        for candidate in dict.fromkeys(_candidates(lowerer, instance, with_seeds)):
            with contextlib.suppress(Unfit):
                programs.append((seen, instance, lowerer.lower_as_served(instance, candidate)))
    child = Child(TimedCheck, {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.getcwd()})
    try:
        results = [child.call("timed", instance, program, timeout=_LIMIT_S) for _, instance, program in programs]
    finally:
        child.kill()
    for (seen, _, program), (reason, _, _) in zip(programs, results):
        if reason:
            click.echo(f"  REFUSED {seen.label} {seen.shape}, {program.recipe}: {reason}")
    reasons, seconds, defaults = zip(*results) if results else ((), (0.0,), ())
    refused = sum(map(bool, reasons))
    click.echo(
        f"{name}: {len(results)} checked, {refused} refused, {sum(defaults)} needed the default; "
        f"{statistics.median(seconds) * 1e3:.0f} ms at the median, {max(seconds) * 1e3:.0f} at most, "
        f"{sum(seconds):.1f} s in all"
    )
    return refused


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SOURCES)))
@click.option("--seeds", "with_seeds", is_flag=True, help="Also every recipe that a search would start from.")
@click.option("--layers", "rounds", default=0, help="Take this many random layers of each kind instead.")
def main(names: tuple[str, ...], with_seeds: bool, rounds: int) -> None:
    (lowerer := Lowerer()).use("CPU", launch.open_device("CPU").renderer)
    drawn = {f"layers {seed}": functools.partial(_random_layers, seed) for seed in range(rounds)}
    sources = {name: SOURCES[name] for name in names or (() if rounds else SOURCES)} | drawn
    if sum(_count(name, find(), lowerer, with_seeds) for name, find in sources.items()):
        raise SystemExit("the refusals above need a look")


if __name__ == "__main__":
    from tests.fuzz import refusals  # by a name that its child can import

    refusals.main()
