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

from autotune.compiler import launch, origins, saved_jit, target
from autotune.compiler.saved_jit import SavedJit
from autotune.local.replay import Listed, Replayed
from autotune.measure import inputs, outputs
from autotune.measure.cases import Fill, allowance
from autotune.system import files
from autotune.types import BARE, DEFAULT, Candidate, Recipe, Record, Target

_ROUNDS = 5


class Replayer:
    def load(self, path: str, device: str | None) -> tuple[str, Target, bool, list[Listed]]:
        """The JIT's device and target, whether it was moved, and its programs."""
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

    def replay(
        self, chosen: Mapping[int, Record], validate: bool, run: bool, output: str | None
    ) -> tuple[dict[int, Replayed], list[float]]:
        """Each chosen program's times, and with `run` the whole JIT's before and after."""
        jit, programs = self._jit, self._jit.programs
        # A moved program cannot run as it was saved, so its default on the new device stands for "before".
        before = {p: jit.compile(origin, DEFAULT) if jit.moved and origin else p for p, origin in self._origins.items()}
        built = {index: self._compile_record(programs[index], record) for index, record in chosen.items()}
        after = before | {programs[index]: program for index, (program, _) in built.items()}
        saved = jit.dumps(after) if output else b""  # before anything runs and changes a cache or a weight
        jit.make_inputs(lambda slot: inputs.fill(slot, Fill.SIGNED).view(np.uint8).data)

        indices = {programs[index]: index for index in chosen}
        results: dict[int, Replayed] = {}
        for call in jit.calls:
            program = call.src[0]
            if (index := indices.get(program)) is not None:
                if index not in results:
                    timers = (lambda p=each, c=call: self._aside(c, p)[0] for each in (before[program], after[program]))
                    recipe = built[index][1]
                    opts = chosen[index].opts if recipe else saved_jit.opts_of(after[program])
                    before_s, after_s = _interleaved(list(timers))
                    results[index] = Replayed(before_s, after_s, opts, True if validate else None, recipe)
                if validate and not self._matches_bare(call, after[program]):
                    results[index] = replace(results[index], valid=False)
            jit.run_call(call, after.get(program, program))
        whole = _interleaved([jit.runner(before), jit.runner(after)]) if run else []
        if output and all(result.valid is not False for result in results.values()):
            files.write_atomically(Path(output), saved)
        return results, whole

    def _compile_record(self, program: Any, record: Record) -> tuple[Any, Recipe | None]:
        """A recipe that cannot be built, or that gives other code than was verified, leaves the record's opts."""
        if self._jit.has_misaligned_view(program):
            return self._compile(program, DEFAULT), None
        if record.served.recipe:
            with contextlib.suppress(Exception):
                built = self._compile(program, record.served)
                if not record.recipe_code or self._jit.is_named_by(
                    record.recipe_code, built, self._origins[program], record.served
                ):
                    return built, record.recipe
        return self._compile(program, record.choices[-1]), None

    def _compile(self, program: Any, candidate: Candidate) -> Any:
        origin = self._origins[program]
        assert origin is not None
        return self._jit.compile(origin, candidate)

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
        bare = self._aside(call, self._compile(call.src[0], BARE))[1]

        def error(other: Any) -> float:
            worst = max(map(outputs.error, self._aside(call, other)[1], bare), default=0.0)
            return worst / (outputs.tolerance(saved_jit.float_types(program)) or 1e-30)

        return (ours := error(program)) <= 1 or ours <= allowance(error(self._compile(call.src[0], DEFAULT)))


def _interleaved(timers: Sequence[Callable[[], float]]) -> list[float]:
    rounds = [[timer() for timer in timers] for _ in range(1 + _ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:])]
