"""Wrong records leave the store and its copies, and nothing brings them back."""

import json
import pickle
from dataclasses import replace

import pytest
from tinygrad import Tensor, TinyJit, helpers

from autotune.compiler import version
from autotune.compiler.device.thread_pool import POOL
from autotune.compiler.kernel.layers import with_layer
from autotune.compiler.opts import from_native, to_native
from autotune.compiler.runtime import native_cache, origins
from autotune.db import exports, keys, wire
from autotune.fleet.kernel_states import REAL_SEARCH_TRIALS
from autotune.local import replay
from autotune.local.replayer import Replayer
from autotune.maintenance.verify import State, check_on
from autotune.model.candidate import Candidate
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.trial import Outcome, Trial
from autotune.model.workload import Sighting
from autotune.serve import local_copy
from autotune.tune.measure.sandbox import DeviceSick
from autotune.tune.search.trials import leader
from tests.records import ALSO_RIGHT, ILLEGAL, MISCOMPILED, RIGHT, StoredSum, in_process
from tests.support import HARDWARE, changed, instance_of, record_of, symbolic


@pytest.fixture
def kernel(store, measurer):
    return StoredSum(store, measurer)


@pytest.fixture
def cache():
    """Reads the beam width and opts of each row of tinygrad's beam cache, which starts with none."""
    table, db = f"beam_search_{helpers.VERSION}", helpers.db_connection()
    db.execute(f"DROP TABLE IF EXISTS {table}")
    helpers._db_tables.discard("beam_search")
    rows = f"SELECT amt, val FROM {table}"
    return lambda: sorted((beam, from_native(helpers.pickle.loads(opts))) for beam, opts in db.execute(rows))


def fail_checks(monkeypatch, measurer, outcomes):
    """Make the check of some opts end with each of their outcomes in turn. None lets the real check run."""
    real = measurer.verify

    def verify(instance, candidate, default_s):
        outcome = outcomes[candidate.opts].pop(0) if outcomes.get(candidate.opts) else None
        return Trial.of(candidate, outcome, detail="made up") if outcome else real(instance, candidate, default_s)

    monkeypatch.setattr(measurer, "verify", verify)


@pytest.mark.parametrize(
    ("opts", "force"), [(MISCOMPILED, False), (MISCOMPILED, True), (ILLEGAL, False)], ids=["plain", "force", "illegal"]
)
def test_tuning_again_withdraws_a_failing_holder_and_searches_its_kernel(kernel, opts, force):
    kernel.searched({opts: 0.01}, holder=opts)
    assert kernel.tune(force).trials > 0
    assert opts not in (kernel.record.opts, leader(list(kernel.trials.values())).opts)
    assert kernel.trials[opts].outcome is not Outcome.TIMED
    for _ in range(REAL_SEARCH_TRIALS):  # unless an early trial wins, the kernel stays open until it has had these
        if kernel.record.verdict is Verdict.UNSEARCHED:
            assert kernel.tune().trials > 0
    assert kernel.tune().trials == 0


def test_force_checks_even_a_record_that_names_today_s_check(kernel):
    kernel.hold(ILLEGAL, check=CHECK_VERSION)
    kernel.tune(force=True)
    assert kernel.record.opts != ILLEGAL


def passed(kernel, record):
    """It names today's check, and has gained the fields that the first release left out."""
    program = kernel.measurer.program(kernel.instance, record.plain.candidate)
    hashes = {"code": program.code, "binaries": (program.binary, "")}
    return changed(with_layer(record, kernel.kernel), check=CHECK_VERSION, **hashes)


def test_a_right_older_record_is_checked_once_and_not_searched(kernel, measurer, monkeypatch):
    kernel.searched({RIGHT: 0.5}, holder=RIGHT)
    before = kernel.record
    assert (kernel.tune().trials, kernel.record) == (
        0,
        changed(passed(kernel, before), generators=version.generators()),
    )
    monkeypatch.setattr(measurer, "verify", None)
    assert (kernel.tune().state, kernel.record.opts) == ("done", RIGHT)


