"""A worker's side of the output check, which examination.py makes inside the sandbox."""

from __future__ import annotations

from collections.abc import Callable

from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.program import KernelInstance, Program
from autotune.tune.measure.cases import UNCHECKABLE, Effort
from autotune.tune.measure.sandbox import DEFAULT_RUN_LIMIT_S, Sandbox, run_limit

_MOST_RUNS = 256


class Uncheckable(Exception):
    """No comparison of this kernel's outputs could fail."""


class Check:
    """Its methods raise ChildError after a crash or hang. `default_s` only sets their time limits."""

    def __init__(
        self, sandbox: Sandbox, instance: KernelInstance, program_of: Callable[[Candidate], Program], default_s: float
    ) -> None:
        self._sandbox, self._instance, self._program_of, self._default_s = sandbox, instance, program_of, default_s

    def why_wrong(self, program: Program, effort: Effort = "thorough") -> str:
        """Why the program's output is wrong, or "" if it is right. Raises Uncheckable."""
        if program.miscompile:
            return program.miscompile
        self._sandbox.run_once(self._instance, program, run_limit(self._default_s))  # so that a hang is soon seen
        if (wrong := self._examine(program, effort)) == UNCHECKABLE:
            raise Uncheckable(wrong)
        return wrong

    def why_plainly_wrong(self, program: Program) -> str:
        """A quick look on one case, for a trial."""
        return self._examine(program, "glance")

    def _examine(self, program: Program, effort: Effort) -> str:
        limit_s = DEFAULT_RUN_LIMIT_S + _MOST_RUNS * self._default_s
        if (wrong := self._sandbox.examine(self._instance, program, None, effort, limit_s)) is None:
            wrong = self._sandbox.examine(self._instance, program, self._program_of(DEFAULT), effort, limit_s)
        assert wrong is not None
        return wrong
