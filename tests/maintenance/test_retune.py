"""`autotune retune` carries records over to targets that lack them."""

from dataclasses import replace

import pytest
from tinygrad import Tensor

from autotune.model.candidate import Opt
from autotune.model.program import KernelInstance
from autotune.model.record import Pair, Verdict
from autotune.tune.measure import measurer as measuring
from autotune.tune.measure.race import RaceResult
from autotune.worker import Worker
from tests.support import record_of, workload_of

WINNER = (Opt("UPCAST", 0, 2),)


@pytest.fixture
def retuned(store, measurer, warm_cli, monkeypatch):
    """Stores a record of an older build, retunes it with races that it wins, and returns what the store then holds."""
    workload = workload_of(Tensor.empty(64, 4096).sum(1))
    [entry], [kernel] = workload.entries, workload.kernels
    store.put_kernels([kernel])
    monkeypatch.setattr(measuring, "race", lambda ours, theirs: RaceResult(True, (0.5,), (1e-4,), 0.0))

    def retune(opts):
        older = replace(measurer.device.target, tinygrad="0.13.0+00000000")
        assert store.replace_record(record_of(kernel.key, older, Verdict.TUNED, opts, 2.0, 1.0, calls=7), b"")
        [report] = warm_cli.json("retune", "--budget", "1s")
        Worker(store, measurer).serve(burst=True, only=report["id"])
        pair = Pair.of(entry, measurer.device.target)
        return store.records([pair])[0][0], store.trials(pair), KernelInstance(kernel)

    return retune


def test_an_old_winner_that_holds_costs_one_trial_beside_the_guess(retuned, measurer):
    record, trials, instance = retuned(WINNER)
    assert (record.verdict, record.opts, record.calls) == (Verdict.TUNED, WINNER, 7)
    assert [each.opts for each in trials[1:] if each.candidate != measurer.guess(instance)] == [WINNER]
    assert record.plain.code == measurer.program(instance, record.plain.candidate).code


def test_an_old_winner_that_no_longer_applies_is_searched_afresh(retuned):
    record, trials, _ = retuned((Opt("UPCAST", 0, 3),))
    assert record.opts != (Opt("UPCAST", 0, 3),)
    assert len(trials) > 1


def test_an_empty_store_is_named_as_the_cause(server, warm_cli):
    assert "nothing to retune" in warm_cli("retune", code=1).stderr
