"""Each benchmark at its smallest size. No figure is judged here."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
from click.testing import CliRunner

from autotune import settings
from autotune.db import exports
from autotune.tune.cost import rankers
from bench import amd_emulator
from bench.card import __main__ as card
from bench.card import steps as card_steps
from tests.support import DUMMY, ROOT, with_constants

pytestmark = pytest.mark.slow
SHORT_SEARCHES = with_constants(settings, DEFAULT_BUDGET_S=0.1)


def bench(name, *args):
    command = [sys.executable, "-m", f"bench.{name}", *map(str, args)]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=300, env=os.environ | SHORT_SEARCHES
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_speed(tmp_path):
    bench("speed", "tiny", "--repeats", 1, "--no-curve", "--launches", 1, "--seconds", 0, "--out", tmp_path)
    [result] = json.loads((tmp_path / "speed.json").read_text()).values()
    assert [(run["kind"], run["output_error"]) for run in result["runs"]] == [
        ("untuned", 0),
        ("stock", 0),
        ("default", 0),
    ]
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_with_no_card_its_figures_are_labelled_as_simulated_and_a_failed_step_loses_nothing(tmp_path, monkeypatch):
    def cut_short(runs):
        yield "early", 1
        runs.start("stock", "search", [sys.executable, "-c", "import time; time.sleep(600)"])

    def tuned(runs):
        yield "tuned", replace(runs, deadline=runs.deadline + 300).tune("tuned", 0.1, DUMMY)
        yield "over_stock", 2.0

    monkeypatch.setitem(card.STEPS, "layers", card.STEPS["layers"]._replace(run=cut_short))
    monkeypatch.setitem(card.STEPS, "bert-half", card.STEPS["bert-half"]._replace(run=tuned))
    done = CliRunner().invoke(card.main, ["layers", "bert-half", "--minutes", "0.001", "--out", str(tmp_path)])
    saved = json.loads((tmp_path / "card.json").read_text())
    assert (done.exit_code, saved["simulated"], saved["steps"]["layers"]["early"]) == (1, True, 1)
    assert "layers FAILED: stock's search was stopped" in done.output
    assert re.search(r"SIMULATED: BERT-base float16.*: 2 .*: not judged", done.output)
    assert exports.read(tmp_path / "bert-half" / "tuned.trials").items


def test_a_card_that_does_not_open_is_named(tmp_path):
    done = CliRunner().invoke(card.main, ["--device", "NOSUCH", "--out", str(tmp_path)])
    assert done.exit_code == 1 and "NOSUCH does not open" in done.output


def test_starts_are_timed_with_empty_and_warm_caches(tmp_path, monkeypatch):
    model = '<ir_version: 8, opset_import: ["": 17]> g (float[1,3,4,4] pixel_values) => (float[1,3,4,4] y) {'
    onnx.save(onnx.parser.parse_model(model + "y = Relu(pixel_values) }"), tmp_path / "resnet50.onnx")
    monkeypatch.setenv("BENCH_MODELS", str(tmp_path))
    assert re.search(r"mean, empty caches: \d.*\n.*warm caches: \d", bench("startup", "resnet50,side=4", "--rounds", 1))


def test_instant_kernels_are_timed_beside_stock_and_a_store_that_is_tuned_once(tmp_path):
    first, second = (bench("instant", "tiny", "--seconds", 0, "--out", tmp_path) for _ in range(2))
    assert "tuned in" in first and "tuned in" not in second
    assert re.search(r"outputs off by 0e\+00\n(?s:.*)instant over tuned, geometric mean: \d", second)


def test_a_ranker_is_rebuilt(tmp_path):
    data = "--data", tmp_path / "trials"
    for seed in (0, 1):
        bench("ranker", "collect", "--minutes", 0, "--trials", 1, "--seed", seed, *data)
    assert "held-out" in bench("ranker", "fit", *data, "--output", tmp_path / "ranker")
    assert rankers.load((tmp_path / "ranker").read_bytes()).cpu_share == 1


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("scale --workers 2 --kernels 4 --seconds 1.2 --records 4000", r"linear throughput(?s:.*)a record takes"),
        ("nearby dummy 8 16 --budget 0.1", r"of the gain is kept; \d+ of \d+ refitted"),
        ("travel clang clang --seconds 0 --kernels 1", r"of \d+ lose\nthe first check takes \d"),
        ("live tiny --budget 0.1 --limit 0 --out {out}", r"a restarted loop's time at first"),
        ("threads tiny --seconds 0 --no-crowd --out {out}", r"a hand-over .* us(?s:.*)one thread: \d"),
        ("budget attention --tokens 16 --budget 0.1 --out {out}", r"\d s from launch to exit"),
        ("large_store --records 50 --rounds 1", r"show, with it running: \d"),
        ("policy tiny --trials 1 --output {out}/policy.json", r"rl on tiny's 1 kernels"),
    ],
    ids=lambda value: value.split()[0],
)
def test_it_prints_its_figures(command, expected, tmp_path):
    assert re.search(expected, bench(*command.format(out=tmp_path).split()))


@pytest.mark.parametrize(("is_exclusive", "processes"), [(True, "1"), (False, "8")])
def test_a_gpu_that_one_process_may_open_is_fuzzed_by_one(tmp_path, monkeypatch, is_exclusive, processes):
    commands = []
    monkeypatch.setattr(card_steps, "usable_cores", lambda: 16)
    monkeypatch.setattr(card.Runs, "start", lambda runs, run, log, command: commands.append(command))
    monkeypatch.setattr(card.Runs, "printed", lambda *_: "right: AMD, a kernel")
    list(card_steps.fuzz(card.Runs(card.Card("AMD", "AMD", "", True, is_exclusive), "small", tmp_path, 0.0)))
    assert {command[command.index("--processes") + 1] for command in commands} == {processes}


def test_the_amd_emulator_must_come_from_a_checkout_that_it_knows(tmp_path):
    assert "name a git checkout of tinygrad" in CliRunner().invoke(amd_emulator.main, [str(tmp_path)]).output
    for name in ("test/mockgpu/amd", "test/amd", "extra/hip_gpu_driver"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "test/mockgpu/amd/emu.py").touch()
    assert "has changed; check out" in CliRunner().invoke(amd_emulator.main, [str(tmp_path)]).output
