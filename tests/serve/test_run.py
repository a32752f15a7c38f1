"""Programs under `autotune run` and `enable()`, with records that the tests put in the store."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import venv
from pathlib import Path

import pytest

from autotune.compiler import version
from autotune.db import keys
from autotune.model.candidate import Opt, Recipe
from autotune.model.record import Verdict
from autotune.serve import redis_reader
from autotune.serve.resolver import Resolver
from tests.records import LISTED, MISCOMPILED, StoredSum
from tests.support import HARDWARE, ROOT, best_offers, changed, free_port, importing_from, program

OUR_BIN = Path(sys.executable).parent


def compiled(result):
    return json.loads(result.stdout)["opts"]


@pytest.mark.parametrize(
    ("mode", "env"),
    [
        ("eager", {}),
        ("eager", {"PARALLEL": "2"}),
        ("jit", {}),
        ("eager", {"BEAM": "2"}),
        ("jit", {"JITBEAM": "2"}),
        ("jit", {"HCQ2": "1"}),
    ],
)
def test_hits_compile_with_the_stored_opts(put, cli, mode, env):
    put()
    put((), index=1, verdict=Verdict.DEFAULT)
    result = cli.run(*program("layer.py", mode), env=env | {"BEAM_DEBUG": "1"})
    assert "BEAM_SEARCH" not in result.stdout
    assert LISTED in compiled(result)
    counts = {"hits": 2, "misses": 0, "errors": 0, "causes": {}, "tuned": 1, "unsearched": 0, "nearby": 0, "covered": 1}
    counts |= {"similar": 0, "instant": 0}
    assert [(each["state"], each["calls"]) for each in result.stats.pop("kernels")] == [("tuned", 5), ("default", 5)]
    assert result.stats == counts
    assert result.stderr == "autotune: 2 of 2 kernels hit, 100% of the time covered\n"


@pytest.mark.quick
def test_enable_needs_no_wrapper_and_loads_neither_rq_nor_the_search(put):
    put()
    result = subprocess.run(program("layer.py", "enable"), capture_output=True, text=True, check=True)
    assert LISTED in compiled(result)
    assert (json.loads(result.stdout)["heavy"], result.stderr) == ([], "")


def test_disable_gives_the_default_back(put, cli):
    put()
    code = f"import autotune, runpy; autotune.enable(); autotune.disable(); runpy.run_path({program('layer.py')[1]!r})"
    assert LISTED not in compiled(cli.run(sys.executable, "-c", code))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"device": "AMD", "model": "gfx1100"}, "tuned only for another device (AMD gfx1100)"),
        ({"model": "older"}, "tuned only for another CPU (CPU older)"),
        ({"compiler": "clang 9"}, "tuned only for another compiler (clang 9, not"),
        ({"tinygrad": "0.14.0+0"}, "tuned only for another tinygrad build (0.14.0+0)"),
        ({"flags": (("TC", 0),)}, "tuned only for other codegen flags (TC=0)"),
    ],
)
def test_a_miss_explains_itself(put, cli, target, cause):
    put(**target)
    result = cli.run(*program("layer.py"))
    assert LISTED not in compiled(result)
    assert cause in result.stderr
    assert "1 never submitted" in result.stderr
    assert (result.stats["hits"], result.stats["misses"], result.stats["errors"]) == (0, 2, 0)


@pytest.mark.parametrize("opts", [(Opt("UPCAST", 0, 5),), (Opt("UPCAST", 9, None),), (Opt("FASTER", 0, 1),)])
def test_illegal_opts_cost_only_their_own_kernel_its_hit(put, cli, opts):
    put()
    put(opts, index=1)
    result = cli.run(*program("layer.py"), env={"PARALLEL": "2"})
    assert LISTED in compiled(result)
    assert [result.stats[name] for name in ("hits", "misses", "errors")] == [1, 1, 1]


def test_a_record_from_a_host_with_more_cores_hits(put, cli):
    put((Opt("THREAD", 0, 32),))
    result = cli.run(*program("layer.py"), env={"NUM_CPU_THREADS": "1"})
    assert [["THREAD", 0, 32]] in compiled(result)


def test_corrupt_records_give_the_default_and_one_warning(store, measurer, workload):
    first, second = (keys.records(entry.kernel) for entry in workload.entries)
    store.redis.hset(first, measurer.device.target.key, b"\x93junk")
    store.redis.set(second, "not even a hash")
    result = subprocess.run(program("layer.py", "enable"), capture_output=True, text=True, check=True)
    assert (result.stderr.count("\n"), "damaged" in result.stderr) == (1, True)


@pytest.mark.quick
def test_with_redis_down_the_local_copy_serves_what_was_used_before(put, server, cli):
    put()
    before = cli.run(*program("layer.py"))
    server.stop()
    after = cli.run(*program("layer.py"))
    assert after.stdout == before.stdout
    assert [after.stats[name] for name in ("hits", "misses", "errors")] == [1, 1, 1]
    assert "cannot read Redis" in after.stderr


def test_a_frozen_redis_does_not_stop_the_program(server, cli):
    server.process.send_signal(signal.SIGSTOP)
    assert "too slow" in cli.run(*program("layer.py")).stderr


def test_a_slow_redis_is_given_up_on_after_one_allowance_for_all_reads(server):
    def delay(listener):
        with listener.accept()[0] as ours, socket.create_connection(("127.0.0.1", server.port)) as theirs:
            while request := ours.recv(1 << 16):
                theirs.sendall(request)
                time.sleep(redis_reader.WAIT_S / 5)
                ours.sendall(theirs.recv(1 << 16))

    with socket.create_server(("127.0.0.1", port := free_port())) as listener:
        threading.Thread(target=delay, args=(listener,), daemon=True).start()
        resolver = Resolver(f"redis://127.0.0.1:{port}")
        causes = [best_offers(resolver, HARDWARE, str(index))[0] for index in range(50)]
        resolver.close()
    assert causes.count("not in the local copy") >= 45


@pytest.fixture
def newer_tinygrad(tmp_path):
    """One that has lost something that we use."""
    (tmp_path / "site" / "tinygrad-0.99.0.dist-info").mkdir(parents=True)
    copy = tmp_path / "site" / "tinygrad"
    shutil.copytree(version.package_dir(), copy, ignore=shutil.ignore_patterns("viz", "nv*", "am"))
    source = copy / "codegen" / "opt" / "postrange.py"
    source.write_text(source.read_text().replace("real_axis", "true_axis"))
    return importing_from(tmp_path / "site")


def test_an_unsupported_tinygrad_gets_one_message_and_the_program_runs(cli, newer_tinygrad):
    enabled = subprocess.run(
        program("layer.py", "enable"), env=os.environ | newer_tinygrad, capture_output=True, text=True, check=True
    )
    refused = cli("tune", "--model", "dummy", env=newer_tinygrad, code=1)
    for result in (cli.run(*program("layer.py"), env=newer_tinygrad), enabled, refused):
        assert result.stderr.count("\n") == result.stderr.count("tinygrad 0.99.0 in ") == 1
        assert "lacks tinygrad.codegen.opt.postrange.Scheduler.real_axis" in result.stderr


def test_the_program_keeps_its_own_sitecustomize_and_its_settings_before_the_import(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = "import os; os.environ['NOOPT'] = '1'; from tinygrad.helpers import NOOPT; print(NOOPT.value)"
    lines = cli.run(sys.executable, "-c", code, env={"PYTHONPATH": str(tmp_path)}).stdout.split()
    assert lines == ["mine", "mine", "1"]  # once in autotune's own process


@pytest.mark.quick
def test_child_processes_are_served_too(put, cli):
    put()
    assert LISTED in compiled(cli.run("sh", "-c", '"$@"; true', "sh", *program("layer.py")))


@pytest.mark.parametrize("url", ["localhost:6379", "redis://127.0.0.1:port"])
def test_a_malformed_url_in_the_environment_gets_a_warning_and_then_the_program(cli, url):
    result = cli.run("sh", "-c", "echo ran >&2; exit 7", env={"AUTOTUNE_REDIS_URL": url}, code=7)
    warning, ran = result.stderr.splitlines()
    assert ("malformed Redis URL" in warning, ran, result.stats["errors"]) == (True, "ran", 1)


# It compiles the matmul of layer.py with nothing but tinygrad, and says what else it can import.
BARE = """
import importlib.util, json, os, sys
from tinygrad import Tensor, TinyJit
from tinygrad.codegen import to_program_cache
step = TinyJit(lambda x, weight: (x @ weight.T).contiguous().max(1).realize())
for _ in range(3):
    step(Tensor.empty(64, 256), Tensor.empty(256, 256))
