"""Fetch and compile new records while a program runs.

tinygrad's settings and caches are global, so the background thread touches none of them. It hands plain data to a
child process, and the program's own thread loads the result between two steps.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad import Device
from tinygrad.engine import jit, realize
from tinygrad.helpers import JIT, JIT_BATCH_SIZE
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import codec, flags, parts, version
from autotune.compiler.build import build_and_compile, launchable
from autotune.compiler.choices import Choice, Chooser, KnownKernel
from autotune.compiler.hook import Hook
from autotune.compiler.offers import Answer
from autotune.errors import AutotuneError, one_line
from autotune.system.child import Child, ChildError
from autotune.types import DEFAULT, Candidate, Flags, Kernel, Target

_POLL_S, _COMPILE_LIMIT_S = 0.5, 120.0
_HAND_OVER_EVERY_S = 10.0  # each hand-over rebuilds the JITs' graphs, so programs are handed over in batches
_MOST_PER_ROUND = 256


@dataclass(frozen=True)
class Compiled:
    """The outcome of one answer."""

    offer: int | None  # which of its offers; None for none
    candidate: Candidate
    program: bytes  # a pickle from our own child process. Empty if the kernel's program stays
    cause: str
    problems: Sequence[str] = ()


class Updates:
    def __init__(self, hook: Hook) -> None:
        self._hook, self._pid = hook, 0
        hook.misses_expire = False
        self._environment = version.installation().environment
        self._renderers: dict[str, bytes] = {}
        self._seen = 0  # how many of the hook's kernels have had their renderers noted
        self._ready: deque[list[tuple[KnownKernel, Answer, Compiled]]] = deque()
        self._stopped = threading.Event()

    def close(self) -> None:
        self._stopped.set()

    def take_up(self) -> list[KnownKernel]:
        """Call it between two steps. Returns the kernels that have changed."""
        if self._pid != os.getpid():  # the first step, or the first in a fork, which has no threads
            self._pid = os.getpid()
            for known in filter(None, self._hook.known.values()):
                known.answer = Answer()  # the parent may have been in the middle of compiling it
            threading.Thread(target=self._poll, daemon=True).start()
        if self._seen != len(self._hook.known):
            self._seen = len(self._hook.known)
            for device in {use.device for use in list(self._hook.known)} - self._renderers.keys():
                with contextlib.suppress(Exception):  # its kernels then keep their programs
                    self._renderers[device] = pickle.dumps(Device[device].renderer)
        changed = []
        with contextlib.suppress(IndexError):  # another thread took the last batch
            while self._ready:
                changed += [update[0] for update in self._ready.popleft() if self._load(*update)]
        return changed

    def _load(self, known: KnownKernel, answer: Answer, compiled: Compiled) -> bool:
        offer = None if compiled.offer is None else answer.offers[compiled.offer]
        try:
            program = pickle.loads(compiled.program) if compiled.program else known.choice.ast
            for part in parts.each(program) if compiled.program else ():
                realize.get_runtime(known.device, part)
        except Exception as error:
            self._hook.source.failed(f"a new program does not load, so the old one stays ({one_line(error)})")
            return False
        known.cause = compiled.cause
        if compiled.program:
            known.choice = Choice(program, offer, compiled.candidate)
        else:
            known.choice.offer = offer
        return True

    def _poll(self) -> None:
        while not self._stopped.wait(_POLL_S):
            kernels = filter(None, self._hook.known.copy().values())
            due = [each for each in kernels if each.answer and each.is_due() and each.device in self._renderers]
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
                if (compiled := _with_the_same_program(known.choice, answer)) is None:
                    child = child or Child(f"{__name__}:Compiler", self._environment)
                    job = known.kernel, known.device, known.target, self._renderers[known.device], answer
                    try:
                        compiled = child.call("compile", *job, timeout=_COMPILE_LIMIT_S)
                    except ChildError as error:
                        self._hook.source.failed(f"a new record does not compile, so the old program stays ({error})")
                        child.kill()
                        child = None
                        continue
                for problem in compiled.problems:
                    self._hook.source.failed(problem)
                batch.append((known, answer, compiled))
                if time.monotonic() - began > _HAND_OVER_EVERY_S:
                    self._ready.append(batch)
                    batch, began = [], time.monotonic()
        finally:
            self._ready.append(batch)
            if child:
                child.kill()


def _with_the_same_program(choice: Choice, answer: Answer) -> Compiled | None:
    """The outcome, if it is plain without compiling that the kernel's program stays."""
    first = answer.offers[0] if answer.offers else None
    if (first and (first.code or first.other_size)) or choice.candidate != (first.candidate if first else DEFAULT):
        return None
    return Compiled(0 if first else None, choice.candidate, b"", answer.cause)


class Compiler:
    """Lives in the child process, and opens no device."""

    def compile(self, kernel: Kernel, device: str, target: Target, renderer: bytes, answer: Answer) -> Compiled:
        ast = codec.decode(kernel, device)
        with flags.applied(target.flags):
            chooser = Chooser(ast, kernel, target, pickle.loads(renderer), answer)
            while (choice := chooser.choice).offer or not chooser.problems:
                try:
                    program = build_and_compile(ast, choice.candidate, chooser.renderer)
                except Exception as error:
                    if choice.offer is None:
                        raise
                    chooser.did_not("compile", error)
                    continue
                if chooser.accepts(program):
                    at = answer.offers.index(choice.offer) if choice.offer else None
                    packed = pickle.dumps(launchable(program))
                    return Compiled(at, choice.candidate, packed, chooser.cause, chooser.problems)
        raise AutotuneError(chooser.problems[0].partition("; used")[0])


def lower_again(uncompiled: UOp, active: Flags, inputs: Sequence[UOp]) -> UOp:
    """A JIT's calls with their kernels' present programs, as graphs that are ready to run."""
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
