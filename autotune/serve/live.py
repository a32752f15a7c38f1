"""Fetch and compile new records while a program runs.

tinygrad's settings and caches are global, so the background thread touches none of them. It hands plain data to a
child process, and the program's own thread loads the result between two steps.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from tinygrad import Device
from tinygrad.engine import jit, realize
from tinygrad.helpers import JIT, JIT_BATCH_SIZE
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import version
from autotune.compiler.codegen.build import build_and_compile, launchable
from autotune.compiler.kernel import codec, flags
from autotune.serve import hook
from autotune.serve.choices import Choice, Chooser
from autotune.serve.checking import FirstUse, Place
from autotune.serve.known_kernel import KnownKernel
from autotune.serve.offers import Answer
from autotune.errors import AutotuneError, one_line
from autotune.system.child import Child, ChildError
from autotune.types import DEFAULT, Flags, Kernel, Target

_POLL_S, _COMPILE_LIMIT_S = 0.5, 120.0
_HAND_OVER_EVERY_S = 10.0  # each hand-over rebuilds the JITs' graphs, so programs are handed over in batches
_MOST_PER_ROUND = 256


class Updates:
    def __init__(self, attached: hook.Hook) -> None:
        self._hook, self._pid = attached, 0
        attached.misses_expire = False
        self._environment = version.installation().environment
        self._devices: dict[str, tuple[Place, bytes]] = {}  # each with its pickled renderer
        self._seen = 0  # how many of the hook's kernels have had their devices noted
        self._ready: deque[list[tuple[KnownKernel, bytes | Answer]]] = deque()
        self._stopped = threading.Event()

    def close(self) -> None:
        self._stopped.set()

    def take_up(self) -> list[KnownKernel]:
        """Load the new programs that are ready, and return their kernels. Call it between two steps."""
        if self._pid != os.getpid():  # the first step, or the first in a fork, which has no threads
            self._pid = os.getpid()
            for known in filter(None, self._hook.known.values()):
                known.answer = Answer()  # the parent may have been in the middle of compiling it
            threading.Thread(target=self._poll, daemon=True).start()
        if self._seen != len(self._hook.known):
            self._seen = len(self._hook.known)
            for device in {use.device for use in list(self._hook.known)} - self._devices.keys():
                with contextlib.suppress(Exception):  # its kernels then keep their programs
                    self._devices[device] = Place.of(device), pickle.dumps(Device[device].renderer)
        changed, swapped = [], 0
        with contextlib.suppress(IndexError):  # another thread took the last batch
            while self._ready:
                loaded = [update for update in self._ready.popleft() if self._load(*update)]
                changed += [known for known, _ in loaded]
                swapped += sum(isinstance(update, bytes) for _, update in loaded)
        if swapped:
            self._hook.source.say(f"swapped in new code for {swapped} kernel{'s' * (swapped > 1)}")
        return changed

    def _load(self, known: KnownKernel, update: bytes | Answer) -> bool:
        """`update` is a pickled choice from our own child process, or an answer that leaves the program as it is."""
        if isinstance(update, Answer):
            known.choice.offer, known.choice.cause = next(iter(update.offers), None), update.cause
            return True
        try:
            choice: Choice = pickle.loads(update)
            hook.load(known.device, choice.ast)
        except Exception as error:
            self._hook.source.failed(f"a new program does not load, so the old one stays ({one_line(error)})")
            return False
        known.choice = choice
        for problem in choice.problems:
            self._hook.source.failed(problem)
        return True

    def _poll(self) -> None:
        while not self._stopped.wait(_POLL_S):
            kernels = filter(None, self._hook.known.copy().values())
            due = [each for each in kernels if each.answer and each.is_due() and each.device in self._devices]
            try:
                self._compile_all(list(self._hook.news(due[:_MOST_PER_ROUND])))
            except Exception as error:
                self._hook.source.failed(f"taking up new records failed ({one_line(error)})")

    def _compile_all(self, news: list[tuple[KnownKernel, Answer]]) -> None:
        news.sort(key=lambda pair: -max((offer.default_s for offer in pair[1].offers), default=0.0))
        batch, began, child = [], time.monotonic(), None
        try:
            for known, answer in news:
                if self._stopped.is_set():
                    return
                update: bytes | Answer = answer
                if not _keeps_its_program(known.choice, answer):
                    child = child or Child(f"{__name__}:Compiler", self._environment)
                    job = known.kernel, known.target, *self._devices[known.device], answer
                    try:
                        update, has_checked = child.call("compile", *job, timeout=_COMPILE_LIMIT_S)
                    except ChildError as error:
                        self._hook.source.failed(f"a new record cannot be used, so the old program stays ({error})")
                        child.kill()
                        child = None
                        continue
                    if has_checked:
                        self._hook.first_use.announce()
                batch.append((known, update))
                if time.monotonic() - began > _HAND_OVER_EVERY_S:
                    self._ready.append(batch)
                    batch, began = [], time.monotonic()
        finally:
            self._ready.append(batch)
            if child:
                child.kill()


def _keeps_its_program(choice: Choice, answer: Answer) -> bool:
    """Whether we can tell, without compiling, that the new answer gives the same program."""
    if not answer.offers:
        return choice.candidate == DEFAULT
    first = answer.offers[0]
    return first.candidate == choice.candidate and not (first.code or first.is_borrowed)


class Compiler:
    """Lives in the child process, and opens no device."""

    def __init__(self) -> None:
        self._said: list[str] = []
        self._first_use = FirstUse(self._said.append)

    def compile(
        self, kernel: Kernel, target: Target, place: Place, renderer: bytes, answer: Answer
    ) -> tuple[bytes, bool]:
        """The pickled choice, and whether this process has had to check a kernel."""
        with flags.applied(target.flags):
            chooser = Chooser(codec.decode(kernel, place.device), kernel, target, pickle.loads(renderer), answer)
            if (choice := chooser.choose(functools.partial(self._first_use.check, place))).offer is None:
                if choice.rejections:
                    raise AutotuneError(str(choice.rejections[-1]))
                choice.ast = build_and_compile(choice.ast, DEFAULT, chooser.renderer)
        choice.ast = launchable(choice.ast)
        return pickle.dumps(choice), bool(self._said)


def lower_again(uncompiled: UOp, active: Flags, inputs: Sequence[UOp]) -> UOp:
    """Compile a JIT's calls again with each kernel's current program, and make its graphs ready to run."""
    with flags.applied(active):
        linear = jit.compile_linear(uncompiled, beam=0)
    if JIT < 2:
        linear = jit.graph_split_rewrite(linear, JIT_BATCH_SIZE.value)
    for call in linear.src:
        if call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg == "graph":
            realize.get_graph_runtime(call.src[0], tuple(inputs))
    return linear


def swap(captured: Any, linear: UOp) -> None:
    captured._linear = linear
    for cached in ("linear", "_written_uops"):
        vars(captured).pop(cached, None)
