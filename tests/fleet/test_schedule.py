from dataclasses import replace

from autotune.fleet.budget import LEAST_TIMED
from autotune.fleet.kernel_states import REAL_SEARCH_TRIALS, KernelState
from autotune.fleet.schedule import Phase, major, next_slices
from autotune.model.candidate import Recipe
from autotune.model.record import Pair, Verdict
from autotune.model.submission import Search, Submission
from autotune.model.workload import Entry
from tests.support import HARDWARE, changed, progress_of, record_of

SUBMISSION = Submission("s", "test", (), None, Search(), 60.0, patient=True, force=False, created=0.0)


def kernel(index, seconds, calls=1, leased=False, settled=False, shape="", startup=False, **progress):
    default = seconds and record_of(str(index), HARDWARE, Verdict.UNSEARCHED, (), seconds, seconds)
    state = progress_of(0.0, default, **progress) if seconds else None
    lease = str(index).encode() if leased else b""
    entry = Entry(str(index), calls, "", shape, startup=startup)
    return KernelState(index, entry, Pair(str(index), ""), state, None, b"", settled, lease)


def plan(*states, spent_s=0.0, trials=1, submission=SUBMISSION):
    slices = next_slices(submission, spent_s, trials, states)
    return [(member.entry, each.phase) for each in slices for member in each.members]


def test_every_default_is_timed_first():
    assert plan(kernel(0, 1.0), kernel(1, None)) == [(1, Phase.BASELINE)]


def test_defaults_are_timed_heaviest_first_and_those_of_the_start_up_last():
    states = (
        kernel(0, None, shape="4096x4096", startup=True),
        kernel(1, None, shape="64 / 64"),
        kernel(2, None, shape="<=8x64", calls=100),
    )
    assert [index for index, _ in plan(*states)] == [2, 1, 0]


def test_timing_defaults_leaves_half_of_a_chosen_budget_to_the_search():
    def states(**progress):
        return [kernel(0, None), *(kernel(1 + at, 1.0, **progress) for at in range(LEAST_TIMED))]

    [early] = next_slices(SUBMISSION, 29, 0, states())
    assert (early.phase, early.until_s) == (Phase.BASELINE, 30)
    assert {phase for _, phase in plan(*states(), spent_s=31)} == {Phase.SEARCH}
    assert plan(*states(), spent_s=31, submission=replace(SUBMISSION, patient=False)) == [(0, Phase.BASELINE)]
    nothing_to_try = states(promise={Search().key: 0.0})
    assert (plan(*nothing_to_try, spent_s=31), plan(*nothing_to_try, spent_s=61)) == ([(0, Phase.BASELINE)], [])


def test_a_guess_is_raced_before_more_defaults_are_timed_while_there_is_time_for_both():
    states = kernel(0, None), kernel(1, 1.0, guess_is_due=True)
    assert [plan(*states, spent_s=spent_s) for spent_s in (10, 20)] == [[(1, Phase.SEARCH)], [(0, Phase.BASELINE)]]


def test_the_least_budget_times_only_the_heaviest_defaults():
    states = [kernel(index, None, shape=str(1 + index)) for index in range(LEAST_TIMED + 5)]
    timed = plan(*states, spent_s=1, submission=replace(SUBMISSION, budget_s=0.01))
    assert sorted(index for index, _ in timed) == list(range(5, LEAST_TIMED + 5))


def test_a_start_up_kernel_gets_no_budget():
    assert plan(kernel(0, 100.0, startup=True), kernel(1, 0.001)) == [(1, Phase.SEARCH)]


def test_the_kernel_with_the_most_to_gain_goes_first_and_a_minor_one_never():
    spent = kernel(0, 0.5, promise={Search().key: 0.001})
    assert [index for index, _ in plan(spent, kernel(1, 0.1), kernel(2, 0.02, calls=12), kernel(3, 0.001))] == [2, 1, 0]


def test_many_small_kernels_matter_together():
    assert len(major([kernel(index, 0.001) for index in range(500)])) >= 495


def test_many_workers_share_the_budget_rather_than_overrun_it():
    slices = next_slices(SUBMISSION, 0.0, 1, [kernel(index, 0.001, leased=index < 10) for index in range(500)], 64)
    assert len(slices) == 50 and {(each.seconds, each.continues) for each in slices} == {(1.0, False)}


