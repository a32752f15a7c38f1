"""One output check of one program, in the process that holds the device. docs/checks.md says what it can see.

A reason for refusing reads "what is wrong: details". Reports group reasons by the part before the colon.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator

import numpy as np

from autotune.model.program import Program
from autotune.tune.measure import choose_cases, same_bits, task_check
from autotune.tune.measure.cases import SIGNED, UNCHECKABLE, USUAL, Case, Effort, Fill
from autotune.tune.measure.loaded import LoadedKernel
from autotune.tune.measure.reference import Difference, Reference

_BRIEF_OPERATIONS, _THOROUGH_OPERATIONS = 1_000_000, 4_000_000  # by numpy, on each case
_REORDERED_SUM = 4  # tolerances by which it may differ from the default's
_LOST_NANS = "it loses NaNs that the default keeps"


class Examination:
    def __init__(self, kernel: LoadedKernel, program: Program, default: Callable[[], Program], threads: int) -> None:
        """`default` is called only where tinygrad's own kernel must decide."""
        self._kernel, self._program, self._default, self._threads = kernel, program, default, threads
        self._operands = kernel.buffers.operands
        self._has_varied = False

    def why_wrong(self, effort: Effort) -> str:
        """It is "" if the program is right."""
        operations = _THOROUGH_OPERATIONS if effort == "thorough" else _BRIEF_OPERATIONS
        reference = None if self._operands.store is None else Reference(self._kernel, operations)
        if effort == "glance" and not self._on(USUAL, reference):
            return ""  # with the inputs that a timing uses, as they lay in their buffers
        self._kernel.distrust_inputs()  # an earlier program may have spoiled them
        try:
            if effort == "glance":
                return self._on(USUAL, reference)
            with contextlib.closing(self._faults(reference, effort == "brief")) as faults:
                return next(filter(None, faults), "")
        finally:
            self._kernel.distrust_inputs()

    def _faults(self, reference: Reference | None, is_brief: bool) -> Generator[str, None, None]:
        """A brief check starts no thread: a kernel's tasks are cut as for several, and run one by one."""
        kernel, program = self._kernel, self._program
        with task_check.on_threads(1):
            kernel.launch(program, SIGNED)
        alone = task_check.fingerprint(kernel, program) if program.has_tasks else None
        yield "" if kernel.inputs_are_intact(SIGNED) else "it writes to an input"
        yield self._after_a_run(SIGNED, reference)
        if alone and is_brief:
            yield task_check.why_wrong_in_halves(kernel, program, alone)
        elif alone:
            yield task_check.why_wrong(kernel, program, self._threads)

        if reference is None:
            cases = choose_cases.choose(kernel, lambda case: kernel.run(self._default(), case)[0])
        else:
            cases = choose_cases.choose_sampled(kernel, reference, is_brief)
        with task_check.one_by_one(self._threads) if is_brief and program.has_tasks else contextlib.nullcontext():
            yield from (self._on(case, reference) for case in cases if case != SIGNED)
            if self._operands.read and not self._has_varied:
                yield self._on(Case(Fill.NOT_FINITE), reference) or ("" if self._has_varied else UNCHECKABLE)
            if self._operands.has_maximum:
                yield self._on(Case(Fill.NAN), reference) and _LOST_NANS
            yield self._in_rounding(reference)

    def _on(self, case: Case, reference: Reference | None) -> str:
        self._kernel.launch(self._program, case)
        return self._after_a_run(case, reference)

    def _after_a_run(self, case: Case, reference: Reference | None) -> str:
        if reference is None:
            return self._beside_the_default(case)
        difference = reference.difference(case)
        self._has_varied = reference.has_varied
        if difference is None or self._default_agrees(case, difference):
            return ""
        return f"{difference.reason}: {difference.detail}"

    def _default_agrees(self, case: Case, difference: Difference) -> bool:
        """tinygrad's code may depart from the AST at the ends of a type's range. A program may follow either."""
        if difference.outputs is None or not (case.fill >= Fill.WIDE or self._operands.has_narrow_arithmetic):
            return False
        addresses, ours = difference.outputs
        [theirs] = self._kernel.run(self._default(), case)[0]
        if case.fill is Fill.NAN:
            return not np.isnan(theirs[addresses]).any()
        return self._kernel.error([ours], [theirs[addresses]], case) <= 1

    def _beside_the_default(self, case: Case) -> str:
        """For a kernel whose AST cannot be evaluated."""
        kernel, ours = self._kernel, self._kernel.outputs()
        theirs = kernel.remembered(self._default(), case)
        if case.fill is Fill.NAN:
            return "" if all(np.isnan(a[np.isnan(b)]).all() for a, b in zip(ours, theirs)) else _LOST_NANS
        if case.size == "usual" and not self._has_varied:
            self._has_varied = kernel.error(theirs, kernel.remembered(self._default(), USUAL), case) > 1
        limit = _REORDERED_SUM if self._operands.summed else 1
        return f"its output differs on {case.inputs}" if kernel.error(ours, theirs, case) > limit else ""

    def _in_rounding(self, reference: Reference | None) -> str:
        if not same_bits.matters(compared := self._operands.compared):
            return ""
        if reference and compared.rounds_one_way():
            self._kernel.launch(self._program, case := Case(Fill.ALL_BITS))
            if reference.difference(case) is None:
                return ""
        return same_bits.why_wrong(self._kernel, self._program, self._default())