def test_a_holder_whose_check_times_out_stays_and_its_submission_ends(kernel, measurer, monkeypatch):
    kernel.searched({RIGHT: 0.5}, holder=RIGHT)
    fail_checks(monkeypatch, measurer, {RIGHT: [Outcome.TIMED_OUT] * 9})
    assert (kernel.tune().state, kernel.record.opts, kernel.record.check) == ("done", RIGHT, 1)


def test_no_trial_is_timed_beside_an_old_leader_that_miscompiles(kernel):
    kernel.searched({MISCOMPILED: 0.01}, judged=0.01, promise={})
    assert kernel.tune().trials > 0
    wrong = kernel.trials[MISCOMPILED]
    assert wrong.outcome is Outcome.WRONG
    assert wrong.code not in {trial.beside for trial in kernel.trials.values()}


@pytest.mark.parametrize(
    ("own", "default", "state"),
    [
        ([Outcome.WRONG], [], State.WITHDRAWN),
        ([Outcome.CRASHED] * 2, [], State.WITHDRAWN),
        ([Outcome.CRASHED], [], State.PASSED),
        ([Outcome.CRASHED] * 2, [Outcome.CRASHED], State.UNCHECKED),
        ([Outcome.TIMED_OUT], [], State.UNCHECKED),
    ],
)
def test_only_real_evidence_withdraws_a_record(kernel, measurer, monkeypatch, own, default, state):
    record = kernel.hold(RIGHT)
    fail_checks(monkeypatch, measurer, {RIGHT: own, kernel.default.opts: default})
    assert [finding.state for finding in check_on(measurer, kernel.store, [record])] == [state]
    left = {State.WITHDRAWN: None, State.PASSED: passed(kernel, record), State.UNCHECKED: record}
    assert kernel.record == left[state]


def test_a_sick_device_withdraws_nothing(kernel, measurer, monkeypatch):
    def sick():
        raise DeviceSick("made up")

    record = kernel.hold(ILLEGAL)
    monkeypatch.setattr(measurer, "check_device", sick)
    with pytest.raises(DeviceSick):
        list(check_on(measurer, kernel.store, [record]))
    assert kernel.record == record


def test_verify_checks_this_device_s_records_and_says_what_it_could_not(kernel, store, measurer, warm_cli):
    growing, elsewhere = instance_of(symbolic()).kernel, replace(HARDWARE, device="AMD")
    store.put_kernels([growing])
    store.replace_record(record_of(growing.key, measurer.device.target, Verdict.TUNED, RIGHT, 2, 1), b"")
    kernel.hold(ILLEGAL)
    kernel.hold(MISCOMPILED, target=elsewhere)
    kernel.hold(RIGHT, target=HARDWARE)
    found = {(each["state"], each["opts"][0], each["check"]): each["reason"] for each in warm_cli.json("store verify")}
    assert set(found) == {
        ("passed", "UPCAST(0,2)", CHECK_VERSION),
        ("withdrawn", "UPCAST(0,3)", 1),
        ("withdrawn", "PADTO(1,8)", 1),
        ("unchecked", "UPCAST(0,2)", 1),
    }
    said = in_process("verify", "--target", "made-up", "--device", "CL").stdout
    assert f"could not check 1 records: it needs a machine with {HARDWARE}" in said
    assert [record.opts for record in store.all_records()] == [RIGHT, RIGHT]


def test_verify_clears_the_copies_and_leaves_what_stock_beam_wrote(kernel, cache):
    kernel.searched({MISCOMPILED: 0.01, RIGHT: 0.5}, holder=MISCOMPILED)
    local_copy.update(kernel.pair.kernel, {kernel.pair.target: wire.pack(kernel.record)}, [kernel.pair.target])
    for device, beam in (("CPU", 2), ("CPU:1", 7)):
        native_cache.put(device, kernel.kernel, kernel.record.target, kernel.record.opts, beam)
    native_cache.put("CPU", kernel.kernel, kernel.record.target, ALSO_RIGHT, 3)
    other = {"ast": b"another kernel", "amt": 2, "allow_test_size": True, "device": "CPU", "suffix": ""}
    helpers.diskcache_put("beam_search", other, list(to_native(MISCOMPILED)))

    result = in_process("verify")
    assert "withdrawn 1" in result.stdout and "removed 4 wrong rows" in result.stderr
    assert cache() == [(2, MISCOMPILED), (3, ALSO_RIGHT), (3, ALSO_RIGHT)]
    assert (kernel.record, local_copy.read(kernel.pair.kernel)) == (None, {})
    [progress] = kernel.store.progress([kernel.pair])
    assert (progress.standings[0].leader, progress.has_finalist) == (0.5, True)
    assert not kernel.store.redis.exists(keys.settled(kernel.pair))


