import json
import os
import re
import subprocess
import time
import zlib
from dataclasses import replace

import msgpack
import pytest

from autotune.db import exports, keys
from autotune.model.candidate import Opt
from autotune.model.record import CHECK_VERSION, Verdict
from tests.records import in_process
from tests.support import HARDWARE, free_port, program, record_of

GPU = replace(HARDWARE, device="AMD", model="gfx1100", tinygrad="0.13.0+11111111")
OPTS = (Opt("UPCAST", 0, 4),)


@pytest.fixture
def three(store):
    now = store.now()
    for kernel, target, age in [("aa", HARDWARE, 0), ("bb", HARDWARE, 40), ("aa", GPU, 10)]:
        store.replace_record(record_of(kernel, target, Verdict.TUNED, OPTS, 2.0, 1.0, created=now - age * 86400), b"")
    store.name_workload("bert 1x128 float32", ["aa"])
    store.name_workload("bert-large 1x128 float32", ["bb"])


def listed(command, *args):
    return sorted(
        (each["kernel"], each["target"][:3]) for each in json.loads(in_process(command, "--json", *args).stdout)
    )


def test_ls_and_show_filter(warm_cli, three):
    assert listed("ls", "--target", "amd") == listed("show", "--target", "gfx11") == [("aa", "AMD")]
    assert listed("ls", "--workload", "bert") == listed("show", "a") == [("aa", "AMD"), ("aa", "CPU")]
    assert "tuned: UPCAST(0,4)" in warm_cli("store", "show", "--workload", "large").stdout
    assert "the store has: bert" in warm_cli("store", "ls", "--workload", "gpt", code=1).stderr


def test_prune_removes_only_what_every_filter_matches(warm_cli, three):
    for careless in ((), ("--target", ""), ("--older-than", "30")):
        warm_cli("store", "prune", *careless, code=2)
    assert listed("prune", "--older-than", "5d", "--dry-run") == [("aa", "AMD"), ("bb", "CPU")]
    assert listed("prune", "--tinygrad", "0.1", "--dry-run") == []
    assert listed("prune", "--older-than", "5d", "--target", "CPU") == [("bb", "CPU")]
    assert listed("prune", "--tinygrad", "0.13") == [("aa", "AMD")]
    assert listed("ls") == [("aa", "CPU")]


def test_prune_prints_its_cut_off_and_drops_a_workload_name_with_its_last_record(three, store):
    def day():
        return time.strftime("%Y-%m-%d", time.gmtime(store.now() - 20 * 86400))

    before, said = day(), in_process("prune", "--older-than", "20d").stdout
    assert any(f"cut-off: records made before {each}" in said for each in (before, day()))
    assert set(store.workloads()) == {"bert 1x128 float32"}
    in_process("prune", "--target", "AMD")
    assert set(store.workloads()) == {"bert 1x128 float32"}
    in_process("prune", "--target", "CPU")
    assert not store.redis.keys(f"{keys.PREFIX}workload*")
    assert "1970-01-01" in in_process("prune", "--older-than", f"{10**30}d").stdout


def test_import_prefers_a_later_check_to_a_greater_speed_up(three, store, tmp_path):
    in_process("export", tmp_path / "old")
    checked = record_of("aa", HARDWARE, Verdict.TUNED, (), 3.0, 2.0, check=CHECK_VERSION)
    exports.write(tmp_path / "new", exports.Export((exports.Item(checked),), (), {}))
    for name in ("new", "old"):
        in_process("import", tmp_path / name)
        assert store.records([checked.pair])[0][0] == checked
    assert f"passed check version {CHECK_VERSION}\n" in in_process("show", "aa").stdout


