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

from autotune.compiler import version
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device.place import Place
from autotune.compiler.kernel import flags
from autotune.compiler.runtime import start_up
from autotune.compiler.runtime.builder import Builder
from autotune.errors import AutotuneError, one_line
from autotune.model.candidate import DEFAULT
from autotune.model.kernel import Kernel
from autotune.model.target import Target
from autotune.serve.checking import Checker
from autotune.serve.choices import Choice
from autotune.serve.hook import choose
from autotune.serve.known_kernels import KnownKernel, KnownKernels
from autotune.serve.offers import Answer, Offer, RecordSource
from autotune.system.child import Child, ChildError

_POLL_S, _COMPILE_LIMIT_S = 0.5, 120.0
_HAND_OVER_EVERY_S = 10.0  # each hand-over rebuilds the JITs' graphs, so programs are handed over in batches
_MOST_PER_ROUND = 256


class Updates:
    def __init__(self, source: RecordSource, kernels: KnownKernels, checker: Checker) -> None:
        self._source, self._kernels, self._checker, self._pid = source, kernels, checker, 0
        self._environment = version.installation().environment
        self._devices: dict[str, tuple[Place, bytes]] = {}  # each with its pickled renderer
        self._seen = 0  # how many kernels have had their devices noted
        self._ready: deque[list[tuple[KnownKernel, bytes | Answer]]] = deque()
        self._stopped = threading.Event()

    def close(self) -> None:
        self._stopped.set()

    def take_up(self) -> list[KnownKernel]:
        """Load the new programs that are ready, and return their kernels. Call it between two steps."""
        if self._pid != os.getpid():  # the first step, or the first in a fork, which has no threads
            self._pid = os.getpid()
            for known in self._kernels.all():
                known.answer = Answer()  # the parent may have been in the middle of compiling it
            threading.Thread(target=self._poll, daemon=True).start()
        if self._seen != len(self._kernels):
            self._seen = len(self._kernels)
            for device in {known.device for known in self._kernels.all()} - self._devices.keys():
                with contextlib.suppress(Exception):  # its kernels then keep their programs
                    self._devices[device] = (place := Place.of(device)), place.pickled_renderer()
        changed, swapped = [], 0
        with contextlib.suppress(IndexError):  # another thread took the last batch
            while self._ready:
                loaded = [update for update in self._ready.popleft() if self._load(*update)]
                changed += [known for known, _ in loaded]
                swapped += sum(isinstance(update, bytes) for _, update in loaded)
        if swapped:
            self._source.say(f"swapped in new code for {swapped} kernel{'s' * (swapped > 1)}")
        return changed

    def _load(self, known: KnownKernel, update: bytes | Answer) -> bool:
        """`update` is a pickled choice from our own child process, or an answer that leaves the program as it is."""
        if isinstance(update, Answer):
            known.choice.offer, known.choice.cause = next(iter(_in_play(known.choice, update)), None), update.cause
            return True
        try:
            choice: Choice = pickle.loads(update)
            known.builder.load(choice.code)
        except Exception as error:
            self._source.failed(f"a new program does not load, so the old one stays ({one_line(error)})")
            return False
        known.choice = choice
        for problem in choice.problems:
            self._source.failed(problem)
        return True

    def _poll(self) -> None:
        while not self._stopped.wait(_POLL_S):
            kernels = self._kernels.all()
            due = [each for each in kernels if each.answer and each.is_due() and each.device in self._devices]
            try:
                self._compile_all(list(self._kernels.new_answers(due[:_MOST_PER_ROUND])))
            except Exception as error:
                self._source.failed(f"taking up new records failed ({one_line(error)})")

    def _compile_all(self, news: list[tuple[KnownKernel, Answer]]) -> None:
        news.sort(key=lambda pair: -max((offer.default_s for offer in pair[1].offers), default=0.0))
        batch, began, child = [], time.monotonic(), None
        try:
            for known, answer in news:
                if self._stopped.is_set():
                    return
                update: bytes | Answer = answer
                if not _keeps_its_program(known.choice, answer):
                    child = child or Child(Compiler, self._environment)
                    job = known.builder.kernel, known.builder.target, *self._devices[known.device], answer
                    try:
                        update, has_checked = child.call("compile", *job, timeout=_COMPILE_LIMIT_S)
                    except ChildError as error:
                        self._source.failed(f"a new record cannot be used, so the old program stays ({error})")
                        child.kill()
                        child = None
                        continue
                    if has_checked:
                        self._checker.announce()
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
    if not (offers := _in_play(choice, answer)):
        return choice.candidate == DEFAULT
    if (first := offers[0]).is_guess:
        return bool(choice.offer and choice.offer.is_guess)
    return first.candidate == choice.candidate and not (first.code or first.is_borrowed)


def _in_play(choice: Choice, answer: Answer) -> list[Offer]:
    """A kernel that runs the default has no guess."""
    return [each for each in answer.offers if not (each.is_guess and choice.candidate == DEFAULT)]


class Compiler:
    """Lives in the child process, and opens no device."""

    def __init__(self) -> None:
        self._said: list[str] = []
        self._checker = Checker(self._said.append)

    def compile(
        self, kernel: Kernel, target: Target, place: Place, renderer: bytes, answer: Answer
    ) -> tuple[bytes, bool]:
        """The pickled choice, and whether this process has had to check a kernel."""
        with flags.applied(target.flags):
            builder = Builder.of(kernel, target, place, renderer)
            choice = choose(builder, answer, self._checker)
            self._checker.leave_gpus()
            if choice.rejections and (choice.offer is None or choice.offer.is_guess):
                raise AutotuneError(str(choice.rejections[-1]))
            if choice.offer is None:
                choice.code = build_and_compile(builder.ast, DEFAULT, builder.renderer)
        choice.code = start_up.compact(choice.code, builder.renderer)
        return pickle.dumps(choice), bool(self._said)
