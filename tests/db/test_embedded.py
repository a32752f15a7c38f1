import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from autotune.db.connection import Connection
from autotune.errors import AutotuneError
from tests.support import DUMMY, ROOT, eventually, processes_of

NOT_UTF_8 = os.fsdecode(b"caf\xe9")


@pytest.fixture
def tmp_path():
    """Short enough to hold a socket, which pytest's own is not always."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_users_share_one_server_which_ends_with_the_last_and_keeps_its_data(home):
    with Connection() as first:
        with Connection() as second:
            second.redis.set("kept", "yes")
            assert first.redis.info()["process_id"] == second.redis.info()["process_id"]
        assert first.redis.get("kept") == b"yes"
        assert processes_of(home)
    assert not processes_of(home)
    with Connection() as later:
        assert later.redis.get("kept") == b"yes"


def test_it_ends_after_its_last_user_is_killed(home):
    code = "from autotune.db.embedded import Embedded; held = Embedded(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        assert len(processes_of(home)) == 3
        user.kill()
    eventually(lambda: not processes_of(home))


def test_commands_that_come_and_go_at_once_never_find_it_missing(home):
    code = "from autotune.db.connection import Connection\n"
    code += "for _ in range(10):\n with Connection() as c: c.redis.incr('n')"
    users = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(4)]
    assert [user.wait() for user in users] == [0] * 4
    with Connection() as connection:
        assert connection.redis.get("n") == b"40"


@pytest.mark.parametrize("name", ["x" * 150, "with space, % and ?#", NOT_UTF_8, NOT_UTF_8 * 30], ids=ascii)
def test_any_home_path_works(tmp_path, monkeypatch, name):
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / name))
    with Connection() as connection:
        assert connection.redis.ping()


def test_damaged_data_is_reported_and_left_in_place(home):
    with Connection() as connection:
        connection.redis.set("a", "b")
    [log] = home.glob("redis/appendonlydir/*.incr.aof")
    log.write_bytes(b"not a log\n" * 9)
    with pytest.raises(AutotuneError, match="the embedded Redis did not start"):
        Connection()
    assert log.read_bytes() == b"not a log\n" * 9


@pytest.mark.parametrize("killed", [["server"], ["keeper"], ["keeper", "server"]], ids=" and ".join)
@pytest.mark.parametrize("name", ["home", "x" * 150], ids=["short", "long"])
def test_its_users_go_on_when_it_is_killed(tmp_path, monkeypatch, name, killed):
    monkeypatch.setenv("AUTOTUNE_HOME", str(home := tmp_path / name))
    with Connection(retry_s=10) as first, Connection(retry_s=10) as second:
        first.redis.set("kept", "yes")
        server, address = first.redis.info()["process_id"], Path(first.url.removeprefix("unix://"))
        [keeper] = set(processes_of(home)) - {server}
        for each in killed:
            os.kill({"server": server, "keeper": keeper}[each], signal.SIGKILL)
        assert second.redis.get("kept") == first.redis.get("kept") == b"yes"
    eventually(lambda: not processes_of(home))
    assert not address.exists() and address.parent.exists() == (name == "home")


def write_log(home, rewritten=False, snapshot=False):
    """Stores a, b and c, the last two in one transaction. Returns the file that Redis appends to."""
    with Connection() as connection:
        connection.redis.set("a", "1")
        connection.redis.pipeline().set("b", "2").set("c", "3").execute()
        if snapshot:  # as earlier releases of autotune had it
            connection.redis.config_set("aof-use-rdb-preamble", "yes")
        if rewritten:
            connection.redis.bgrewriteaof()
            eventually(lambda: not connection.redis.info()["aof_rewrite_in_progress"])
    return max(home.glob("redis/appendonlydir/*.incr.aof"))


TORN = b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n$9\r\nhal"
TAILS = {
    "zeros": bytes(4096),
    "garbage": b"\xff*1\r\nnoise" * 99,
    "half a command": TORN,
    "half a command and zeros": TORN + bytes(4096),
    "half a transaction": b"*1\r\n$5\r\nMULTI\r\n*2\r\n$3\r\nDEL\r\n$1\r\na\r\n" + bytes(512),
}


@pytest.mark.parametrize(("tail", "rewritten"), [*((name, False) for name in TAILS), ("zeros", True)])
def test_a_damaged_tail_is_copied_cut_and_reported(home, caplog, tail, rewritten):
    log = write_log(home, rewritten)
    log.write_bytes(damaged := log.read_bytes() + TAILS[tail])
    for _ in range(2):
        with Connection() as connection:
            assert connection.redis.mget("a", "b", "c") == [b"1", b"2", b"3"]
            connection.redis.incr("n")
    [copy], [said] = home.glob("redis/damaged-*"), caplog.messages
    assert copy.read_bytes() == damaged
    assert f"last {len(TAILS[tail])} bytes" in said and str(copy) in said


def test_the_tail_of_a_log_in_one_file_with_a_snapshot_is_cut_too(home, tmp_path):
    folder = write_log(home, rewritten=True, snapshot=True).parent
    [snapshot] = folder.glob("*.rdb")
    commands = b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n*2\r\n$4\r\nINCR\r\n$1\r\na\r\n"
    (home / "redis" / "appendonly.aof").write_bytes(snapshot.read_bytes() + commands + bytes(4096))  # as Redis 6 does
    folder.rename(tmp_path / "unused")
    with Connection() as connection:
        assert connection.redis.mget("a", "c") == [b"2", b"3"]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (b"*3\r\n$3\r\nSET\r\n$1\r\na", bytes(18)),
        (b"$1\r\n1\r\n", b"$9999\r\n1\r\n"),
        (b"*3\r\n$3\r\nSET\r\n$1\r\nc", b"?"),
    ],
    ids=["zeros", "a length past the end", "inside a transaction"],
)
def test_damage_before_good_data_is_reported_and_nothing_is_cut(home, good, bad):
    log = write_log(home)
    log.write_bytes(damaged := log.read_bytes().replace(good, bad))
    with pytest.raises(AutotuneError, match=r"is damaged at byte .* good data follows"):
        Connection()
    assert log.read_bytes() == damaged and not processes_of(home)


def test_a_home_whose_name_is_not_utf_8_is_tuned_in_repaired_and_read(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(home := tmp_path / NOT_UTF_8))
    assert cli.json("tune", *DUMMY, "--budget", "0.1s")["state"] == "done"
    [log] = home.glob("redis/appendonlydir/*.incr.aof")
    log.write_bytes(log.read_bytes() + bytes(4096))
    listed = cli("store", "ls")
    assert "matmul" in listed.stdout and "kept a copy of the whole as " in listed.stderr

    model = ROOT / "examples" / "run_model.py"
    enabled = f"import autotune, runpy; autotune.enable(); runpy.run_path({str(model)!r}, run_name='__main__')"
    assert subprocess.run([sys.executable, "-c", enabled, "dummy"], capture_output=True, check=True).stderr == b""
    assert len(list(home.glob("records/*/*"))) == len(list(home.glob("programs/*"))) == 1
    assert cli.run(sys.executable, model, "dummy").stats["hits"] == 1


def stored():
    with Connection() as connection:
        return connection.redis.mget("a", "b", "c")


def log_files(home):
    return {path: path.read_bytes() for path in home.glob("redis/appendonly*/*")}


def test_it_starts_under_a_locale_that_is_not_installed(home, monkeypatch):
    for name in ("LANG", "LC_COLLATE", "LC_ALL"):
        monkeypatch.setenv(name, "xx_YY.UTF-8")
    assert stored() == [None] * 3


@pytest.mark.parametrize("snapshot", [False, True], ids=["a new store", "one with a snapshot"])
def test_the_log_comes_to_hold_only_commands(home, snapshot):
    write_log(home, rewritten=True, snapshot=snapshot)
    assert any(data.startswith(b"REDIS") for data in log_files(home).values()) == snapshot
    assert stored() == [b"1", b"2", b"3"]
    assert not any(data.startswith(b"REDIS") for data in log_files(home).values())
    assert stored() == [b"1", b"2", b"3"]


@pytest.fixture
def use_redis_6(tmp_path, monkeypatch):
    """Puts first on PATH a server that, like Redis 6, knows neither the folder of parts nor the option for it."""

    def use():
        (script := tmp_path / "redis-server").write_text(
            "#!/bin/sh\n"
            'case "$*" in *--appenddirname*) echo ">>> \'appenddirname \\"appendonlydir\\"\'"; exit 1;; esac\n'
            f'exec {shutil.which("redis-server")} "$@" --appenddirname unseen\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return use


def test_a_server_that_knows_only_one_file_gets_all_the_parts_in_it(home, use_redis_6):
    write_log(home, rewritten=True)
    with Connection() as connection:
        connection.redis.incr("c")
    use_redis_6()
    assert stored() == [b"1", b"2", b"4"]


@pytest.mark.parametrize("server", ["older", "Redis 6"])
def test_a_snapshot_that_the_server_cannot_read_is_refused_and_kept(home, use_redis_6, server):
    [snapshot] = write_log(home, rewritten=True, snapshot=True).parent.glob("*.rdb")
    snapshot.write_bytes(b"REDIS0099" + snapshot.read_bytes()[9:])
    before = log_files(home)
    if server == "Redis 6":
        use_redis_6()
    with pytest.raises(AutotuneError, match=r"Redis \d+\.\d+ wrote the store .*redis-server cannot read"):
        Connection()
    assert log_files(home) == before


@pytest.mark.parametrize("lost", ["*.manifest", "*.base.aof"])
@pytest.mark.parametrize("is_redis_6", [False, True])
def test_it_does_not_start_without_a_part_of_its_log(home, use_redis_6, lost, is_redis_6):
    next(write_log(home, rewritten=True).parent.glob(lost)).unlink()
    before = log_files(home)
    if is_redis_6:
        use_redis_6()
    with pytest.raises(AutotuneError, match=r"appendonly\.aof\.\S+ .*is missing"):
        Connection()
    assert log_files(home) == before


@pytest.mark.parametrize("parts_are_gone", [False, True])
def test_joining_the_parts_may_be_interrupted(home, parts_are_gone):
    parts = write_log(home, rewritten=True).parent
    whole = b"".join(path.read_bytes() for path in sorted(parts.glob("*.aof"), key=lambda path: "incr" in path.name))
    (home / "redis" / "appendonly.joined").write_bytes(whole if parts_are_gone else whole[:9])
    if parts_are_gone:
        parts.rename(home / "redis" / "discarded-parts")
    assert stored() == [b"1", b"2", b"3"]


def test_a_second_log_that_redis_6_once_started_becomes_a_store_of_its_own(home, caplog, monkeypatch):
    write_log(home)
    (home / "redis" / "appendonly.aof").write_bytes(b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n$1\r\n6\r\n")
    assert stored() == [b"1", b"2", b"3"]
    [second] = home.glob("redis/second-store-*")
    assert f"AUTOTUNE_HOME={second}" in caplog.text
    monkeypatch.setenv("AUTOTUNE_HOME", str(second))
    assert stored() == [b"6", None, None]


def test_a_store_that_another_machine_holds_is_refused_by_that_machine_s_name(home):
    with Connection() as first:
        (home / "redis" / "host").write_text("gpu-box-7")
        Connection().close()  # a container has another name too, and can reach the socket
        (address := Path(first.url.removeprefix("unix://"))).rename(hidden := address.with_name("hidden"))
        with pytest.raises(AutotuneError, match=r"in use on the machine gpu-box-7.*AUTOTUNE_HOME"):
            Connection()
        hidden.rename(address)
        assert first.redis.set("a", "1")
    assert stored()[0] == b"1"


def test_a_search_logs_only_commands_that_redis_6_knows(cli, home, candidates_win):
    """Redis may log a command as another, newer one."""
    cli("tune", *DUMMY, "--budget", "0.1s")
    names = set(re.findall(rb"\r\n\*\d+\r\n\$\d+\r\n([A-Za-z]+)\r\n", b"".join(log_files(home).values())))
    with Connection() as connection:
        script = "local found = redis.call('COMMAND', 'DOCS', ARGV[1])[2] return found[4]"
        since = {name: connection.redis.eval(script, 0, name).decode() for name in names}
    assert since and all(tuple(map(int, each.split("."))) <= (6, 2, 0) for each in since.values()), since


def test_a_command_that_the_server_does_not_know_is_rewritten_by_the_next_that_does(home):
    log = write_log(home)
    log.write_bytes(log.read_bytes().replace(b"SET\r\n$1\r\na", b"NEW\r\n$1\r\na"))
    with pytest.raises(AutotuneError, match="a newer server wrote the store"):
        Connection()
    log.write_bytes(log.read_bytes().replace(b"NEW", b"SET"))
    assert stored() == [b"1", b"2", b"3"] and not log.exists()
