"""The steps of bench/card/. Each yields its figures as it gets them, so that a failure loses none."""

from __future__ import annotations

import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gguf

from autotune.system.cores import usable_cores
from bench.card.runs import Failed, OutOfTime, Runs, Timing
from bench.card.sizes import FORMATS, LANGUAGE_MODEL
from bench.llm import gguf_files

Figure = tuple[str, Any]
Figures = Iterator[Figure]
_BUDGET_S = 15.0  # of a search whose time is not judged
_BUDGET_SHARES = 1 / 40, 1 / 15, 1 / 5  # of BEAM=2's time. They are tried in turn, until the model is as fast
_TOLERANCES = {"float32": 1e-3, "float16": 5e-2}  # of a whole model's output
_MOST_FUZZERS = 8
_FUZZERS = {  # each with the device that stands in for the simulated GPU, which computes nothing
    "cards": (("tests.fuzz.recipes", "--cards"), "PYTHON::sm_80"),
    "recipes": (("tests.fuzz.recipes",), "CPU"),
    "tensor-cores": (("tests.fuzz.opts", "--tensor-cores"), "PYTHON::sm_80"),
    "opts": (("tests.fuzz.opts",), "CPU"),
}


class Goal(NamedTuple):
    figure: str
    title: str
    must: float
    aim: float
    is_a_cost: bool = False  # less is better


class Step(NamedTuple):
    run: Callable[[Runs], Figures]
    share: float  # of the time. An early step's is generous, since what it leaves goes to the later ones
    goals: tuple[Goal, ...]


def layers(runs: Runs) -> Figures:
    """The copy is tuned too. Its bandwidth counts what it reads and what it writes."""
    tuned = yield from _tune_and_serve(runs, "layers")
    copy = 2 * runs.sizes.layers * runs.sizes.copied_bytes / tuned.seconds["copy"]
    yield "copy_bytes_a_second", copy
    rows, terms = runs.sizes.layer
    for name in FORMATS:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        yield name, runs.sizes.layers * rows * terms // weights * size / tuned.seconds[name] / copy


def decoding(runs: Runs) -> Figures:
    runs = replace(runs, settings=runs.sizes.language_settings)
    runs.folder.mkdir(parents=True, exist_ok=True)
    gguf_files.write(path := runs.folder / LANGUAGE_MODEL, runs.sizes.language_model, runs.sizes.language_format)
    try:
        tuned = yield from _tune_and_serve(runs, "decoding")
        stock = runs.timed("decoding", "stock", JITBEAM="2", **runs.sizes.beam)
    finally:
        path.unlink()
    yield "stock_s", stock.seconds
    yield "over_stock", stock.seconds["token"] / tuned.seconds["token"]


def bert(runs: Runs) -> Figures:
    """Both start with empty caches, and are timed from launch to exit."""
    runs.forget("stock")
    settings = {"BEAM": "2", **runs.sizes.beam}
    yield "stock_tuning_s", (stock_s := runs.start("stock", "search", runs.program("bert", None), **settings))
    stock = runs.timed("bert", "stock", **settings)
    yield "stock_s", stock.seconds
    for at, share in enumerate(_BUDGET_SHARES):
        run = f"tuned-{at + 1}"
        yield run, (tuning := runs.tune(run, max(0.5, share * stock_s), _model_arguments(runs, "bert")))
        tuned = yield from _serve(runs, "bert", run, stock)
        if tuned.seconds["step"] <= stock.seconds["step"]:
            yield "tuning_time", tuning["wall_s"] / stock_s
            return
    raise Failed(f"its model was still slower than BEAM=2's after {tuning['wall_s'] / stock_s:.2f} of the time")


def bert_half(runs: Runs) -> Figures:
    yield "tuned", runs.tune("tuned", _BUDGET_S, _model_arguments(runs, "bert-half"))
    tuned = yield from _serve(runs, "bert-half", "tuned", None)
    stock = runs.timed("bert-half", "stock", BEAM="2", **runs.sizes.beam)
    yield "stock_s", stock.seconds
    yield from _compare(runs, "tuned", tuned, stock, "float16")
    yield "over_stock", stock.seconds["step"] / tuned.seconds["step"]


def fuzz(runs: Runs) -> Figures:
    """Each fuzzer runs until its part of the time is up."""
    processes = min(_MOST_FUZZERS, usable_cores()) if runs.card.is_real and not runs.card.is_exclusive else 1
    options = "--pairs", str(runs.sizes.fuzzed_pairs), "--processes", str(processes), "--verbose"
    missed, faults = 0, []
    for at, (name, (command, stand_in)) in enumerate(_FUZZERS.items()):
        device = stand_in if runs.card.is_simulated else runs.card.dev or runs.card.name
        now = time.monotonic()
        its_turn = replace(runs, deadline=now + (runs.deadline - now) / (len(_FUZZERS) - at))
        try:
            its_turn.start("fuzzers", name, [sys.executable, "-m", *command, "--device", device, *options])
        except OutOfTime:
            pass
        except Failed as error:
            faults.append(str(error))
        lines = [each for each in runs.printed("fuzzers", name).splitlines() if f": {device}, " in each]
        yield name, (verdicts := Counter(line.partition(":")[0] for line in lines))
        missed += verdicts["MISJUDGED by the check"]
        faults += [line for line in lines if line[0].isupper()] if lines else [f"no pair of {name} was tried"]
    yield "misjudged", missed
    if faults:
        raise Failed("; ".join(faults))


def _tune_and_serve(runs: Runs, program: str) -> Generator[Figure, None, Timing]:
    """The reference for its output is the untuned run that `tune` makes to see the kernels."""
    yield "tuned", runs.tune("tuned", _BUDGET_S, ["--", *runs.program(program, "tuned")])
    return (yield from _serve(runs, program, "tuned", runs.result("tuned")))


def _serve(runs: Runs, program: str, run: str, reference: Timing | None) -> Generator[Figure, None, Timing]:
    tuned, stats = runs.served(program, run)
    yield f"{run}_s", tuned.seconds
    yield f"{run}_hits", {name: stats[name] for name in ("hits", "misses")}
    if reference:
        yield from _compare(runs, run, tuned, reference, "float32")
    return tuned


def _compare(runs: Runs, run: str, tuned: Timing, reference: Timing, dtype: str) -> Figures:
    if not runs.card.is_simulated:
        yield f"{run}_output_error", (error := tuned.error(reference))
        if not error <= _TOLERANCES[dtype]:
            raise Failed(f"WRONG OUTPUT: that of {run} is off by {error:.1e} of the reference's largest value")


def _model_arguments(runs: Runs, program: str) -> list[str]:
    spec = runs.sizes.models[program]
    return ["--model", spec.name, "--dtype", spec.dtype, "--batch-size", str(spec.batch)]


_bandwidth = functools.partial(Goal, must=0.6, aim=0.85)
STEPS = {
    "layers": Step(
        layers, 120, tuple(_bandwidth(each, f"{each} matrix times vector, over a copy's bandwidth") for each in FORMATS)
    ),
    "fuzz": Step(fuzz, 35, (Goal("misjudged", "Fuzzed kernels that the check misjudged", 0, 0, True),)),
    "bert": Step(bert, 260, (Goal("tuning_time", "BERT-base float32: tuning time over BEAM=2's", 0.1, 0.05, True),)),
    "decoding": Step(decoding, 170, (Goal("over_stock", "Quantised decoding, over JITBEAM=2", 3, 10),)),
    "bert-half": Step(bert_half, 130, (Goal("over_stock", "BERT-base float16, over BEAM=2's model", 1, 1.3),)),
}
