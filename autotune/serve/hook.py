"""The whole way from a kernel to the program that runs: find it, pick a candidate, build it, load it and check it.

`--live`, `replay` and the export to tinygrad's cache come this way too, through `choose`.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from concurrent.futures import Executor
from functools import partial

from autotune.compiler.codegen.code_hashes import binary_hash, code_hash
from autotune.compiler.codegen.miscompiles import known_failure
from autotune.compiler.runtime import origins, schedules
from autotune.compiler.runtime.builder import Builder, Code
from autotune.compiler.runtime.schedules import Schedule
from autotune.errors import one_line
from autotune.model.candidate import DEFAULT, Candidate
from autotune.serve.checking import Checker
from autotune.serve.choices import Choice, Reason, Rejected, Rejection, explained, rejecting
from autotune.serve.kept import Kept
from autotune.serve.known_kernels import KnownKernel, KnownKernels
from autotune.serve.offers import Answer, Offer, RecordSource
from autotune.serve.side_by_side import side_by_side


class Hook:
    def __init__(self, source: RecordSource, kernels: KnownKernels, checker: Checker) -> None:
        self._source, self._kernels, self._checker = source, kernels, checker

    def compile(
        self, schedule: Schedule, misaligned_inputs: Mapping[int, int]
    ) -> tuple[Schedule, list[KnownKernel], list[KnownKernel]]:
        """Returns the compiled schedule, the kernel of each call that can be tuned, and those with a new answer.

        A group that gets no recipe is taken apart, and its members are served as any kernel is.
        """
        try:
            found = self._kernels.find(schedule, misaligned_inputs)
            answers = dict(self._kernels.new_answers(filter(self._kernels.is_wanted, dict.fromkeys(found.values()))))
        except Exception as error:  # whatever goes wrong in here, the user's program must go on
            self._source.failed(f"the lookup failed ({one_line(error)})")
            return schedules.compiled(schedules.ungrouped(schedule), {}), [], []
        try:
            batch = schedules.Batch({known.builder: call for call, known in found.items() if known in answers})
            ways = {
                known.builder: partial(_way, known.builder, answer, self._checker) for known, answer in answers.items()
            }
            for known, choice in zip(answers, side_by_side(ways, batch.compile)):
                known.choice = choice
            chosen = {call: known.choice.code for call, known in found.items() if not known.is_apart(known.choice)}
            if (apart := schedules.ungrouped(schedule, but=chosen)) is schedule:
                compiled, changed = schedules.compiled(schedule, chosen), list[KnownKernel]()
                kernels = [found[call] for call in schedule.src if call in found]
            else:
                compiled, kernels, changed = self.compile(apart, misaligned_inputs)
                kernels += [known for call, known in found.items() if call not in chosen]
        except BaseException:  # the compile was interrupted, or the program's own kernel does not compile
            for known in answers:
                known.answer = None
            raise
        finally:
            if answers:
                self._checker.leave_gpus()
        for known in answers:
            known.work = schedules.estimated_work(known.builder, known.choice.code)
            origins.note_parts(known.builder, known.choice.candidate.recipe, known.choice.code)
            for problem in known.choice.problems:
                self._source.failed(problem, known.builder.kernel.key)
        return compiled, kernels, [*answers, *changed]


def choose(builder: Builder, answer: Answer, checker: Checker) -> Choice:
    return side_by_side({builder: partial(_way, builder, answer, checker)})[0]


def _way(builder: Builder, answer: Answer, checker: Checker, threads: Executor) -> Generator[Code | None, None, Choice]:
    """The first offer that builds, loads and is right. With none, the choice is the kernel's own AST."""
    rejections: list[Rejection] = []
    for offer in answer.offers:
        try:
            if choice := (yield from _try(builder, offer, checker, threads)):
                return explained(choice, answer, rejections)
        except Rejected as rejected:
            rejections.append(Rejection(offer, *rejected.args))
    yield builder.ast
    return explained(Choice(builder.ast), answer, rejections)


def _try(
    builder: Builder, offer: Offer, checker: Checker, threads: Executor
) -> Generator[Code | None, None, Choice | None]:
    """It yields where it would wait, so that other kernels' compiles and checks can run meanwhile."""
    with rejecting(Reason.NOT_BUILT):
        kept = Kept(builder, offer)
        if (candidate := kept.candidate if kept.exists else _candidate(builder, offer)) is None:
            kept.keep_no_candidate()
            return None
        built = builder.build(candidate, threads) if (program := kept.program()) is None else None
    if built is not None:
        if candidate != DEFAULT and not (offer.binary or kept.exists):
            checker.expect(builder.place)
        yield built
        with rejecting(Reason.NOT_COMPILED):
            program = builder.compile(candidate, built)
    assert program is not None
    if offer.code and offer.code != code_hash(program):
        raise Rejected(Reason.OTHER_CODE)
    with rejecting(Reason.NOT_LOADED):
        builder.load(program)
        what_runs = builder.what_runs(program)
    needs_no_check = candidate == DEFAULT or offer.binary == binary_hash(program)
    if (wrong := "" if needs_no_check else kept.why_wrong(what_runs)) is None:
        check = checker.start(builder, candidate, program)
        yield None
        with rejecting(Reason.UNCHECKED):
            wrong = checker.why_wrong(check)
    kept.keep(candidate, program, what_runs, wrong)
    if wrong:
        raise Rejected(Reason.WRONG_HERE, wrong)
    return Choice(program, offer, candidate)


def _candidate(builder: Builder, offer: Offer) -> Candidate | None:
    """None where there is no guess for this kernel, or another size's candidate does not fit it."""
    if offer.is_guess:
        return builder.guess()
    candidate = builder.fitted(offer.candidate, offer.other_size) if offer.other_size else offer.candidate
    if candidate and (failure := known_failure(builder.kernel, candidate, builder.target)):
        raise Rejected(Reason.MISCOMPILED, failure.detail)
    return candidate
