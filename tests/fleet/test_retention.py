"""What nobody uses goes away: submissions that no target joins, and the kernels behind old JIT programs."""

import os

import pytest
from tinygrad import Tensor, TinyJit

from autotune.compiler.runtime import origins
from autotune.db import keys
from autotune.fleet.submissions import Submissions
from autotune.model.submission import Search, Terms
from autotune.model.workload import Entry, Workload
from tests.support import HARDWARE

WEEK = pytest.approx(7 * 86400, abs=600)


def submit(store, device):
    workload = Workload("test", (Entry("kernel", 1, "", ""),), ())
    return Submissions(store).add(workload, device, Terms(Search("rl"), checkpoint=b"policy"))[0].id


def names(submission):
    return [name(submission) for name in (keys.submission, keys.events, keys.checkpoint)]


def kept_s(store, submission):
    return [store.redis.ttl(name) for name in names(submission)]


def test_a_submission_expires_unless_a_target_joins_it(store):
    joined, ignored = submit(store, "CPU"), submit(store, "AMD")
    assert kept_s(store, joined) == [WEEK] * 3
    Submissions(store).open_for(HARDWARE)
    submit(store, "AMD")
    assert (kept_s(store, joined), kept_s(store, ignored)) == ([-1] * 3, [WEEK] * 3)


@pytest.mark.parametrize("occasion", ["submit", "finish"])
def test_one_that_was_stored_without_an_expiry_gets_one(store, occasion):
    old, other = submit(store, "AMD"), submit(store, "CPU")
    for name in names(old):
        store.redis.persist(name)
    submit(store, "AMD") if occasion == "submit" else Submissions(store).finish(other, HARDWARE)
    assert kept_s(store, old) == [WEEK] * 3


def test_expired_submissions_leave_every_list_though_none_ever_finishes(store):
    for _ in range(3):
        latest = submit(store, "AMD")
        Submissions(store).open_for(HARDWARE)
        store.redis.delete(*names(latest))
    assert store.redis.sunion(keys.SUBMISSIONS, keys.closed(HARDWARE.key)) == {latest.encode()}
    assert store.redis.ttl(keys.closed(HARDWARE.key)) == WEEK


def test_the_programs_that_were_used_longest_ago_are_forgotten(home, monkeypatch):
    def capture(size):
        """Returns the files that are kept afterwards, each made a minute older."""
        step = TinyJit(lambda x: (x + 1).realize())
        for _ in range(2):
            step(Tensor([1.0] * size).realize())
        for path in (kept := set((home / "programs").iterdir())):
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        return kept

    monkeypatch.setattr(origins, "MOST_BYTES", 2 * 4096)
    origins.start_recording()
    try:
        [first] = capture(3)
        [second] = capture(5) - {first}
        assert capture(3) == {first, second}
        kept = capture(7)
    finally:
        origins.stop_recording()
    assert len(kept) == 2 and first in kept and second not in kept