def test_import_merges_and_never_replaces_a_better_record(warm_cli, three, store):
    warm_cli("store", "export", "all")
    store.redis.flushall()
    # The better one was timed on a slower host: its seconds are larger, and so is its speed-up.
    better, worse = (
        record_of("aa", HARDWARE, Verdict.TUNED, (), 9.0, 3.0),
        record_of("bb", HARDWARE, Verdict.DEFAULT, (), 1, 1),
    )
    assert all(store.replace_record(record, b"") for record in (better, worse))
    assert warm_cli.json("store import", "all") == {"added": 1, "replaced": 1, "kept": 1}
    assert [record.opts for record, _ in store.records([better.pair, worse.pair])] == [(), OPTS]
    assert warm_cli.json("store import", "all") == {"added": 0, "replaced": 0, "kept": 3}


def test_a_damaged_or_newer_file_is_refused_whole(warm_cli, three, store, tmp_path):
    warm_cli("store", "export", "all")
    store.redis.flushall()
    magic, _, packed = (tmp_path / "all").read_bytes().partition(b"\n")
    body = msgpack.unpackb(packed)[2]
    for content, cause in [
        (packed[:-20], "damaged"),
        (packed.replace(b"bb", b"bc"), "damaged"),
        (msgpack.packb([99, zlib.crc32(body), body]), "format 99"),
    ]:
        (tmp_path / "bad").write_bytes(magic + b"\n" + content)
        assert cause in warm_cli("store", "import", "bad", code=1).stderr
    assert warm_cli("run", "--store", "bad", "--", "echo", "ran", code=1).stdout == ""
    assert "is not a file from" in warm_cli("store", "import", __file__, code=1).stderr
    assert store.redis.dbsize() == 0


def test_an_export_serves_with_no_redis_and_carries_the_search_elsewhere(warm_cli, tmp_path):
    tuned = warm_cli.json("tune", "--budget", "2s", "--", *program("layer.py"))
    warm_cli("store", "export", "all", "--trials")
    nowhere = {"AUTOTUNE_HOME": str(tmp_path / "edge"), "AUTOTUNE_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}
    from_file = warm_cli.run(*program("layer.py"), flags=("--store", "all"), env=nowhere)
    assert (from_file.stats["hits"], from_file.stats["errors"]) == (2, 0)
    assert from_file.stdout == warm_cli.run(*program("layer.py")).stdout

    elsewhere = {"AUTOTUNE_HOME": str(tmp_path / "elsewhere")}
    warm_cli("store", "import", "all", env=elsewhere)

    def trials():
        return {each["kernel"]: len(each["trials"]) - 1 for each in warm_cli.json("store show", env=elsewhere)}

    # On a slow machine the budget may not have reached the lighter kernel, which then gets its turn.
    searched = {kernel: count for kernel, count in trials().items() if count}
    assert sum(searched.values()) == tuned["trials"] > 0
    warm_cli("tune", "--budget", "2s", "--", *program("layer.py"), env=elsewhere)
    assert searched.items() <= trials().items()


@pytest.mark.parametrize("device", ["CPU", "CL"])
def test_stock_beam_searches_nothing_after_the_tinygrad_cache_is_filled(cli, warm_cli, tmp_path, device):
    env = {"DEV": device, "CACHEDB": str(tmp_path / "cache.db")}
    for name in ("layer.py", "growing.py"):
        warm_cli("tune", "--budget", "0.3s", "--opts-only", "--", *program(name), env=env)
    result = cli("store", "export", "--tinygrad-cache", "--json", env=env)
    left_out = sum(map(int, re.findall(r"left out (\d+) records", result.stderr)))
    assert json.loads(result.stdout) == [{"file": env["CACHEDB"], "records": 3 - left_out}]
    stock = os.environ | env | {"BEAM": "2", "BEAM_DEBUG": "1"}
    printed = [
        subprocess.check_output(program(name), env=stock | {"BEAM_ESTIMATE": estimate}, text=True)
        for name, estimate in (("layer.py", "1"), ("growing.py", "0"))
    ]
    assert "BEAM_SEARCH" not in "".join(printed)
    alone, served = json.loads(printed[0]), json.loads(cli.run(*program("layer.py"), flags=["--exact"], env=env).stdout)
    assert alone["sum"] == served["sum"]
    assert sum(its != ours for its, ours in zip(alone["opts"], served["opts"], strict=True)) <= left_out
