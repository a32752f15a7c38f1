"""A slice reads each kernel's trials once, and never uses stale ones."""

import pickle
from dataclasses import fields, replace

from autotune.db import keys, wire
from autotune.fleet.slices.history_cache import HistoryCache
from autotune.model.candidate import Opt, Recipe
from autotune.model.progress import Progress
from autotune.model.record import Verdict
from autotune.model.text import digest
from autotune.model.trial import Outcome, Trial
from tests.made_up_kernels import matmul_structure
from tests.support import HARDWARE, record_of

TRIAL = Trial((Opt("UPCAST", 0, 4),), Outcome.TIMED, 0.5)


def searched(store, rows):
    record = record_of(digest(rows) * 4, HARDWARE, Verdict.UNSEARCHED, (), 1e-3, 1e-3)
    store.start_history(record, [Trial((), Outcome.TIMED, 1.0)], matmul_structure(rows), Progress(0.0, record))
    return record.pair, Progress(0.0, record)


def test_trials_are_read_again_only_with_a_new_progress(store):
    histories, (pair, progress) = HistoryCache(store, HARDWARE), searched(store, 64)
    first = histories.history(pair, progress)
    store.redis.rpush(keys.trials(pair), wire.pack(TRIAL))
    assert histories.history(pair, progress) is first
    assert histories.history(pair, replace(progress)).trials[-1] == TRIAL


def test_the_next_slice_sees_what_other_workers_have_found(store):
    histories, (pair, progress), (old, _) = HistoryCache(store, HARDWARE), searched(store, 64), searched(store, 96)
    scored = histories.history(pair, progress).scored
    assert list(histories.relatives(pair, scored, {})) == [old]
    new, _ = searched(store, 128)
    store.redis.rpush(keys.trials(old), wire.pack(TRIAL))
    histories.refresh()
    counts = {other: len(history.trials) for other, history in histories.relatives(pair, scored, {}).items()}
    assert counts == {old: 2, new: 1}


def test_trials_that_were_corrected_are_not_taken_from_memory(store):
    pair, _ = searched(store, 64)
    store.redis.rpush(keys.trials(pair), wire.pack(TRIAL))
    assert store.trials(pair)[1] is store.trials(pair)[1]  # it is decoded once
    store.redis.lset(keys.trials(pair), 1, wire.pack(corrected := replace(TRIAL, ratio=0.9)))
    assert store.trials(pair)[1] == corrected


def test_a_history_reaches_another_process_whole(store):
    history = HistoryCache(store, HARDWARE).history(*searched(store, 64))
    sent = replace(history, same_target=False, taught_the_ranker=True)
    sent = sent.with_trials([*history.trials, TRIAL, replace(TRIAL, opts=(), recipe=Recipe("rows", ()))])
    assert all(getattr(sent, each.name) != each.default for each in fields(sent))  # so a new field cannot be left out
    assert pickle.loads(pickle.dumps(sent)) == sent
