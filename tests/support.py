"""Real servers, real commands and real kernels for the tests."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

import redis
from tinygrad import Tensor, Variable, dtypes

from autotune.compiler.kernel import capture
from autotune.db import keys
from autotune.model.candidate import Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.progress import Progress, Standing
from autotune.model.record import Pair, Record, Verified
from autotune.model.target import Target
from autotune.serve.offers import Question
from autotune.workloads.tally import Tally

DUMMY = ("--model", "dummy")
ROOT = Path(__file__).parents[1]
PROGRAMS = Path(__file__).parent / "programs"
SAMPLES = Path(__file__).parent / "samples"
HARDWARE = Target("CPU", "a made-up CPU", "Clang", "x86_64,native", "clang 19", "0.14.0+00000000")
_CAPTURE_PROGRESS = re.compile(r"^capturing .*: \d+ s(?:, \d+ kernels so far)?\n", re.MULTILINE)


def program(name, *args):
    return [sys.executable, str(PROGRAMS / name), *map(str, args)]


def importing_from(folder):
    """The environment in which Python looks in this folder first."""
    return {"PYTHONPATH": f"{folder}{os.pathsep}{PROGRAMS / 'quick'}"}


def with_constants(module, **values):
    """The environment in which a process has other numbers for some of a module's constants, such as its pauses."""
    return {"CONSTANTS": " ".join(f"{module.__name__}:{name}:{value}" for name, value in values.items())}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout=60):
    end = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.05)
    return result


def fetch(port, path):
    """A page of a server that the test started, or "" until it answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}{path}", timeout=20) as page:
        return page.read().decode()
    return ""


def scrape(port):
    lines = (line.rsplit(" ", 1) for line in fetch(port, "/metrics").splitlines() if line[0] != "#")
    return {name: float(value) for name, value in lines}


def all_trials(store):
    pairs = (Pair(*name.decode().split(":")[-2:]) for name in sorted(store.redis.keys(f"{keys.PREFIX}trials:*")))
    return [trial for pair in pairs for trial in store.trials(pair)]


def use_up_budgets(store):
    """Ends every search at its next slice. With a long budget before it, a test's steps fit on any machine."""
    for ledger in store.redis.keys(keys.ledger("*")):
        for field in store.redis.hkeys(ledger):
            if field.endswith(b":target"):
                store.redis.hincrbyfloat(ledger, field.replace(b":target", b":spent"), 1e6)


def fake_compiler(folder, script, *args):
    """The environment in which tinygrad compiles through one of the programs."""
    compiler = folder / "cc"
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", *program(script, *args)[1:]])} "$@"\n')
    compiler.chmod(0o755)
    return {"CC": str(compiler)}


def processes_of(home):
    """The ids of the live processes that were started with this AUTOTUNE_HOME or work inside it."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            inherited = f"AUTOTUNE_HOME={home}\0".encode() in (entry / "environ").read_bytes()
            if inherited or (entry / "cwd").readlink().is_relative_to(home):
                found.append(int(entry.name))
    return found


class RedisServer:
    def __init__(self, folder, *options, command=("redis-server",), env=None):
        self.port, self._folder, self._options = free_port(), folder, tuple(map(str, options))
        self._command, self._env = command, os.environ | (env or {})
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", protocol=2)
        folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        command = [
            *self._command,
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--appendonly",
            "yes",
            *self._options,
        ]
        self.process = subprocess.Popen(command, cwd=self._folder, env=self._env, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"PING\r\n")
            return not connection.recv(64).startswith(b"-LOADING")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class Commands:
    """Runs `autotune` as a user would, outside the checkout."""

    def __init__(self, folder):
        self.folder, self._started = folder, []

    def start(self, *args, env=None):
        self._started.append(
            subprocess.Popen(
                [Path(sys.executable).with_name("autotune"), *map(str, args)],
                cwd=self.folder,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return self._started[-1]

    def __call__(self, *args, code=0, env=None):
        """`stderr` also comes split: capture's `progress` lines, whose number varies, and the other `messages`."""
        exit_code, out, err = self._finish(args, env)
        assert exit_code == code, err
        assert "Traceback" not in err
        result = subprocess.CompletedProcess(args, code, out, err)
        result.progress = _CAPTURE_PROGRESS.findall(err)
        result.messages = _CAPTURE_PROGRESS.sub("", err).splitlines()
        return result

    def _finish(self, args, env):
        out, err = (process := self.start(*args, env=env)).communicate(timeout=300)
        return process.returncode, out, err

    def json(self, command, *args, **options):
        return json.loads(self(*command.split(), "--json", *args, **options).stdout)

    def run(self, *command, flags=(), **options):
        """`autotune run`, with its stats."""
        result = self("run", "--stats", self.folder / "stats.json", *flags, "--", *command, **options)
        result.stats = json.loads((self.folder / "stats.json").read_text())
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()
            process.stderr.close()


