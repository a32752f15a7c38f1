"""How recipes are proposed, and how they share a record with plain opts."""

from dataclasses import replace

import pytest
from tinygrad import Tensor

from autotune.model.candidate import Candidate, Recipe
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.submission import Search
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.race import RaceResult
from autotune.tune.search import guided
from autotune.tune.search.batches import batch
from autotune.tune.search.problem import Problem
from autotune.tune.search.trials import fastest, with_leaders
from tests.records import RIGHT, StoredSum
from tests.support import DUMMY, changed, gated, instance_of, matmul

ROWS, OTHER_ROWS = (Candidate.of(Recipe.of("rows", lanes=8, rows=rows)) for rows in (4, 2))


def play(measurer, tensor, rounds, timed, kinds=None):
    """A search on made-up times. `timed` gives each part's share of the default's time."""
    instance = instance_of(tensor)
    structure, default, _ = measurer.baseline(instance)
    seeds = [seed for seed in measurer.seeds(instance) if kinds is None or seed.recipe.kind in kinds]
    start, trials = History(ScoredSpace(structure), (), 1e-3), [default]
    for turn in range(rounds):
        [offer] = batch(guided.propose, Problem(start.with_trials(trials), Search(), seeds=seeds), 1)
        times = timed(offer.candidate)
        shares = tuple(each / sum(times) for each in times)
        trials.append(Trial.of(offer.candidate, Outcome.TIMED, sum(times), str(turn), shares=shares))
    assert len({trial.candidate for trial in trials}) == len(trials)
    return trials


def test_a_vector_kernel_comes_first_and_opts_still_get_a_try(measurer):
    def timed(candidate):
        return [0.1 if candidate.kind == "tiles" else 0.7]

    kinds = [trial.candidate.kind for trial in play(measurer, matmul(128, 64, 96), 10, timed)[1:]]
    assert kinds[0] == "tiles" and kinds.count("opts") in (1, 2)
    assert kinds.count("tiles") > len(kinds) / 2


def test_a_rewrite_that_only_draws_level_with_a_vector_kernel_is_soon_given_up(measurer):
    def timed(candidate):
        if candidate.kind == "transpose":
            return [0.01, 0.3 if candidate.recipe.parts[1].recipe else 1.0]
        return [0.3 if candidate.kind == "tiles" else 0.7]

    kinds = [trial.candidate.kind for trial in play(measurer, matmul(128, 64, 96), 25, timed)[1:]]
    assert 0 < kinds.count("transpose") < 10


def test_opts_take_over_where_the_vector_kernel_loses(measurer):
    trials = play(measurer, Tensor.empty(64, 256).sum(1), 6, lambda candidate: [3.0 if candidate.recipe else 0.9])
    assert [trial.candidate.kind for trial in trials[1:]].count("opts") >= 4


def test_the_best_of_each_part_are_put_together(measurer):
    seen = [], []

    def timed(candidate):
        if not candidate.recipe:
            return [1.0]
        for known, part in zip(seen, candidate.recipe.parts):
            known += [] if part in known else [part]
        # The first part's second candidate is its best, and the other's third.
        return [0.2 if seen[at].index(part) == at + 1 else 0.5 for at, part in enumerate(candidate.recipe.parts)]

    best = fastest(play(measurer, gated(64), 14, timed, kinds=["split"]))
    assert (best.recipe.parts, best.ratio) == ((seen[0][1], seen[1][2]), pytest.approx(0.4))


@pytest.fixture
def kernel(store, measurer, monkeypatch):
    """Its races go by `truth`, and are listed in `races`."""
    kernel = StoredSum(store, measurer)
    kernel.truth, kernel.races = {}, []

    def race(ours, rivals):
        kernel.races.append((ours, *rivals))
        ratios = tuple(kernel.truth[ours] / kernel.truth.get(rival, 1.0) for rival in rivals)
        return RaceResult(max(ratios) < 0.98, ratios, (1.0, *(kernel.truth.get(each) for each in rivals[1:])), 0.0)

    def found(ratios):
        kernel.truth |= ratios
        if not store.trials(kernel.pair):
            kernel.searched({})
        trials = [*store.trials(kernel.pair), *(Trial.of(c, Outcome.TIMED, r, str(c)) for c, r in ratios.items())]
        kernel.rewrite(with_leaders(store.progress([kernel.pair])[0], trials), trials)
        kernel.tune()
        return kernel.record

    monkeypatch.setattr(measurer, "judge", lambda _, ours, held, __: race(ours, [None, *filter(None, [held])]))
    monkeypatch.setattr(measurer, "rematch", lambda _, ours, rival, __: race(ours, [rival]))
    kernel.found = found
    return kernel


