"""The output check: whether a program computes what its kernel means. docs/checks.md says what it can see."""

from __future__ import annotations

import math
from collections.abc import Callable

from autotune.model.candidate import BARE, DEFAULT, Candidate
from autotune.model.program import KernelInstance, Program
from autotune.system.child import ChildError
from autotune.tune.measure.cases import MOST_ALLOWANCE, USUAL, Case, Fill, allowance
from autotune.tune.measure.sandbox import DEFAULT_RUN_LIMIT_S, Sandbox, run_limit

# With no opts, a kernel has been seen to take up to this many times its default's time.
_BARE_SLOWDOWN = {True: 8, False: 200}  # on the host's cores, and on a GPU
_BARE_LIMIT_S = 4.0
_FIRST = Case(Fill.SIGNED)


class Uncheckable(Exception):
    """No comparison of this kernel's outputs could fail."""


def may_share_a_fault(candidate: Candidate) -> bool:
    """With the default, so that agreeing with it shows too little. A recipe with no parts uses no opts."""
    return candidate.recipe is None or bool(candidate.recipe.parts)


class Check:
    """Compares a program's output with the default's, which is quick.

    Where they differ, the kernel with no opts decides.
    """

    def __init__(
        self, sandbox: Sandbox, instance: KernelInstance, program_of: Callable[[Candidate], Program], default_s: float
    ) -> None:
        self._sandbox, self._instance, self._program_of, self._default_s = sandbox, instance, program_of, default_s
        self._default = program_of(DEFAULT)

    def why_wrong(self, program: Program) -> str:
        """Why the program's output is wrong, or "" if it is right.

        Raises Uncheckable, or ChildError after a crash or hang.
        """
        sandbox, instance, default = self._sandbox, self._instance, self._default
        if program.miscompile:
            return program.miscompile
        sandbox.remember(instance, program, _FIRST, run_limit(self._default_s))
        if may_share_a_fault(program.candidate) and (wrong := self.why_wrong_on(program, _FIRST)):
            return wrong
        if not (cases := sandbox.cases(instance, default, self._limit(64))):
            raise Uncheckable("no input changes its output, so it cannot be checked")
        while found := sandbox.first_difference(instance, program, default, cases, self._limit(len(cases))):
            if wrong := self.why_wrong_on(program, cases[found[0]]):
                return wrong
            cases = cases[found[0] + 1 :]
        if not sandbox.keeps_nans(instance, program, default, self._limit(1)):
            return "it loses NaNs that the default keeps"
        if wrong := sandbox.fault_in_rounding(instance, program, default, self._limit(8)):
            return wrong
        if program.has_tasks and (wrong := sandbox.fault_in_tasks(instance, program, self._limit(8))):
            return wrong
        return "" if sandbox.keeps_its_inputs(instance, program, self._limit(1)) else "it writes to an input"

    def why_plainly_wrong(self, program: Program) -> str:
        """A quick look on one case, for a trial. Raises ChildError after a crash or hang."""
        differs = self._error(program, self._default, USUAL) > MOST_ALLOWANCE
        return self.why_wrong_on(program, USUAL) if differs else ""

    def why_wrong_on(self, program: Program, case: Case) -> str:
        reference = self._bare(case) or self._default
        error = self._error(program, reference, case)
        if error > 1 and reference is not self._default:
            default_error = self._error(self._default, reference, case)
            if default_error > MOST_ALLOWANCE and (case.needles or case.fill > Fill.SIGNED):
                return ""  # tinygrad's own two kernels disagree, as on a maximum of NaNs, so no answer is the right one
            error /= allowance(default_error)
        amount = f" by {error:.3g} times the tolerance" if math.isfinite(error) else ""
        return f"its output differs{amount} on {case}" if error > 1 else ""

    def _error(self, program: Program, reference: Program, case: Case) -> float:
        return self._sandbox.error(self._instance, program, reference, case, self._limit(1))

    def _bare(self, case: Case) -> Program | None:
        """The kernel with no opts, run on this case. None where that would be too slow, or fails."""
        if self._default_s * _BARE_SLOWDOWN[self._sandbox.open().on_host_cores] >= _BARE_LIMIT_S:
            return None
        try:
            bare = self._program_of(BARE)
            self._sandbox.remember(self._instance, bare, case, 2 * _BARE_LIMIT_S)
        except ChildError:
            return None
        return bare

    def _limit(self, cases: int) -> float:
        return DEFAULT_RUN_LIMIT_S + 4 * cases * self._default_s