def test_one_worker_searches_the_heavy_kernels_together_and_several_share_them_out():
    states = [kernel(index, 1 / (1 + index)) for index in range(6)]

    def groups(workers):
        return [[member.entry for member in each.members] for each in next_slices(SUBMISSION, 0, 1, states, workers)]

    assert groups(1) == [[0, 1, 2, 3, 4, 5]]
    assert groups(3) == [[0, 3], [1, 4], [2, 5]]


def test_a_kernel_at_the_device_s_floor_gets_no_budget_however_often_it_runs():
    at_floor, above = kernel(0, 4e-6, calls=1000, floor_s=4.5e-6), kernel(1, 20e-6, calls=10, floor_s=4.5e-6)
    assert plan(at_floor, above) == [(1, Phase.SEARCH)]


def test_leased_settled_failed_and_exhausted_kernels_get_no_slice():
    others = [{"leased": True}, {"settled": True}, {"failure": "too large"}, {"promise": {Search().key: 0.0}}]
    assert plan(*(kernel(index, 1.0, **state) for index, state in enumerate(others))) == []


def test_finalists_are_promoted_until_just_after_the_budget_has_ended():
    states = kernel(0, 0.01, leader=0.9), kernel(1, 0.01, leader=0.9, judged=0.9)
    assert plan(*states, spent_s=60) == [(0, Phase.PROMOTE)]
    assert plan(*states, spent_s=66) == []


def test_a_search_ends_in_time_for_its_finalist_s_race():
    state = kernel(0, 1.0, leader=0.9, promotion_s=10.0)
    assert [plan(state, spent_s=spent_s)[0][1] for spent_s in (49, 51)] == [Phase.SEARCH, Phase.PROMOTE]


def test_a_budget_that_the_defaults_used_up_still_buys_a_try():
    assert plan(kernel(0, 1.0), spent_s=9, trials=0, submission=replace(SUBMISSION, budget_s=1.0)) == [
        (0, Phase.SEARCH)
    ]


def test_only_a_chosen_budget_is_spent_after_the_gains_have_dried_up():
    dry = kernel(0, 1.0, promise={Search().key: 1e-5}, searched_s={Search().key: 1.0}, trials=REAL_SEARCH_TRIALS)
    assert plan(dry, spent_s=20) == [(0, Phase.SEARCH)]
    assert plan(dry, spent_s=20, submission=replace(SUBMISSION, patient=False)) == []


def test_a_long_search_of_recipes_on_a_cpu_goes_on_only_for_larger_gains():
    key, default_budget = Search().key, replace(SUBMISSION, patient=False)
    plain = kernel(0, 1.0, promise={key: 1e-3}, searched_s={key: 1.0}, trials=REAL_SEARCH_TRIALS)
    tiled = replace(plain, record=changed(plain.timing, verdict=Verdict.TUNED, recipe=Recipe.of("tiles")))
    tiled = replace(tiled, progress=replace(tiled.progress, holder_checked=1.0))
    cases = (plain, 50), (tiled, 20), (tiled, 50)
    assert [bool(plan(each, spent_s=s, submission=default_budget)) for each, s in cases] == [True, True, False]


def test_every_heavy_kernel_gets_a_first_recipe_before_any_gets_a_second():
    states = [kernel(0, 1.0, searched_s={Search().key: 1.0}), kernel(1, 0.05), kernel(2, 0.04)]
    [first] = next_slices(SUBMISSION, 0.0, 1, states)
    assert ([member.entry for member in first.members], first.one_each) == ([1, 2], True)
    assert plan(*states, spent_s=61) == []
    default_budget = replace(SUBMISSION, patient=False)
    assert plan(*states, spent_s=61, submission=default_budget) == [(1, Phase.SEARCH), (2, Phase.SEARCH)]
    assert plan(states[0], spent_s=61, submission=default_budget) == []


def test_a_heavy_kernel_whose_first_try_gained_nothing_is_still_owed_a_real_search():
    searched = {"searched_s": {Search().key: 1.0}}
    heavy, light = (
        kernel(at, s, promise={Search().key: 1e-5}, trials=1, **searched) for at, s in ((0, 0.14), (1, 0.008))
    )
    dry, promising = (kernel(2, 0.85, promise={Search().key: p}, trials=50, **searched) for p in (1e-5, 0.4))
    assert plan(heavy, light, dry, spent_s=20, submission=replace(SUBMISSION, patient=False)) == [(0, Phase.SEARCH)]
    assert plan(heavy, light, promising, spent_s=20)[0] == (2, Phase.SEARCH)
    assert plan(heavy, light, promising, spent_s=40) == [(0, Phase.SEARCH)]
