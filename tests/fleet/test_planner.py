"""Turns and retention, on a real Redis, with the slices' time charged by hand."""

import string
from collections import Counter

import pytest

from autotune.db import keys, wire
from autotune.fleet import jobs, kernel_states
from autotune.fleet.jobs import Msgpack
from autotune.fleet.lease import Lease
from autotune.fleet.planner import Planner
from autotune.fleet.schedule import Slice
from autotune.fleet.submissions import Submissions
from autotune.model.progress import Progress
from autotune.model.record import Pair, Verdict
from autotune.model.structure import KernelStructure
from autotune.model.submission import Search, Terms
from autotune.model.trial import Outcome, Trial
from autotune.model.workload import Entry, Workload
from autotune.producer import enqueue
from tests.support import HARDWARE, record_of


def submit(store, name, priority=1):
    workload = Workload(name, (Entry(name, 1, "", ""),), ())
    return enqueue(store, workload, None, Terms(Search(), 1e6, priority=priority))


def serve(store, slices):
    """How many of the next slices each submission gets, when each takes a second."""
    planner, served = Planner(store, Submissions(store), HARDWARE), Counter()
    for _ in range(slices):
        planner.plan()
        job = planner.queue.fetch_job(planner.queue.pop_job_id())
        submission = Submissions(store).get(wire.unpack(Slice, Msgpack.loads(job.data)[2][0]).submission)
        default = record_of(submission.name, HARDWARE, Verdict.UNSEARCHED, (), 1.0, 1.0)
        lease = Lease(store, default.pair, HARDWARE, (submission.id,))
        lease.acquire()
        lease.save(Progress(store.now(), default), Trial((), Outcome.TIMED, 1.0), KernelStructure((), ()))
        lease.release()
        store.redis.hincrbyfloat(keys.ledger(submission.id), f"{HARDWARE.key}:spent", 1)
        served[submission.name] += 1
    return served


def test_submissions_share_the_fleet_in_proportion_to_their_priorities(store):
    for name, priority in (("a", 1), ("b", 1), ("urgent", 4)):
        submit(store, name, priority)
    assert serve(store, 60) == pytest.approx({"a": 10, "b": 10, "urgent": 40}, abs=1)


def test_a_newcomer_neither_waits_for_a_long_submission_nor_starves_it(store):
    submit(store, "long")
    serve(store, 30)
    submit(store, "new")
    assert serve(store, 10) == pytest.approx({"long": 5, "new": 5}, abs=1)


def test_a_slow_planner_leaves_the_lock_that_another_has_taken_since(store, monkeypatch):
    planner, lock = Planner(store, Submissions(store), HARDWARE), keys.planning(HARDWARE.key)
    submit(store, "a")
    planner.plan()
    assert not store.redis.exists(lock)
    planner.queue.pop_job_id()
    monkeypatch.setattr(jobs, "enqueue", lambda *_: store.redis.set(lock, "another"))
    planner.plan()
    assert store.redis.get(lock) == b"another"


def settled(store, names, budget_s, searched_s=None, opts_only=False, trials=kernel_states.REAL_SEARCH_TRIALS):
    """Which kernels a new submission finds settled. With `searched_s`, it then spends its budget like that."""
    submissions, workload = Submissions(store), Workload(names, tuple(Entry(name, 1, "", "") for name in names), ())
    submission = submissions.get(enqueue(store, workload, None, Terms(Search(opts_only=opts_only), budget_s)))
    found = "".join(each.entry.kernel for each in kernel_states.read(store, submission, HARDWARE) if each.settled)
    for name, seconds in zip(names, searched_s or ()):
        default = record_of(name, HARDWARE, Verdict.UNSEARCHED, (), 1.0, 1.0)
        progress = Progress(store.now(), default, trials=trials * (seconds > 0), searched_s={Search().key: seconds})
        store.redis.set(keys.progress(default.pair), wire.pack(progress))
    if searched_s:
        submissions.open_for(HARDWARE)
        spent = {f"{HARDWARE.key}:spent": budget_s, f"{HARDWARE.key}:trials": 1}
        store.redis.hset(keys.ledger(submission.id), mapping=spent)
        assert not Planner(store, submissions, HARDWARE).plan(only=submission.id)
    return found


def test_a_kernel_is_settled_by_what_it_got_and_not_by_its_submission_s_budget(store):
    settled(store, "abc", 10, searched_s=(9, 1, 0))
    assert [settled(store, "abc", budget_s) for budget_s in (10, 11)] == ["ab", ""]
    assert [settled(store, name, 5) for name in "abc"] == ["a", "", ""]


@pytest.mark.parametrize(
    ("kernels", "trials", "verdict"),
    [(7, 1, Verdict.UNSEARCHED), (7, kernel_states.REAL_SEARCH_TRIALS, Verdict.DEFAULT), (150, 1, Verdict.DEFAULT)],
)
def test_a_heavy_kernel_keeps_its_default_only_after_a_real_search(store, kernels, trials, verdict):
    names = "".join(chr(0x100 + index) for index in range(kernels))
    settled(store, names, 10, searched_s=(0.1,) * kernels, trials=trials)
    assert {record.verdict for record in store.all_records()} == {verdict}
    assert settled(store, names, 10) == (names if verdict is Verdict.DEFAULT else "")


def test_a_workload_whose_unsearched_kernels_are_negligible_is_settled_only_as_a_whole(store):
    settled(store, string.ascii_lowercase, 30, searched_s=(1,) * 25 + (0,))
    assert (settled(store, string.ascii_lowercase, 30), settled(store, "z", 1)) == (string.ascii_lowercase, "")


def test_the_last_release_s_mark_on_a_kernel_that_got_no_trial_does_not_count(store):
    for name, verdict in (("a", Verdict.DEFAULT), ("b", Verdict.UNSEARCHED)):
        store.replace_record(record_of(name, HARDWARE, verdict, (), 1.0, 1.0), b"")
        store.redis.hset(keys.settled(Pair(name, HARDWARE.key)), "guided", 10)
    assert settled(store, "ab", 10, opts_only=True) == "a"
    assert settled(store, "ab", 10) == ""  # that release tried no recipes


def test_trials_and_ended_submissions_expire_and_records_do_not(store):
    submissions, (first, second) = Submissions(store), (submit(store, name) for name in "ab")
    serve(store, 2)
    pair = Pair("a", HARDWARE.key)
    store.replace_record(store.progress([pair])[0].default, b"")
    assert store.redis.ttl(keys.submission(first)) == -1
    submissions.finish(first, HARDWARE)
    days = [store.redis.ttl(name) / 86400 for name in (keys.trials(pair), keys.submission(first), keys.ledger(first))]
    assert days == pytest.approx([30, 7, 7], abs=0.01)
    assert store.redis.ttl(keys.records("a")) == -1

    store.redis.delete(keys.submission(first))
    submissions.finish(second, HARDWARE)
    assert store.redis.sunion(keys.SUBMISSIONS, keys.closed(HARDWARE.key)) == {second.encode()}
