"""A search sleeps until the pool or a strategy has something for it."""

import contextlib
import threading
from concurrent.futures import Future
from dataclasses import replace

from autotune.tune.measure.pool import Pool, Task
from autotune.tune.search import joint
from autotune.tune.search.batches import batch
from autotune.tune.search.joint import JointSearch
from tests.tune.search.test_joint import search_of

FOR_EVER_S = 3600  # a wait that nothing ends would hang the test


class LateAnswers:
    def ask(self, strategy, problem, count):
        answer = Future()
        threading.Timer(0.05, answer.set_result, [batch(strategy, problem, count)]).start()
        return answer


def test_an_answer_and_a_result_each_end_the_wait(measurer, monkeypatch):
    search, first_done, waits = search_of(measurer, 20), measurer.pool.first_done, []
    search._method = replace(search._method, proposers=LateAnswers())
    search.most_trials = 2
    monkeypatch.setattr(joint, "_LONGEST_WAIT_S", FOR_EVER_S)
    monkeypatch.setattr(measurer.pool, "first_done", lambda *args: waits.append(args) or first_done(*args))
    JointSearch(measurer, [search]).measure_all(lambda: True)
    assert len(search.trials) == 2
    assert 2 <= len(waits) <= 8  # a few tasks of earlier tests may end meanwhile


def test_a_wake_that_comes_before_the_wait_is_not_lost():
    with contextlib.closing(Pool(0)) as pool:
        pool.wake()
        assert pool.first_done([], FOR_EVER_S) is None


def test_a_task_whose_result_was_pushed_out_is_made_again(measurer):
    task = Task("text", search_of(measurer, 20).instance)
    measurer.pool.result(task)
    measurer.pool.forget(task)
    assert any(measurer.pool.first_done([task], FOR_EVER_S) for _ in range(8))
