"""`autotune ranker fit`, on stored trials of a made-up device that the shipped rankers get wrong."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from autotune.cli.ranker import ranker
from autotune.errors import AutotuneError, FormatError
from autotune.fleet.slices.history_cache import HistoryCache
from autotune.maintenance.rankers import fit_all, searched_kernels
from autotune.model.progress import Progress
from autotune.model.record import Verdict
from autotune.model.text import digest
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost import holding_out, rankers
from autotune.tune.cost.model import CostModel
from autotune.tune.cost.scored_space import OWN, ScoredSpace
from autotune.tune.space import variants
from autotune.tune.space.moves import Space
from tests.made_up_kernels import matmul_structure
from tests.support import HARDWARE, record_of


def likes_tiles_of_six(nest):
    return 1 + abs(np.log2(nest.tile) - 2.6)


def search(store, numbers, workload="", label="matmul", cost=likes_tiles_of_six, inner=None, layer="", count=20):
    """Kernels with the same `inner` are one layer at several sizes."""
    for number in numbers:
        structure, rng = matmul_structure(48 * (1 + number), 96, inner or 64 * (1 + number)), random.Random(number)
        space = Space(structure)
        trials = [Trial((), Outcome.TIMED, 1.0)] + [
            Trial(
                space.opts(variant),
                Outcome.TIMED,
                cost(space.nest(variant)) / cost(space.nest(())) * rng.uniform(1, 1.05),
            )
            for variant in rng.sample(variants.seeds(space), count)
        ]
        record = record_of(digest(number) * 4, HARDWARE, Verdict.UNSEARCHED, (), 1e-3, 1e-3)
        record = replace(record, label=label, layer=layer)
        store.start_history(record, trials, structure, Progress(0.0, record))
        if workload:
            store.name_workload(workload, [record.kernel])


def fit():
    [result] = json.loads(CliRunner().invoke(ranker, ["fit", "--device", "cpu", "--json"]).stdout)
    return result


def kernels_of(store):
    return searched_kernels(store, "CPU")[HARDWARE]


def test_a_better_ranker_is_stored_and_a_running_worker_takes_it_up(store):
    histories, structure = HistoryCache(store, HARDWARE), matmul_structure(80, 64, 64)

    def favourite():
        histories.refresh()
        scored = histories.scored(structure)
        seeds = variants.seeds(scored.space)
        return scored.space.nest(seeds[scored.describe(seeds)[0][:, 0].argmin()]).tile

    search(store, range(4), "first")
    assert "there are 4" in fit()["detail"]
    assert favourite() >= 16
    search(store, range(4, 8), "second")
    result = fit()
    assert result["stored"] and result["fitted"] < result["current"] and result["held_out"] == "workloads"
    assert 4 <= favourite() <= 8
    assert "there are 0" in fit()["detail"]  # it is never judged on the kernels that it was fitted on
    pair = store.recently_searched("CPU", 1)[0]
    assert histories.history(pair, store.progress([pair])[0]).taught_the_ranker


def test_a_ranker_that_misleads_another_workload_is_not_stored(store):
    search(store, range(4), "first")
    search(store, range(4, 8), "second", cost=lambda nest: 1 / nest.tile)
    result = fit()
    assert result["fitted"] and not result["stored"] and not store.learned(HARDWARE, "ranker")


def test_with_one_workload_kinds_of_layer_are_held_out(store):
    search(store, range(3), "only")
    search(store, range(3, 5), "only", label="matmul+exp")
    assert "too much alike" in fit()["detail"]
    search(store, range(5, 8), "only", label="conv")
    assert fit()["held_out"] == "kinds of layer"


@pytest.mark.parametrize("alike", [{"inner": 128}, {"layer": "the same"}])
def test_a_model_at_another_size_does_not_count_as_another_workload(store, alike):
    search(store, range(3), "batch 1", **alike)
    search(store, range(3, 6), "batch 2", **alike)
    assert "too much alike" in fit()["detail"]


def test_a_workload_with_too_few_trials_for_a_tree_can_be_held_against_another(store):
    search(store, range(5), "large")
    search(store, [5], "small", count=3)
    result = fit()
    assert (result["held_out"], result["stored"]) == ("workloads", False)


def test_no_kernel_of_a_held_out_workload_is_fitted_on(store):
    search(store, range(2), "a")
    search(store, range(2, 4), "b")
    store.name_workload("b", [digest(0) * 4])
    folds = holding_out.by_workload(kernels_of(store), kernels_of(store))
    assert [(len(fold.held_out), len(fold.rest)) for fold in folds] == [(2, 2), (2, 1)]


@pytest.mark.parametrize(
    ("gains", "clear", "loses"),
    [([[0.3, 0.2], [0.1, 0.2]], True, False), ([[0.5, -0.4], [0, 0]], False, False), ([[1] * 9, [-0.1]], True, True)],
)
def test_a_gain_must_stand_out_from_the_noise_and_cost_no_workload(gains, clear, loses):
    comparison = holding_out.Comparison([1 + np.array(each) for each in gains], [np.ones(len(each)) for each in gains])
    assert (comparison.gains_clearly, comparison.loses_a_fold) == (clear, loses)


def test_a_search_is_no_surer_for_the_trials_that_taught_its_ranker_and_drops_one_that_misleads(store):
    search(store, range(3), "taught")
    taught = kernels_of(store)
    search(store, [3], "new", cost=lambda nest: 1 / nest.tile)
    [new], own = (each for each in kernels_of(store) if "new" in each.workloads), holding_out.fit(taught)

    def model(ranker, trials):
        history = new.history_with(ranker)
        return CostModel(history.with_trials(history.trials[:trials]), [each.history_with(ranker) for each in taught])

    seeds = variants.seeds(new.history.scored.space)
    assert model(own, 1).predict(seeds)[1].mean() > 0.8 * model(None, 1).predict(seeds)[1].mean()
    assert model(own, 1).trust[OWN] == pytest.approx(0.5)
    assert model(own, 6).trust[OWN] < 0.1


def test_a_device_with_workgroups_keeps_its_probes_beside_its_own_ranker():
    assert ScoredSpace(matmul_structure(gpu=True), rankers.rules_alone(0.5)).has_second_opinion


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
