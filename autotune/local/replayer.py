"""The process that loads a saved JIT for `autotune replay`. A pickle runs code, and a kernel may crash."""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune import settings
from autotune.compiler.device import launch, target
from autotune.compiler.device.place import Place
from autotune.compiler.device.thread_pool import POOL
from autotune.compiler.kernel import flags
from autotune.compiler.runtime import origins, saved_jit
from autotune.compiler.runtime.builder import Builder
from autotune.compiler.runtime.saved_jit import SavedJit
from autotune.local.replayed import Listed, Replayed
from autotune.model.candidate import BARE, DEFAULT, Candidate, Opts, Recipe
from autotune.model.kernel import Kernel
from autotune.model.target import Target
from autotune.model.workload import Sighting
from autotune.serve.checking import Checker
from autotune.serve.choices import Choice
from autotune.serve.hook import choose
from autotune.serve.offers import Answer
from autotune.system import files
from autotune.system.cores import usable_cores
from autotune.tune.measure import inputs, outputs
from autotune.tune.measure.cases import Fill, allowance

_ROUNDS = 5


class Replayer:
    def load(self, path: str, device: str | None) -> tuple[str, Target, bool, list[Listed]]:
        """The JIT's device and target, whether it was moved, and its programs."""
        POOL.use(settings.threads() or usable_cores())
        POOL.bind_what_tinygrad_loads(contextlib.ExitStack())
        self._jit = jit = SavedJit(path, device)
        calls = Counter(call.src[0] for call in jit.calls)
        self._origins = {program: origins.of_program(program) for program in jit.programs}
        listed = [
            Listed(
                saved_jit.name_of(program),
                calls[program],
                origin and replace(origin, calls=calls[program], values=jit.values),
            )
            for program, origin in self._origins.items()
        ]
        return jit.device, target.of_device(jit.device), jit.moved, listed

    def choose(self, answers: Mapping[int, Answer]) -> list[int]:
        """Compile what these answers offer, for `replay`. Returns the programs that no record serves."""
        programs, self._answers = self._jit.programs, answers
        with contextlib.closing(Checker(say=lambda news: None)) as checker:
            found = {at: self._choose(programs[at], answer, checker) for at, answer in answers.items()}
        self._chosen = {index: choice for index, choice in found.items() if choice.offer}
        return [index for index in answers if index not in self._chosen]

    def replay(self, validate: bool, run: bool, output: str | None) -> tuple[dict[int, Replayed], list[float]]:
        """Each chosen program's times, and with `run` the whole JIT's before and after."""
        jit, programs, chosen = self._jit, self._jit.programs, self._chosen
        # A moved program cannot run as it was saved, so its default on the new device stands for "before".
        before = {p: jit.compile(origin, DEFAULT) if jit.moved and origin else p for p, origin in self._origins.items()}
        after = before | {programs[index]: choice.code for index, choice in chosen.items()}
        # A saved JIT runs with no hook to notice a misaligned input.
        self._left_out = jit.needing_aligned_inputs(after, before) if output else []
        safe = after | {program: before[program] for program in self._left_out}
        saved = jit.dumps(safe) if output else b""  # before anything runs and changes a cache or a weight
        jit.make_inputs(lambda slot: inputs.fill(slot, Fill.SIGNED).view(np.uint8).data)

        indices = {programs[index]: index for index in chosen}
        results: dict[int, Replayed] = {}
        for call in jit.calls:
            program = call.src[0]
            if (index := indices.get(program)) is not None:
                if index not in results:
                    timers = (lambda p=each, c=call: self._aside(c, p)[0] for each in (before[program], after[program]))
                    before_s, after_s = _interleaved(list(timers))
                    results[index] = Replayed(*self._names(index), before_s, after_s, True if validate else None)
                if validate and not self._matches_bare(call, after[program]):
                    results[index] = replace(results[index], valid=False)
            jit.run_call(call, after.get(program, program))
        whole = _interleaved([jit.runner(before), jit.runner(after)]) if run else []
        if output and all(result.valid is not False for result in results.values()):
            files.write_atomically(Path(output), saved)
        return results, whole

    def _choose(self, program: Any, answer: Answer, checker: Checker) -> Choice:
        origin, device = self._origin(program), self._jit.device
        if self._jit.is_misaligned(program):
            answer = replace(answer, offers=tuple(replace(each, candidate=DEFAULT, code="") for each in answer.offers))
        with flags.applied(origin.flags):
            builder = Builder.of(
                Kernel(origin.data), target.of_device(device).with_flags(origin.flags), Place.of(device)
            )
            return choose(builder, answer, checker)

    def _names(self, index: int) -> tuple[str, Opts, Recipe | None]:
        """Its record's verdict, its opts, and the recipe that is used in their place."""
        choice, offers = self._chosen[index], self._answers[index].offers
        assert choice.offer is not None
        if not choice.candidate.recipe:
            return choice.offer.state, saved_jit.opts_of(choice.code), None
        plain = next(each for each in offers[offers.index(choice.offer) :] if not each.candidate.recipe)
        return choice.offer.state, plain.candidate.opts or (), choice.candidate.recipe

    def left_out(self) -> int:
        """How many tuned programs the last replay has kept out of the JIT that it saved."""
        return len(self._left_out)

    def _origin(self, program: Any) -> Sighting:
        origin = self._origins[program]
        assert origin is not None
        return origin

    def _compile(self, program: Any, candidate: Candidate) -> Any:
        return self._jit.compile(self._origin(program), candidate)

    def _aside(self, call: Any, program: Any) -> tuple[float, list[np.ndarray]]:
        """Run a program on the call's real buffers, and return its time and outputs. The buffers are then restored."""
        buffers = self._jit.outputs(call)
        kept = [buffer.as_memoryview() for buffer in buffers]
        seconds = self._jit.run_call(call, program)
        made = [inputs.from_bytes(buffer.as_memoryview(), launch.dtype_name(buffer.dtype)) for buffer in buffers]
        for buffer, data in zip(buffers, kept):
            launch.write(buffer, data)
        return seconds, made

    def _matches_bare(self, call: Any, program: Any) -> bool:
        bare = self._aside(call, reference := self._compile(call.src[0], BARE))[1]

        def error(other: Any) -> float:
            worst = max(map(outputs.error, self._aside(call, other)[1], bare), default=0.0)
            return worst / (outputs.tolerance(saved_jit.float_types(reference)) or 1e-30)

        return (ours := error(program)) <= 1 or ours <= allowance(error(self._compile(call.src[0], DEFAULT)))


def _interleaved(timers: Sequence[Callable[[], float]]) -> list[float]:
    rounds = [[timer() for timer in timers] for _ in range(1 + _ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:])]
