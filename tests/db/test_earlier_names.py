"""Names that earlier releases stored lose their arguments.

Release 0.2.0 made the sample: it tuned good.py and bad.py, which share a kernel, and queued more. Every argument has
SEKRET in it.
"""

import json
import shlex
from dataclasses import replace

import msgpack
import pytest
import redis
import safetensors.numpy

from autotune.db import exports, keys
from autotune.db.connection import Connection
from autotune.db.embedded import Embedded
from autotune.db.migrations import names
from autotune.fleet.submissions import Submissions
from autotune.model.submission import Search, Terms
from autotune.model.text import digest
from autotune.serve.redis_reader import Reader
from autotune.store import Store
from autotune.tune.search import policy
from tests.support import HARDWARE, SAMPLES, matmul, workload_of

SAMPLE = SAMPLES / "names-1"
SCRIPTS = ["bad.py", "bad.py", "dummy", "good.py", "python"]


def fill(client):
    for command in msgpack.unpackb((SAMPLE / "redis.msgpack").read_bytes()):
        client.execute_command(*command)


def first_words(workloads):
    return sorted(name.split()[0] for name in workloads)


def files_with_a_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"SEKRET" in path.read_bytes()]


@pytest.mark.parametrize(
    ("words", "script"),
    [
        (("python", "-X", "SEKRET", "my app.py", "SEKRET"), "my app.py"),
        (("python", "-m", "tinygrad.llm", "SEKRET" * 20), "tinygrad.llm"),
        (("python", "-c", "print('SEKRET.py') " * 9), "python"),
        (("python", "/SEKRET" * 20 + "/app.py"), "python"),
        (("/folder" * 20 + "/python", "app.py"), "program"),
        (("env", "KEY=/SEKRET.py", "python", "app.py", "SEKRET.py"), "app.py"),
        (("env", "KEY=" + "SEKRET" * 20, "python", "app.py"), "env"),
        (("env", "./serve", "--language", "python", "SEKRET"), "python"),
        (("uv", "run", "python", "-m", "package", "SEKRET"), "package"),
        (("torchrun", "--rdzv-id", "SEKRET", "train.py", "SEKRET"), "train.py"),
        (("sh", "-c", "cd SEKRET && python app.py " + "SEKRET " * 20), "app.py"),
        (("./serve", "SEKRET.py"), "serve"),
        (("./serve", "SEKRET.onnx"), "serve"),
        (("./serve", "pin=1234"), "serve"),
        (("llama", "--key", "SEKRET"), "llama"),
    ],
)
def test_a_command_line_becomes_its_script(words, script):
    line = shlex.join(words)
    stored = line if len(line) <= 80 else f"{line[:77]}..."
    assert names.renamed(stored) == script
    assert names.renamed(f"retune of {stored}") == f"retune of {script}"


@pytest.mark.parametrize(
    "name",
    [
        "bert-large 2x512 bfloat16 train lamb",
        "model.onnx input_ids=1x32,1x128 batch=1",
        "chat.gguf context=512",
        "out/model.pkl",
        "misses of app.py",
        "retune of other kernels",
        "kernel 3fa2c1d0",
        "tensors",
    ],
)
def test_other_names_stay(name):
    assert names.renamed(name, ["aa"]) == name


def test_command_lines_that_ran_the_same_kernels_become_one_workload():
    new = names.all_renamed({"python a.py 1": ["aa"], "python a.py 2": ["aa"], "python a.py 3": ["aa", "bb"]})
    assert sorted(map(sorted, new.values())) == [["aa"], ["aa", "bb"]]


def test_opening_the_embedded_store_erases_the_arguments_and_keeps_the_rest(home):
    server = Embedded()
    store = Store(redis.Redis(unix_socket_path=server.address))
    fill(store.redis)
    records, [expiring, *_] = set(store.all_records()), store.redis.keys(keys.submission("*"))
    store.redis.expire(expiring, 1000)
    server.close()
    [log] = files_with_a_secret(home)
    (home / "redis" / "damaged-1.aof").write_bytes(log.read_bytes())
    with Connection() as connection:
        store = Store(connection.redis)
        assert files_with_a_secret(home) == []
        assert not store.redis.keys("*SEKRET*")
        assert not any(b"SEKRET" in store.redis.get(key) for key in store.redis.keys(keys.submission("*")))
        assert (first_words(store.workloads()), set(store.all_records())) == (SCRIPTS, records)
        assert {each.name for each in Submissions(store).all()} == {
            *store.workloads(),
            "retune of bad.py",
            "retune of good.py",
        }
        assert store.redis.ttl(expiring) > 0


