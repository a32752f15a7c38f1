"""Commands remove, overwrite and export only what they were asked to."""

import json
from dataclasses import replace

import pytest

from autotune.db import exports
from autotune.db.connection import Connection
from autotune.fleet.submissions import Submissions
from autotune.model.kernel import Kernel
from autotune.model.record import Verdict
from autotune.model.submission import Search, Terms
from autotune.model.workload import Entry, Workload
from autotune.store import Store
from autotune.system import cache_folder, files
from tests.records import in_process
from tests.support import HARDWARE, record_of

GPU = replace(HARDWARE, device="AMD")
SHARED, OWN = Kernel(b"shared"), Kernel(b"own")
GOOD, BAD = "good.py 11111111", "bad.py 22222222"


def workload(name, *kernels):
    return Workload(name, tuple(Entry(each.key, 1, "sum", "8", line=f"{name}:1") for each in kernels), kernels)


def tuned(store, name, *kernels, target=HARDWARE):
    submission, _ = Submissions(store).add(workload(name, *kernels), None, Terms(Search()))
    store.add_records([record_of(each.key, target, Verdict.DEFAULT, (), 1.0, 1.0) for each in kernels])
    Submissions(store).cancel(submission.id)
    return submission.id


def left(store):
    return {each.kernel for each in store.all_records()}, set(store.workloads())


@pytest.fixture
def both(store):
    return tuned(store, GOOD, SHARED), tuned(store, BAD, SHARED, OWN)


@pytest.mark.parametrize("text", ["bad.py", BAD, "python src/bad.py", "its id"])
def test_a_record_stays_while_another_workload_uses_it(store, both, text):
    asked = "prune", "--workload", both[1] if text == "its id" else text
    assert in_process(*asked, "--dry-run").stdout.endswith("remove 1 records; would keep 1 that other workloads use\n")
    assert left(store) == ({SHARED.key, OWN.key}, {GOOD, BAD})
    assert in_process(*asked).stdout.endswith("removed 1 records; kept 1 that other workloads use\n")
    assert left(store) == ({SHARED.key}, {GOOD})
    assert ([each.id for each in Submissions(store).all()], store.kernel(SHARED.key)) == ([both[0]], SHARED)
    assert len(json.loads(in_process("prune", "--workload", "good.py", "--json").stdout)) == 1
    assert left(store) == (set(), set())


def test_a_name_stays_while_another_filter_spares_a_record(store, both):
    tuned(store, BAD, SHARED, OWN, target=GPU)
    in_process("prune", "--workload", "bad.py", "--target", "CPU")
    assert left(store) == ({SHARED.key, OWN.key}, {GOOD, BAD}) and len(Submissions(store).all()) == 3


def test_submissions_that_share_a_name_keep_each_other_s_records(store):
    tuned(store, "tensors", SHARED)
    in_process("prune", "--workload", tuned(store, "tensors", SHARED, OWN))
    assert left(store) == ({SHARED.key}, {"tensors"}) and len(Submissions(store).all()) == 1


def test_a_program_uses_the_misses_that_another_sent_first(store):
    for name in ("misses of bad.py", "misses of good.py"):
        Submissions(store).add_misses(workload(name, SHARED), HARDWARE)
    store.add_records([record_of(SHARED.key, HARDWARE, Verdict.DEFAULT, (), 1.0, 1.0)])
    in_process("prune", "--workload", "bad.py")
    assert left(store) == ({SHARED.key}, {"misses of good.py"})


def test_a_text_that_may_mean_more_than_it_says_prunes_nothing(store, both, warm_cli):
    tuned(store, "bad.py 33333333", OWN)
    assert BAD in warm_cli("store", "prune", "--workload", "one/bad.py", code=2).stderr
    for text in ("python bad.py --large", "od.py", "222"):
        assert "no workload matches" in warm_cli("store", "prune", "--workload", text, code=1).stderr
    assert len(store.workloads()) == 3


def test_a_pruned_name_leaves_the_embedded_server_s_files(home, warm_cli):
    with Connection() as connection:
        store = Store(connection.redis)
        store.redis.config_set("rdbcompression", "no")
        tuned(store, GOOD, SHARED)
        tuned(store, BAD, SHARED)
        waiting, _ = Submissions(store).add(workload(BAD, SHARED), None, Terms(Search()))
        warm_cli("retune", "--workload", "bad.py")
        assert Submissions(store).all()[-1].name == f"retune of {BAD}"
        (home / "redis" / "damaged-1.aof").write_text(BAD)
        (home / "redis" / "damaged-2.aof").write_text(GOOD)
        in_process("prune", "--workload", "bad.py")
        on_disk = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
        assert GOOD.encode() in on_disk and b"bad.py" not in on_disk
        assert (home / "redis" / "damaged-2.aof").exists()
        assert waiting.id in [each.id for each, _ in Submissions(store).unfinished()]


def test_a_role_that_may_not_rewrite_the_log_is_told(server, both):
    server.client.execute_command(*["ACL", "SETUSER", "worker", "on", ">word", "~*", "+@all", "-bgrewriteaof"])
    url = f"redis://worker:word@127.0.0.1:{server.port}"
    assert "BGREWRITEAOF" in in_process("prune", "--workload", "bad.py", "--redis", url).stderr


def test_an_export_names_only_what_was_asked_for(both, tmp_path):
    for asked, names in [(("--workload", "good.py"), {GOOD}), (("--workload", both[1]), {BAD}), ((), {GOOD, BAD})]:
        in_process("export", tmp_path / "out", *asked)
        assert set(exports.read(tmp_path / "out").workloads) == names


@pytest.mark.quick
def test_a_mistaken_run_empties_no_file(cli, tmp_path):
    (tmp_path / "mine").write_text("text")
    cli("run", "--stats", "mine", code=2)
    cli("run", "--stats", "mine", "--store", "mine", "--", "true", code=2)
    assert (tmp_path / "mine").read_text() == "text"


def test_a_private_file_stays_private_when_it_is_written_again(tmp_path):
    (path := tmp_path / "out").touch(0o640)
    files.write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_cache_deletes_no_file_of_the_user_s(tmp_path):
    for name in ("notes.txt", "0123456789abcdef"):
        (tmp_path / name).touch()
    cache_folder.forget_least_used(tmp_path, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
