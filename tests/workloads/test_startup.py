"""Which kernels only set a program up."""

import pytest

from autotune.model.workload import Sighting
from autotune.workloads.tally import Tally
from tests.support import program

TABLE, LAYER, OTHER = ("table", "4096x64", 1), ("layer", "64x64 / 64", 4), ("other", "32x64 / 64", 1)
ENCODER, MODEL, PRINT = ("encoder", "256x64 / 64", 4), ("model", "512x512 / 512", 1), ("print", "10", 1)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([[TABLE], [LAYER], [LAYER], [LAYER]], ["table"]),
        ([[TABLE, LAYER], [LAYER], [LAYER]], ["table"]),
        ([[TABLE], [LAYER], [OTHER]], []),
        ([[LAYER], [LAYER], [LAYER], [OTHER]], []),
        ([[TABLE, ENCODER], [LAYER], [LAYER], [LAYER]], ["table"]),
        ([[MODEL], [PRINT], [PRINT], [PRINT]], []),
    ],
    ids=["before", "in the first step", "no loop", "after", "an encoder", "a slight loop"],
)
def test_it_ran_once_before_the_loop(steps, expected):
    tally = Tally()
    for step in steps:
        tally.add(Sighting(name.encode(), name, shape, (), calls, {}) for name, shape, calls in step)
    assert [each.label for each in tally.workload("", is_a_program=True).entries if each.startup] == expected


@pytest.mark.usefixtures("candidates_win")
def test_a_rotary_table_is_last_in_the_report_and_needs_no_coverage_and_is_searched_only_by_its_id(warm_cli):
    report = warm_cli.json("tune", "--budget", "0.01s", "--", *program("rotary.py"))
    [target] = report["targets"]
    step, table = target["kernels"]
    assert (step["startup"], step["share"], target["tuned_s"]) == (False, 1, step["calls"] * step["tuned_s"])
    assert (table["startup"], table["trials"], table["default_s"] > 0) == (True, 0, True)
    assert "1 kernel ran only at start-up" in warm_cli("report", report["id"]).stdout
    assert warm_cli.run(*program("rotary.py")).stats["covered"] == 1
    assert warm_cli.json("tune", "--kernel", table["kernel"], "--budget", "0.01s")["trials"] > 0
