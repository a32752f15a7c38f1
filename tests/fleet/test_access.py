"""Passwords, roles, TLS and Sentinel, each on servers that the test starts."""

import contextlib
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from autotune import settings
from autotune.db import clients, keys
from autotune.db.connection import Connection
from autotune.errors import UsageError
from autotune.fleet import presence
from autotune.fleet.submissions import Submissions
from autotune.model.submission import Search, Terms
from autotune.producer import enqueue
from autotune.store import Store
from tests.support import (
    DUMMY,
    HARDWARE,
    ROOT,
    RedisServer,
    all_trials,
    eventually,
    fetch,
    free_port,
    matmul,
    processes_of,
    program,
    use_up_budgets,
    workload_of,
)

SECRET = "s3cret"


@pytest.fixture
def role(tmp_path):
    """Each role's URL, on a server started as docker-compose.yml starts it."""
    passwords = {f"{name}_PASSWORD": f"{SECRET}-{name.lower()}" for name in ("READER", "PRODUCER", "WORKER", "ADMIN")}
    passwords["REDIS_PASSWORD"] = f"{SECRET}-default"
    with RedisServer(tmp_path / "server", command=("sh", ROOT / "deploy/redis/start.sh"), env=passwords) as server:
        yield lambda name: f"redis://{name}:{SECRET}-{name}@127.0.0.1:{server.port}"


def test_each_role_can_do_its_job_and_no_password_shows(role, cli, home):
    admin, app = redis.Redis.from_url(role("admin")), program("layer.py")
    ports, env = [free_port(), free_port()], {name: {"AUTOTUNE_REDIS_URL": role(name)} for name in ("worker", "reader")}
    worker = cli.start("worker", "--device", "CPU:all", "-v", "--metrics-port", ports[0], env=env["worker"])
    eventually(lambda: presence.workers(Store(admin)))  # whoever opens a new store first tries to mark it as migrated
    exporter = cli.start("exporter", "--port", ports[1], env=env["reader"])
    said = [cli("submit", "--redis", role("producer"), "--budget", "0.1s", "--wait", "--", *app, role("reader"))]
    said += [
        cli.run(*app, env=env["reader"]),
        *(cli(*words, env=env["reader"]) for words in (["status"], ["store", "ls"])),
    ]
    assert said[1].stats["hits"] == 2 == int(admin.hget(keys.LOOKUPS, "hit:CPU"))
    for name, *words in (
        *(("reader", *each.split()) for each in ("workers", "store export all", "doctor --device CPU")),
        ("reader", "report", said[0].stdout.split()[0]),
        ("producer", "submit", *DUMMY, "--device", "AMD", "--json"),
        ("worker", "store", "import", "all"),
        ("default", "store", "prune", "--workload", "dummy"),
    ):
        cli(*words, env={"AUTOTUNE_REDIS_URL": role(name)})
    assert [entry for entry in admin.acl_log() if entry["object"] != "client|list"] == []

    shown = [fetch(port, "/metrics") for port in ports] + [fetch(ports[1], "/discovery")]
    assert all(shown) and 'autotune_records{device="CPU"} 2.0' in shown[1]
    for pid in processes_of(home):
        with contextlib.suppress(OSError):
            shown.append(Path(f"/proc/{pid}/cmdline").read_text())
    for process in (worker, exporter):
        process.terminate()
        shown += process.communicate(timeout=60)
        assert process.returncode == 0
    assert SECRET not in "".join([*shown, *(each.stdout + each.stderr for each in said)])


@pytest.mark.parametrize("name", ["reader", "producer"])
def test_only_a_worker_can_write_a_record(role, name):
    client, record = redis.Redis.from_url(role(name)), keys.records("k")
    redis.Redis.from_url(role("worker")).hset(record, "target", "opts")
    attempts = [("HSET", record, "t", "x"), ("HINCRBY", record, "t", 1), ("DEL", record), ("EXPIRE", record, 1)]
    attempts += [
        ("RENAME", keys.LOOKUPS, record),
        ("EVAL", "return 1", 0),
        ("FLUSHALL",),
        ("CONFIG", "SET", "save", ""),
    ]
    for attempt in attempts:
        with pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command(*attempt)
    assert client.hgetall(record) == {b"target": b"opts"}


@pytest.mark.parametrize("name", ["default", "reader", "producer", "worker"])
def test_no_role_but_admin_may_run_the_server_or_write_other_keys(role, name):
    admin = redis.Redis.from_url(role("admin"))
    for attempt in ("FLUSHALL", "CONFIG SET dir /", "ACL SETUSER x", "SHUTDOWN", "REPLICAOF NO ONE", "SET other 1"):
        assert b"no permissions" in admin.execute_command("ACL", "DRYRUN", name, *attempt.split())


def test_a_worker_may_run_every_command_that_the_source_names(role):
    """Some are only sent after a fault."""
    source = "".join(path.read_text() for path in (ROOT / "autotune").rglob("*.py"))
    calls = re.findall(r"(?:redis|pipeline)(?:\([\w=]*\))?\.(\w+)\(|redis\.call\('(\w+)", source)
    admin = redis.Redis.from_url(role("admin"))
    used = {"".join(each).lower() for each in calls} & {each.decode() for each in admin.command_list()}
    allowed = {each.removeprefix("+") for each in admin.acl_getuser("worker")["commands"]}
    assert used - allowed == {"bgrewriteaof"}


