"""Records with recipes, in the programs that use them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.compiler.kernel.layers import with_layer
from autotune.db import wire
from autotune.model.candidate import BARE, Candidate, Opt, Recipe
from autotune.model.record import CHECK_VERSION, Record, Verdict
from tests.support import Serving, changed, gated, instance_of, program, record_of

TILES = Recipe.of("tiles", side=0, lanes=8, vectors=2, rows=6, width=32, height=64, depth=64, pack=0)
SPLIT = Recipe("split", (), (Candidate((Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 8))), Candidate.of(TILES)))
BOTH = pytest.mark.parametrize(
    ("recipe", "runs"), [(TILES, ["tiles"]), (SPLIT, ["r", "tiles"])], ids=["tiles", "split"]
)


@pytest.fixture
def hold(store, measurer):
    instance = instance_of(gated())
    store.put_kernels([instance.kernel])

    def write(recipe, is_checked=True):
        opts = (Opt("UPCAST", 0, 2),)
        programs = [
            measurer.served(instance, each) for each in (Candidate(opts), Candidate.of(recipe))[: 1 + is_checked]
        ]
        plain = record_of(instance.kernel.key, measurer.device.target, Verdict.TUNED, opts, 3.0, 1.0)
        binaries = programs[0].binary, programs[-1].binary
        record = changed(plain, check=CHECK_VERSION, recipe=recipe, binaries=binaries, opts_s=2.0, shape="20x24")
        assert store.replace_record(with_layer(record, instance.kernel), store.records([record.pair])[0][1])
        return record

    return write


@BOTH
def test_it_runs_eagerly_and_at_a_nearby_size(hold, cli, recipe, runs):
    hold(recipe)
    for rows, state in ((20, "tuned"), (36, "nearby")):
        result = cli.run(*program("gated.py", rows), flags=["--nearby"])
        assert (json.loads(result.stdout), result.stats[state], result.stats["errors"]) == (runs, 1, 0)


def test_tasks_get_threads_at_a_nearby_size_and_when_they_are_swapped_in(hold, cli):
    autotune, flags = Path(sys.executable).with_name("autotune"), ["--threads", "2", "--exact"]
    with Serving(autotune, "run", "--live", *flags, "--", *program("gated.py", 20, "jit", "serve", "count")) as server:
        assert server.step() == ["r", 0]
        hold(TILES.with_numbers(grain=1))
        server.until(lambda runs: runs == ["tiles", 1])
    result = cli.run(*program("gated.py", 36, "count"), flags=["--nearby", *flags])
    assert (json.loads(result.stdout), result.stats["nearby"]) == (["tiles", 1], 1)


def test_a_captured_jit_swaps_recipes_in(hold):
    autotune = Path(sys.executable).with_name("autotune")
    with Serving(autotune, "run", "--live", "--exact", "--", *program("gated.py", 20, "jit", "serve")) as server:
        assert server.step() == ["r"]
        hold(SPLIT)
        server.until(lambda runs: runs == ["r", "tiles"])
        hold(TILES)
        server.until(lambda runs: runs == ["tiles"])


def test_replay_gives_a_saved_jit_its_recipe_and_plain_tinygrad_runs_it(hold, warm_cli, tmp_path):
    hold(TILES)
    assert json.loads(warm_cli.run(*program("gated.py", 20, "save", "old.pkl")).stdout) == ["tiles"]
    hold(in_tasks := replace(SPLIT, parts=(SPLIT.parts[0], Candidate.of(TILES.with_numbers(grain=1)))))
    [row] = warm_cli.json("replay", "old.pkl", "--validate", "-o", "new.pkl")["kernels"]
    assert (row["kind"], row["recipe"], row["valid"]) == ("split", str(in_tasks), True)
    loaded = subprocess.check_output(program("gated.py", 20, "count", "load", tmp_path / "new.pkl"))
    assert json.loads(loaded) == ["r", "tiles", 0]


def test_stock_beam_gets_the_opts_of_a_record_with_a_recipe(hold, cli, tmp_path):
    hold(TILES)
    env = {"CACHEDB": str(tmp_path / "cache.db")}
    assert "only the opts of 1 records" in cli("store", "export", "--tinygrad-cache", env=env).stderr
    stock = os.environ | env | {"BEAM": "2", "BEAM_DEBUG": "1"}
    assert subprocess.check_output(program("gated.py", 20), env=stock) == b'["r"]\n'


def test_the_parts_in_a_saved_jit_can_be_replayed(hold, warm_cli):
    hold(SPLIT)
    warm_cli.run(*program("gated.py", 20, "save", "old.pkl"))
    rows = warm_cli.json("replay", "old.pkl", "--validate", "--budget", "0.1s")["kernels"]
    assert [(row["label"], row["valid"]) for row in rows] == [("matmul", True)] * 2


def test_a_number_that_no_longer_exists_maps_to_the_nearest(hold, cli):
    hold(TILES.with_numbers(depth=70, long_gone=1), is_checked=False)
    result = cli.run(*program("gated.py", 20))
    assert (json.loads(result.stdout), result.stats["errors"]) == (["tiles"], 0)


@pytest.mark.parametrize(
    ("recipe", "why"),
    [
        (replace(TILES, kind="long gone"), "has no recipe called 'long gone'"),
        (replace(SPLIT, parts=(Candidate((Opt("UPCAST", 0, 7),)), BARE)), "does not compile"),
    ],
    ids=["an unknown kind", "illegal opts"],
)
def test_a_recipe_that_cannot_be_built_leaves_the_opts(hold, cli, recipe, why):
    hold(recipe, is_checked=False)
    result = cli.run(*program("gated.py", 20))
    assert (json.loads(result.stdout), result.stats["tuned"], result.stats["errors"]) == (["r"], 1, 1)
    assert why in result.stderr
    assert "used its opts" in result.stderr


@pytest.mark.parametrize(
    ("refused", "state", "problem"),
    [
        (1, "tuned", "recipe does not load (undefined symbol __helper); used its opts"),
        (2, "misses", "opts do not load (undefined symbol __helper); used tinygrad's default"),
    ],
    ids=["its recipe", "its opts too"],
)
def test_a_record_that_does_not_load_on_this_machine_leaves_the_program_running(hold, cli, refused, state, problem):
    hold(TILES)
    result = cli.run(*program("gated.py", 20, "refuse", refused))
    assert (json.loads(result.stdout), result.stats[state], result.stats["errors"]) == (["r"], 1, 1)
    assert problem in result.stderr


def test_the_store_names_the_kind_and_keeps_the_opts_for_other_readers(hold, warm_cli):
    record = hold(SPLIT)
    [listed] = warm_cli.json("store ls")
    assert (listed["kind"], listed["recipe"], listed["opts"]) == ("split", str(SPLIT), ["UPCAST(0,2)"])
    assert (
        f"tuned: split [UPCAST(0,4) UPCAST(1,8)] [{TILES}]\nbest opts: UPCAST(0,2)" in warm_cli("store", "show").stdout
    )
    assert wire.unpack(Record, wire.pack(record)) == record