def test_a_record_holds_the_best_opts_beside_the_recipe_that_has_beaten_them(kernel):
    record = kernel.found({ROWS: 0.2})
    assert (record.best, record.opts, record.plain.seconds) == (ROWS, kernel.default.opts, 1.0)
    record = kernel.found({Candidate(RIGHT): 0.5})
    assert (record.winners, record.tuned_s, record.plain.seconds) == ((ROWS, Candidate(RIGHT)), 0.2, 0.5)
    assert kernel.races[-1] == (ROWS, Candidate(RIGHT))
    record = kernel.found({OTHER_ROWS: 0.1})
    assert (record.winners, record.plain.seconds, kernel.races[-1][-1]) == ((OTHER_ROWS, Candidate(RIGHT)), 0.5, ROWS)


def test_a_recipe_must_beat_the_record_s_opts_whichever_came_first(kernel):
    assert kernel.found({ROWS: 0.6}).best == ROWS
    assert kernel.found({Candidate(RIGHT): 0.5}).winners == (Candidate(RIGHT),)
    kernel.found({OTHER_ROWS: 0.55})
    assert kernel.record.winners == (Candidate(RIGHT),)


def test_a_recipe_that_fails_a_later_check_is_withdrawn(store, measurer, monkeypatch):
    kernel, verify = StoredSum(store, measurer), measurer.verify
    kernel.searched({RIGHT: 0.5}, holder=RIGHT)
    kernel.hold(RIGHT, recipe=ROWS.recipe, check=CHECK_VERSION - 1)
    wrong = Trial.of(ROWS, Outcome.WRONG, detail="made up")
    monkeypatch.setattr(measurer, "verify", lambda *args: wrong if args[1] == ROWS else verify(*args))
    kernel.tune()
    assert ([each.record.best for each in store.withdrawals()], kernel.record.best == ROWS) == ([ROWS], False)


def test_retune_carries_a_recipe_to_another_build(kernel, store):
    kernel.truth[ROWS] = 0.2
    old = replace(kernel.default.target, tinygrad="0.14.0+00000000")
    record = changed(kernel.default, target=old, verdict=Verdict.TUNED, default_s=1.0, tuned_s=0.2)
    assert store.replace_record(changed(record, recipe=ROWS.recipe, opts_s=1.0), b"")
    assert (kernel.tune(retune=True).trials, kernel.record.best, len(kernel.races)) == (0, ROWS, 1)


def test_opts_only_tries_no_recipe_and_leaves_them_for_the_next_submission(warm_cli):
    def kinds_tried(*flags):
        [kernel] = warm_cli.json("tune", *DUMMY, "--budget", "0.1s", *flags)["targets"][0]["kernels"]
        [record] = warm_cli.json("store show")
        assert (kernel["kind"], kernel["recipe"]) == (record["kind"], record["recipe"])
        return {trial["kind"] for trial in record["trials"]}

    assert kinds_tried("--opts-only") == {"opts"}
    assert kinds_tried() == {"opts", "tiles"}


def test_a_sibling_s_winner_is_tried_in_place_of_the_first_try(measurer):
    def start(tensor):
        structure, default, _ = measurer.baseline(instance := instance_of(tensor))
        return History(ScoredSpace(structure), [default], 1e-3), measurer.seeds(instance)

    (theirs, their_seeds), (ours, seeds) = start(matmul(128, 64, 96)), start(matmul(128, 64, 96).relu())
    first, better = their_seeds[0].recipe, their_seeds[0].recipe.with_numbers(rows=2)
    timed = [Trial.of(Candidate.of(each), Outcome.TIMED, ratio) for each, ratio in ((first, 0.2), (better, 0.1))]
    problem = Problem(ours, Search(), [theirs.with_trials([*theirs.trials, *timed])], seeds=seeds)
    assert batch(guided.propose, problem, 1)[0].candidate.recipe == better
    assert batch(guided.propose, replace(problem, relatives=()), 1)[0].candidate.recipe == first
