"""Stored searches for the tests to start from, and ways to act on them without starting a process."""

from click.testing import CliRunner
from tinygrad import Tensor

from autotune.cli.store import store as store_command
from autotune.db import keys
from autotune.fleet import status
from autotune.fleet.lease import Lease
from autotune.fleet.slices.baseline import first_progress
from autotune.fleet.submissions import Submissions
from autotune.model.candidate import Opt
from autotune.model.program import KernelInstance
from autotune.model.record import Pair, Verdict
from autotune.model.submission import Search, Terms
from autotune.model.text import digest
from autotune.model.trial import Outcome, Trial
from autotune.producer import enqueue
from autotune.tune.search.trials import leader
from autotune.worker import Worker
from tests.support import changed, progress_of, workload_of

SEARCH = Search()
MISCOMPILED = Opt("PADTO", 1, 8), Opt("UNROLL", 0, 8)  # on the sum below, it drops the last five elements
RIGHT, ALSO_RIGHT, ILLEGAL = (Opt("UPCAST", 0, 2),), (Opt("UPCAST", 0, 8),), (Opt("UPCAST", 0, 3),)
OPTS = (Opt("UPCAST", 0, 2), Opt("UPCAST", 1, 8))  # for layer.py's matmul: neither the heuristic's choice nor BEAM's
LISTED = [list(opt) for opt in OPTS]


def in_process(*args):
    """`autotune store ...`."""
    result = CliRunner().invoke(store_command, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


class StoredSum:
    """A real kernel whose default is timed, and whose trials and record a test makes up."""

    def __init__(self, store, measurer):
        self.store, self.measurer, self.workload = store, measurer, workload_of(Tensor.empty(8, 509).sum(1))
        [self.entry], [self.kernel] = self.workload.entries, self.workload.kernels
        self.pair, self.instance = Pair.of(self.entry, measurer.device.target), KernelInstance(self.kernel)
        self.structure, self.first, seconds = measurer.baseline(self.instance)
        self.default = first_progress(measurer, self.entry, self.structure, self.first, seconds, store.now()).default
        store.put_kernels([self.kernel])

    def searched(self, ratios, holder=None, **progress):
        """Store trials with these ratios. With a holder, it is a finished search of the last release."""
        trials = [self.first, *(Trial(opts, Outcome.TIMED, ratio, digest(opts)) for opts, ratio in ratios.items())]
        best = leader(trials).ratio
        state = {"trials": len(ratios), "leader": best, "judged": best if holder else 1, "promise": {SEARCH.key: 0}}
        lease = Lease(self.store, self.pair, self.default.target, ())
        assert lease.acquire()
        lease.save(progress_of(self.store.now(), self.default, **state), self.first, self.structure)
        lease.rewrite(progress_of(self.store.now(), self.default, **state | progress), trials)
        lease.release()
        if holder:
            self.hold(holder)
            self.store.redis.hset(keys.settled(self.pair), SEARCH.key, 1000)

    def rewrite(self, progress, trials):
        lease = Lease(self.store, self.pair, self.default.target, ())
        assert lease.acquire()
        lease.rewrite(progress, trials)
        lease.release()

    def hold(self, opts, **fields):
        first_release = {"verdict": Verdict.TUNED, "tuned_s": self.default.default_s / 2, "check": 1, "code": ""}
        fields = first_release | fields
        record = changed(self.default, opts=opts, **fields)
        assert self.store.replace_record(record, self.store.records([record.pair])[0][1])
        return record

    def tune(self, force=False, retune=False):
        """With the least budget, which buys one round of trials if the kernel is open."""
        submission = enqueue(self.store, self.workload, None, Terms(SEARCH, 0.001, force, retune=retune))
        Worker(self.store, self.measurer).serve(burst=True, only=submission)
        return status.report(self.store, Submissions(self.store), submission)

    @property
    def record(self):
        return self.store.records([self.pair])[0][0]

    @property
    def trials(self):
        return {trial.opts: trial for trial in self.store.trials(self.pair) if not trial.recipe}
