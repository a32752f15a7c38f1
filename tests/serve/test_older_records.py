"""Records that the first release stored: under a target's former name, or with opts that miscompile."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from autotune.db import keys
from autotune.fleet.submissions import Submissions
from autotune.model.candidate import Candidate
from autotune.model.record import CHECK_VERSION
from autotune.serve.offers import MISSED, Runs
from autotune.serve.resolver import Resolver
from tests.records import ALSO_RIGHT, MISCOMPILED, RIGHT, StoredSum, in_process
from tests.support import PROGRAMS, best_offers, eventually, program

SPELLED_OUT = {"ALIGNED": "1"}  # a default, which the first release put in the target's name


@pytest.fixture
def kernel(store, measurer):
    return StoredSum(store, measurer)


@pytest.fixture
def former(measurer):
    return replace(measurer.device.target, compiler=f"{measurer.device.target.compiler} ALIGNED=1")


@pytest.fixture
def from_each_source(server, cli, tmp_path):
    """Runs the sum on Redis, then on an export, then on the local copy."""

    def runs(env=None):
        from_redis = cli.run(*program("odd_sum.py"), env=env)
        in_process("export", tmp_path / "exported")
        server.stop()
        others = (cli.run(*program("odd_sum.py"), flags=flags, env=env) for flags in (("--store", "exported"), ()))
        return [from_redis, *others]

    return runs


def test_miscompiled_opts_are_refused_from_redis_an_export_and_the_local_copy(kernel, from_each_source):
    kernel.hold(MISCOMPILED, check=CHECK_VERSION)
    for result in from_each_source():
        assert json.loads(result.stdout)["sum"] == 509 and "PADTO" not in result.stdout
        assert (result.stats["hits"], result.stats["causes"]) == (0, {"with an unusable record": 1})


def test_enable_refuses_miscompiled_opts_says_what_to_run_and_submits_their_kernel(kernel, store):
    kernel.hold(MISCOMPILED)
    code = "import autotune; autotune.enable(submit_misses=True); import odd_sum"
    result = subprocess.run([sys.executable, "-B", "-c", code], cwd=PROGRAMS, capture_output=True, text=True)
    assert (json.loads(result.stdout)["sum"], "autotune store verify" in result.stderr) == (509, True)
    assert [entry.kernel for each in Submissions(store).all() for entry in each.entries] == [kernel.pair.kernel]


def test_a_former_name_is_one_hit_from_redis_an_export_and_the_local_copy(kernel, former, from_each_source):
    kernel.hold(RIGHT, target=former)
    for result in from_each_source(SPELLED_OUT):
        assert json.loads(result.stdout) == {"sum": 509, "opts": [list(opt) for opt in RIGHT]}
        assert (result.stats["hits"], result.stats["misses"]) == (1, 0)


def test_a_miss_counts_once_and_is_submitted_for_today_s_target(store, measurer, cli):
    result = cli.run(*program("odd_sum.py"), flags=["--submit-misses"], env=SPELLED_OUT)
    assert result.stderr.startswith("autotune: 0 of 1 kernels hit, 0% of the time covered; missed 1 never submitted;")
    assert result.stderr.endswith("; submitted 1 for tuning\n")
    [submission] = Submissions(store).all()
    assert submission.selects(measurer.device.target)


def test_today_s_name_goes_first_and_the_fleet_counts_each_lookup_once(kernel, former, server, measurer):
    kernel.hold(RIGHT, target=former)
    record, resolver = kernel.hold(ALSO_RIGHT), Resolver(server.url)
    assert best_offers(resolver, record.target, record.kernel) == [Candidate(ALSO_RIGHT)]
    resolver.report(
        [Runs(key, record.target.key, "CPU", state, "") for key, state in (("a", "tuned"), ("b", MISSED))] * 2
    )
    resolver.close()
    eventually(lambda: server.client.hgetall(keys.LOOKUPS) == {b"hit:CPU": b"1", b"miss:CPU": b"1"})


def test_a_record_under_a_former_name_is_verified_and_reaches_tinygrad_s_cache(kernel, former, cli, tmp_path):
    kernel.hold(RIGHT, target=former)
    env = SPELLED_OUT | {"CACHEDB": str(tmp_path / "cache.db")}
    assert [each["state"] for each in cli.json("store verify", env=env)] == ["passed"]
    assert cli.json("store export", "--tinygrad-cache", env=env)[0]["records"] == 1
    stock = subprocess.check_output(program("odd_sum.py"), env=os.environ | env | {"BEAM": "2"})
    assert json.loads(stock)["opts"] == [list(opt) for opt in RIGHT]