def test_a_program_gets_its_records_though_the_first_sentinel_never_answers(tmp_path, server, store):
    (config := tmp_path / "s.conf").write_text(f"sentinel monitor farm 127.0.0.1 {server.port} 1\n")
    sentinel = RedisServer(tmp_path / "c", command=("redis-server", config, "--sentinel"))
    with sentinel, socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis+sentinel://127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{sentinel.port}"
        store.redis.set("found", "yes")
        assert clients.client(f"{url}/farm", socket_timeout=None).get("found") == b"yes"
        with pytest.raises(redis.ConnectionError, match="No master found for 'other'"):
            clients.client(f"{url}/other", socket_timeout=0.2, retry=Retry(NoBackoff(), 0)).ping()


def test_a_producer_may_tidy_old_submissions(role):
    admin, store = (Store(redis.Redis.from_url(role(name))) for name in ("admin", "producer"))
    old, gone = (enqueue(store, workload_of(matmul()), "AMD", Terms(Search())) for _ in range(2))
    admin.redis.pipeline().persist(keys.submission(old)).delete(keys.submission(gone)).execute()
    new = enqueue(store, workload_of(matmul()), "AMD", Terms(Search()))
    assert Submissions(store).open_for(HARDWARE) == []
    assert admin.redis.smembers(keys.SUBMISSIONS) == {old.encode(), new.encode()}
    assert admin.redis.ttl(keys.submission(old)) > 0


def test_a_reader_that_submits_is_told_why_it_cannot(role, cli):
    error = cli("submit", *DUMMY, "--redis", role("reader"), code=1).stderr
    assert "does not let this user do that" in error and SECRET not in error


def test_tls(tmp_path, cli):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request, *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    options = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
    with RedisServer(tmp_path / "server", *options, "--requirepass", SECRET):
        url = f"rediss://:{SECRET}@127.0.0.1:{port}"
        assert "certificate verify failed" in cli("status", "--redis", url, code=1).stderr
        tune_and_run(cli, f"{url}?ssl_ca_certs={certificate}")


def tune_and_run(cli, url, budget="0.1s", meanwhile=lambda: None):
    env, app = {"AUTOTUNE_REDIS_URL": url}, program("layer.py")
    cli.start("worker", env=env)
    waiting = cli.start("submit", "--budget", budget, "--wait", "--", *app, env=env)
    waiting.stdout.readline()
    meanwhile()
    errors = waiting.communicate(timeout=120)[1]
    assert waiting.returncode == 0, errors
    assert cli.run(*app, env=env).stats["hits"] == 2


def test_sentinel_carries_a_search_through_a_failover(tmp_path, cli):
    guarded, config = (
        ("--requirepass", SECRET, "--masterauth", SECRET, "--repl-diskless-sync-delay", 0),
        tmp_path / "s.conf",
    )
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(RedisServer(tmp_path / "a", *guarded))
        replica = stack.enter_context(RedisServer(tmp_path / "b", *guarded, "--replicaof", "127.0.0.1", master.port))
        copy = redis.Redis("127.0.0.1", replica.port, password=SECRET)
        eventually(lambda: copy.info()["master_link_status"] == "up")
        lines = (
            f"monitor farm 127.0.0.1 {master.port} 1",
            f"auth-pass farm {SECRET}",
            "down-after-milliseconds farm 1000",
        )
        config.write_text("".join(f"sentinel {line}\n" for line in lines) + "requirepass watch\n")
        sentinel = stack.enter_context(RedisServer(tmp_path / "c", command=("redis-server", config, "--sentinel")))

        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
        url = f"redis+sentinel://:{SECRET}@{hosts}/farm?sentinel_password=watch"

        def fail_over():
            eventually(lambda: copy.keys(f"{keys.PREFIX}trials:*"))
            with Connection(url, retry_s=40) as connection, ThreadPoolExecutor() as threads:
                in_flight = threads.submit(connection.redis.blmove, "from", "to", 0)
                eventually(lambda: any(each["cmd"] == "blmove" for each in connection.redis.client_list()))
                master.stop()
                eventually(lambda: copy.info()["role"] == "master")
                copy.rpush("from", "the new primary")
                assert in_flight.result(60) == b"the new primary"
            before = len(all_trials(Store(copy)))
            eventually(lambda: len(all_trials(Store(copy))) > before)
            use_up_budgets(Store(copy))

        tune_and_run(cli, url, "10m", fail_over)
        assert copy.info()["role"] == "master"


@pytest.mark.parametrize(
    "url",
    [
        f"redis://user:{SECRET}",
        f"redis://:{SECRET}@host:port",
        f"redis://:{SECRET}/more@host",
        f"redis://:{SECRET}#more@host",
        f"redis+sentinel://:{SECRET}@host",
        f"redis+sentinel://host,/farm?sentinel_password={SECRET}",
        f":{SECRET}@host",
    ],
)
def test_a_malformed_url_does_not_show_its_password(url):
    with pytest.raises(UsageError, match="malformed Redis URL") as caught:
        settings.redis_url(url)
    assert SECRET not in str(caught.value)
