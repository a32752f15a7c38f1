"""`autotune ranker fit`, on stored trials of a made-up device that the shipped rankers get wrong."""

import json
import random
from dataclasses import replace

import pytest
import safetensors.numpy
from click.testing import CliRunner

from autotune.cli.ranker import ranker
from autotune.cost import rankers
from autotune.errors import AutotuneError, FormatError
from autotune.fleet.slices.history_cache import HistoryCache
from autotune.maintenance.rankers import fit_all
from autotune.space import variants
from autotune.space.moves import Space
from autotune.types import Outcome, Progress, Trial, Verdict, digest
from tests.made_up_kernels import matmul_structure
from tests.support import HARDWARE, record_of


def search(store, number):
    """On this device, every upcast output costs time."""
    structure, rng = matmul_structure(48 * (1 + number), 96, 128), random.Random(number)
    space = Space(structure)
    trials = [Trial((), Outcome.TIMED, 1.0)] + [
        Trial(space.opts(variant), Outcome.TIMED, space.nest(variant).tile * rng.uniform(1, 1.05))
        for variant in rng.sample(variants.seeds(space), 20)
    ]
    record = record_of(digest(number) * 4, HARDWARE, Verdict.UNSEARCHED, (), 1e-3, 1e-3)
    store.start_history(record, trials, structure, Progress(0.0, record))


def fit():
    [result] = json.loads(CliRunner().invoke(ranker, ["fit", "--device", "cpu", "--json"]).stdout)
    return result


def test_a_better_ranker_is_stored_and_a_running_worker_takes_it_up(store):
    histories, structure = HistoryCache(store, HARDWARE), matmul_structure(80, 64, 64)

    def favourite():
        histories.refresh()
        scored = histories.scored(structure)
        seeds = variants.seeds(scored.space)
        return scored.space.nest(seeds[scored.describe(seeds)[0][:, 0].argmin()]).tile

    for number in range(3):
        search(store, number)
    assert "there are 3" in fit()["detail"]
    assert favourite() >= 16
    for number in range(3, 8):
        search(store, number)
    result = fit()
    assert result["stored"] and result["fitted"] < result["current"] / 2
    assert favourite() <= 4
    assert "there are 0" in fit()["detail"]  # it is never judged on the kernels that it was fitted on


def test_a_damaged_ranker_is_left_unused(store, caplog):
    store.put_learned(HARDWARE, "ranker", rankers.shipped(False).data[:-9])
    (histories := HistoryCache(store, HARDWARE)).refresh()
    assert histories.scored(matmul_structure()).own_ranker is None
    assert "a stored ranker is damaged" in caplog.text


@pytest.mark.parametrize("name", ["roots", "feature", "children", "value"])
def test_a_ranker_whose_numbers_are_out_of_range_is_refused(name):
    shipped = rankers.shipped(False)
    with pytest.raises(FormatError, match="do not fit together"):
        rankers.load(replace(shipped, **{name: getattr(shipped, name) + 30000}).data)


def test_a_ranker_of_a_later_format_is_named():
    arrays = safetensors.numpy.load(rankers.shipped(False).data)
    with pytest.raises(FormatError, match="later format"):
        rankers.load(safetensors.numpy.save(arrays | {"format": arrays["format"] + 1}))


def test_with_no_trials_it_says_so(store):
    with pytest.raises(AutotuneError, match="no trials from CL"):
        fit_all(store, "CL")
