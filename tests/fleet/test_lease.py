import pytest

from autotune.db import keys
from autotune.fleet.lease import Lease, LeaseLost
from autotune.fleet.submissions import Submissions
from autotune.model.candidate import BARE, Opt
from autotune.model.progress import Progress
from autotune.model.record import Pair, Verdict
from autotune.model.trial import Outcome, Trial
from tests.support import HARDWARE, record_of

PAIR = Pair("k", HARDWARE.key)
TRIAL = Trial((Opt("UPCAST", 0, 4),), Outcome.TIMED, 0.5)
RECORD = record_of("k", HARDWARE, Verdict.TUNED, TRIAL.opts, 2.0, 1.0)


def lease(store, *payers):
    return Lease(store, PAIR, HARDWARE, payers or ("s",))


def test_one_worker_searches_a_kernel_at_a_time(store):
    first, second = lease(store), lease(store)
    assert first.acquire()
    assert not second.acquire()
    second.release()
    assert first.renew()
    first.release()
    assert second.acquire()


def test_a_worker_that_lost_its_lease_can_write_nothing(store):
    frozen = lease(store)
    frozen.acquire()
    store.redis.delete(keys.lease(PAIR))
    assert lease(store).acquire()
    with pytest.raises(LeaseLost):
        frozen.save(Progress(0.0), TRIAL)
    assert not store.replace_record(RECORD, b"", frozen.token)
    assert (store.trials(PAIR), store.records([PAIR])) == ([], [(None, b"")])


def test_a_trial_is_stored_and_charged_to_everyone_who_wants_it(store):
    held = lease(store, "a", "b")
    held.acquire()
    held.save(Progress(0.0, trials=1), TRIAL)
    assert store.trials(PAIR) == [TRIAL]
    assert [store.redis.hget(keys.ledger(name), f"{HARDWARE.key}:trials") for name in "ab"] == [b"1", b"1"]
    assert not Submissions(store).ledger("a").cancelled


def test_two_orphaned_starts_mark_a_candidate_and_a_finished_one_does_not(store):
    held = lease(store)
    held.acquire()
    for _ in range(3):
        assert held.start("trial", BARE) == 1
        held.save(Progress(0.0))
    assert [held.start("trial", TRIAL.candidate) for _ in range(3)] == [1, 2, 3]


def test_a_run_that_is_handed_back_leaves_no_mark(store):
    held = lease(store)
    held.acquire()
    held.start("trial", BARE)
    held.retract()
    assert held.start("trial", BARE) == 1


def test_a_trial_that_is_sent_twice_is_stored_once(store):
    held = lease(store)
    held.acquire()
    for _ in range(2):
        held.save(Progress(0.0), TRIAL)
    assert store.trials(PAIR) == [TRIAL]


def test_a_call_that_is_sent_twice_after_a_lost_reply_counts_once(store, monkeypatch):
    held, send, sent = lease(store), store.redis.eval, []
    held.acquire()

    def send_twice(*call):
        send(*call)
        sent.append(store.redis.hgetall(keys.ledger("s")))
        return send(*call)

    monkeypatch.setattr(store.redis, "eval", send_twice)
    assert held.start("trial", TRIAL.candidate) == 1
    for trial in (TRIAL, None):
        held.save(Progress(0.0), trial)
        assert store.redis.hgetall(keys.ledger("s")) == sent[-1]
    assert (store.trials(PAIR), sent[-1][f"{HARDWARE.key}:trials".encode()]) == ([TRIAL], b"1")


def test_a_record_is_replaced_only_by_one_who_saw_it(store):
    assert store.replace_record(RECORD, b"")
    assert not store.replace_record(RECORD, b"")
    [(record, seen)] = store.records([PAIR])
    assert record == RECORD
    assert store.replace_record(RECORD, seen)


def test_a_lease_that_is_asked_for_twice_after_a_lost_reply_is_granted(store):
    held = lease(store)
    assert [held.acquire(), held.acquire()] == [True, True]