def record_of(kernel, target, verdict, opts, default_s, tuned_s, *rest, **fields):
    """A record with these opts. It takes the same further fields as `changed`."""
    plain = Verified(Candidate(opts), tuned_s)
    return changed(Record(kernel, target, verdict, (plain,), default_s, *rest), **fields)


def changed(record, **fields):
    """Beside a record's own fields, it takes those of its candidates, as `flat` names them."""
    best, plain = record.candidates[0], record.plain
    flat = {"opts": record.opts, "code": plain.code, "opts_s": plain.seconds, "binaries": (plain.binary, best.binary)}
    flat |= {"recipe": record.best.recipe, "recipe_code": best.code, "tuned_s": best.seconds}
    opts, code, opts_s, binaries, recipe, recipe_code, tuned_s = (fields.pop(*each) for each in flat.items())
    candidates = [Verified(Candidate.of(recipe), tuned_s, recipe_code, binaries[1])] if recipe else []
    candidates.append(Verified(Candidate(opts), opts_s if recipe else tuned_s, code, binaries[0]))
    return replace(record, candidates=tuple(candidates), **fields)


def progress_of(started, default, leader=1.0, judged=1.0, recipe_leader=1.0, recipe_judged=1.0, **fields):
    standings = Standing(leader, judged), Standing(recipe_leader, recipe_judged)
    return Progress(started, default, standings=standings, **fields)


def best_offers(resolver, target, *kernels):
    answers = resolver.offers(Question(target, kernels))
    return [answer.offers[0].candidate if answer.offers else answer.cause for answer in answers]


def candidate(*opts):
    return Candidate(opts)


def workload_of(*tensors):
    tally = Tally()
    tally.add(capture.of_tensors(tensors))
    return tally.workload("test")


def instance_of(tensor):
    """The last kernel that the tensor needs."""
    seen = capture.of_tensors([tensor])[-1]
    return KernelInstance(Kernel(seen.data), seen.flags, tuple(sorted(seen.values.items())))


def matmul(rows=32, inner=64, columns=48, dtype=dtypes.float):
    return Tensor.empty(rows, inner, dtype=dtype) @ Tensor.empty(columns, inner, dtype=dtype).T


def convolution():
    return Tensor.empty(1, 8, 14, 14).conv2d(Tensor.empty(12, 8, 3, 3), padding=1).relu()


def symbolic():
    length = Variable("length", 1, 64).bind(20)
    return Tensor.empty(16, 64)[:, :length] @ Tensor.empty(64, 32)[:length]


def gated(rows=20):
    """The kernel of programs/gated.py."""
    x = Tensor.empty(rows, 40)
    return (x @ Tensor.empty(24, 40).T).relu() * (x @ Tensor.empty(24, 40).T)


class Serving:
    """A program that answers each line on stdin with a line of JSON."""

    def __init__(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def step(self):
        print(file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def until(self, condition):
        return eventually(lambda: (state := self.step()) and condition(state) and state)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.errors = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0, self.errors