opts = [[[o.op.name, o.axis, o.arg] for o in p.src[0].arg.applied_opts] for p in to_program_cache.values()]
found = {name: spec.origin for name in sys.argv[1:] if (spec := importlib.util.find_spec(name))}
print(json.dumps({"opts": opts, "found": found, "path": os.environ["PATH"]}))
"""
OUR_PACKAGES = ("autotune", "msgpack", "numpy", "redis", "rich")


@pytest.mark.parametrize("namesake", ["autotune.py", "autotune/__init__.py"])
def test_an_unrelated_autotune_beside_the_program_is_not_run_and_stays_the_program_s(put, cli, tmp_path, namesake):
    put()
    (tmp_path / namesake).parent.mkdir(exist_ok=True)
    (tmp_path / namesake).write_text("raise SystemExit('it was run')")
    (tmp_path / "app.py").write_text(BARE)
    result = cli.run(sys.executable, "app.py", "autotune")
    assert LISTED in compiled(result)
    assert json.loads(result.stdout)["found"] == {"autotune": str(tmp_path / namesake)}


@pytest.fixture
def users_path():
    """A PATH without our environment, and so without the clang that scripts/setup may have put there."""
    return os.pathsep.join(each for each in os.environ["PATH"].split(os.pathsep) if each != str(OUR_BIN))


@pytest.fixture
def other_python(tmp_path):
    """That of a virtual environment which holds only tinygrad."""
    venv.create(tmp_path / "other", symlinks=True)
    [packages] = (tmp_path / "other").glob("lib/*/site-packages")
    for folder in version.package_dir().parent.glob("tinygrad*"):
        if "autotune" not in folder.name:
            (packages / folder.name).symlink_to(folder)
    return tmp_path / "other" / "bin" / "python"


def test_a_program_in_another_environment_hits_and_gets_nothing_of_ours(put, cli, other_python, users_path):
    put()
    result = cli.run(other_python, "-c", BARE, *OUR_PACKAGES, flags=["--submit-misses"], env={"PATH": users_path})
    assert LISTED in compiled(result)
    assert result.stderr.endswith("submitted 1 for tuning\n")
    assert [json.loads(result.stdout)[name] for name in ("found", "path")] == [{}, users_path]


def test_a_program_in_another_environment_is_kept_from_miscompiled_opts(store, measurer, cli, other_python):
    StoredSum(store, measurer).hold(MISCOMPILED)
    result = cli.run(other_python, *program("odd_sum.py")[1:])
    assert (json.loads(result.stdout)["sum"], "autotune store verify" in result.stderr) == (509, True)


def test_a_program_in_another_environment_builds_a_recipe(put, store, cli, other_python, users_path):
    record = changed(put(), recipe=Recipe.of("rows", lanes=8, rows=4))
    assert store.replace_record(record, store.records([record.pair])[0][1])
    result = cli.run(other_python, "-c", BARE, env={"PATH": users_path})
    assert (LISTED in compiled(result), result.stats["tuned"], result.stats["errors"]) == (False, 1, 0)


def test_a_program_in_another_environment_is_captured_and_gets_nothing_of_ours(
    server, cli, workload, other_python, users_path
):
    result = cli("submit", "--", other_python, "-c", BARE, *OUR_PACKAGES, env={"PATH": users_path})
    seen = json.loads(result.messages[0])
    assert (seen["found"], seen["path"]) == ({}, users_path)
    assert all(server.client.exists(keys.kernel(entry.kernel)) for entry in workload.entries)


def test_a_command_that_only_our_environment_has_is_found_there(cli, tmp_path):
    result = cli.run("python", "-c", "import sys; print(sys.prefix)", env={"PATH": str(tmp_path)})
    assert result.stdout.strip() == sys.prefix


def test_the_checkout_s_script_lends_its_python_and_leaves_another_the_user_s_path(tmp_path, other_python, users_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts" / "autotune", tmp_path / "scripts")
    (tmp_path / "scripts" / "setup").symlink_to(shutil.which("true"))

    def prefix_and_path(python, **env):
        code = "import os, sys; print(os.path.realpath(sys.prefix)); print(os.environ['PATH'])"
        env = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"} | env
        return subprocess.check_output([script, "run", "--", python, "-c", code], env=env, text=True).splitlines()

    other, activated = str(other_python.parents[1]), f"{other_python.parent}{os.pathsep}{users_path}"
    assert prefix_and_path("python", PATH=users_path)[0] == os.path.realpath(sys.prefix)
    assert prefix_and_path(other_python, PATH=users_path) == [other, users_path]
    assert prefix_and_path("python", PATH=activated, VIRTUAL_ENV=other) == [other, activated]