def test_a_lookup_does_so_too(home):
    server = Embedded()
    fill(redis.Redis(unix_socket_path=server.address))
    server.close()
    reader = Reader(None)
    reader.read(["aa"])
    reader.close()
    assert files_with_a_secret(home) == []


def test_a_later_opening_reads_nothing_until_an_earlier_release_writes_again(store):
    fill(store.redis)
    Connection().close()
    chosen = replace(workload_of(matmul()), name="python app.py --as I chose")
    Submissions(store).add(chosen, None, Terms(Search()))
    store.redis.config_resetstat()
    Connection().close()
    assert not {"cmdstat_smembers", "cmdstat_mget", "cmdstat_scan"} & store.redis.info("commandstats").keys()
    fill_again = [each for each in msgpack.unpackb((SAMPLE / "redis.msgpack").read_bytes()) if each[0] != "XADD"]
    for command in fill_again:
        store.redis.execute_command(*command)
    Connection().close()
    assert not store.redis.keys("*SEKRET*")
    assert chosen.name in store.workloads() and Submissions(store).all()[-1].name == chosen.name


def test_a_user_who_may_only_read_sees_no_argument(server, warm_cli, tmp_path):
    fill(server.client)
    server.client.execute_command(
        *["ACL", "SETUSER", "reader", "on", ">word", "~*", "+@read", "+@connection", "+info", "+time"]
    )
    reader = "--redis", f"redis://reader:word@127.0.0.1:{server.port}"
    said = warm_cli("status", *reader).stdout + warm_cli("store", "ls", "--workload", "x.py", *reader, code=1).stderr
    assert "bad.py" in said and "SEKRET" not in said
    warm_cli("store", "export", "--workload", "bad.py", "out", *reader)
    assert len(exports.read(tmp_path / "out").items) == 2 and b"SEKRET" not in (tmp_path / "out").read_bytes()


def test_an_export_loses_them_as_it_is_read(store, warm_cli, tmp_path):
    assert first_words(exports.read(SAMPLE / "export").workloads) == SCRIPTS[:2] + SCRIPTS[3:]
    assert len(warm_cli.json("store ls", "--file", SAMPLE / "export", "--workload", "good.py")) == 1
    warm_cli("store", "import", SAMPLE / "export")
    assert len(warm_cli.json("store ls", "--workload", "bad.py")) == 2
    assert files_with_a_secret(tmp_path) == []


def test_a_policy_s_training_set_loses_them(store, tmp_path):
    trained = policy.load((SAMPLES / "1" / "policy.safetensors").read_bytes())
    chosen = replace(trained, origin=replace(trained.origin, training_set=("python app.py SEKRET",))).to_bytes()
    metadata = json.loads(chosen[8 : 8 + int.from_bytes(chosen[:8], "little")])["__metadata__"]
    del metadata["naming"]
    (tmp_path / "old").write_bytes(old := safetensors.numpy.save(dict(trained.tensors), metadata))
    new = policy.read_file(tmp_path / "old")
    assert (policy.load(new).origin.training_set, names.in_checkpoint(chosen)) == (("app.py",), chosen)
    assert all((policy.load(new).tensors[name] == tensor).all() for name, tensor in trained.tensors.items())

    store.put_learned(HARDWARE, "policy", old)
    submission, _ = Submissions(store).add(workload_of(matmul()), None, Terms(Search("rl"), checkpoint=old))
    Connection().close()
    assert store.learned(HARDWARE, "policy") == Submissions(store).checkpoint(submission.id) == new
    assert store.learned_ids(HARDWARE, ["policy"]) == [digest(new).encode()]