def test_what_another_machine_withdrew_leaves_this_one_s_cache_and_is_not_imported(
    kernel, measurer, cache, monkeypatch, tmp_path
):
    record = kernel.hold(RIGHT)
    native_cache.put("CPU", kernel.kernel, record.target, RIGHT, 2)
    in_process("export", tmp_path / "old")
    fail_checks(monkeypatch, measurer, {RIGHT: [Outcome.WRONG]})
    list(check_on(measurer, kernel.store, [record]))
    assert "was withdrawn from this store" in in_process("import", tmp_path / "old").stderr
    in_process("verify")
    assert (kernel.record, cache()) == (None, [])


def test_the_tinygrad_cache_gets_no_miscompiled_record_and_loses_an_earlier_one(kernel, cache):
    native_cache.put("CPU", kernel.kernel, kernel.hold(MISCOMPILED).target, MISCOMPILED, 4)
    result = in_process("export", "--tinygrad-cache", "--json")
    assert (json.loads(result.stdout)[0]["records"], "left out" in result.stderr, cache()) == (0, True, [])


def test_import_passes_no_miscompiled_record_or_trial_on(kernel, store, tmp_path):
    kernel.searched({MISCOMPILED: 0.01, RIGHT: 0.5}, holder=MISCOMPILED)
    in_process("export", tmp_path / "old", "--trials")
    store.redis.flushall()
    result = in_process("import", tmp_path / "old", "--json")
    assert json.loads(result.stdout) == {"added": 0, "replaced": 0, "kept": 0, "refused": 1}
    assert "miscompile" in result.stderr and "marked 1 trials" in result.stderr
    assert (kernel.record, kernel.trials[MISCOMPILED].outcome) == (None, Outcome.WRONG)
    assert store.progress([kernel.pair])[0].has_finalist and not store.redis.exists(keys.settled(kernel.pair))


def test_a_slower_import_replaces_a_miscompiled_record(kernel, tmp_path):
    right = changed(kernel.hold(MISCOMPILED), opts=RIGHT, tuned_s=0.9 * kernel.default.default_s)
    exports.write(tmp_path / "right", exports.Export((exports.Item(right),), (), {}))
    assert "replaced 1" in in_process("import", tmp_path / "right").stdout
    assert kernel.record == right


def test_replay_takes_a_miscompiled_record_for_none(kernel, measurer, tmp_path, monkeypatch):
    step = TinyJit(lambda x: x.sum(1).realize())
    for _ in range(2):
        step(Tensor.empty(8, 509).realize())
    (tmp_path / "jit").write_bytes(pickle.dumps(step))
    replayer, origin = Replayer(), Sighting(kernel.kernel.data, "", "", (), 1, {})
    monkeypatch.setattr(origins, "of_program", lambda program: origin)
    monkeypatch.setattr(POOL, "bind_what_tinygrad_loads", lambda undo: None)
    replayer.load(tmp_path / "jit", None)
    for opts, unserved in ((RIGHT, []), (MISCOMPILED, [0])):
        kernel.hold(opts)
        assert replayer.choose(replay._answers(kernel.store, measurer.device.target, {0: origin})) == unserved


@pytest.mark.parametrize("is_the_same", [True, False])
def test_replay_and_the_tinygrad_cache_take_another_build_s_record_as_run_does(kernel, measurer, cache, is_the_same):
    target, code = measurer.device.target, measurer.program(kernel.instance, Candidate(RIGHT)).code
    kernel.hold(RIGHT, target=replace(target, tinygrad="0.14.0+0"), code=code if is_the_same else "0" * 16)
    [answer] = replay._answers(kernel.store, target, {0: Sighting(kernel.kernel.data, "", "", (), 1, {})}).values()
    assert [offer.candidate for offer in answer.offers] == [Candidate(RIGHT)]
    assert json.loads(in_process("export", "--tinygrad-cache", "--json").stdout)[0]["records"] == is_the_same
