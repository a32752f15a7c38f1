import subprocess
import sys

import pytest

from autotune.errors import AutotuneError
from autotune.fleet.connection import Connection
from tests.support import eventually, processes_of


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
    code = "from autotune.fleet.embedded import Embedded; held = Embedded(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        assert len(processes_of(home)) == 3
        user.kill()
    eventually(lambda: not processes_of(home))


def test_commands_that_come_and_go_at_once_never_find_it_missing(home):
    code = "from autotune.fleet.connection import Connection\n"
    code += "for _ in range(10):\n with Connection() as c: c.redis.incr('n')"
    users = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(4)]
    assert [user.wait() for user in users] == [0] * 4
    with Connection() as connection:
        assert connection.redis.get("n") == b"40"


@pytest.mark.parametrize("name", ["x" * 150, "with space, % and ?#"])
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
