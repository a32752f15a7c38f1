"""The whole way from a kernel to the program that runs: find it, pick a candidate, build it, load it and check it.

`--live`, `replay` and the export to tinygrad's cache come through `choose` too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from autotune.compiler.codegen.builder import Builder, Code
from autotune.compiler.codegen.code_hashes import code_hash
from autotune.compiler.codegen.miscompiles import known_failure
from autotune.compiler.runtime import origins, schedules
from autotune.compiler.runtime.schedules import Call, Schedule
from autotune.errors import one_line
from autotune.model.candidate import DEFAULT, Candidate
from autotune.serve.checking import Checker
from autotune.serve.choices import Choice, Reason, Rejected, Rejection, explained, rejecting
from autotune.serve.known_kernels import KnownKernel, KnownKernels
from autotune.serve.offers import Answer, Offer, RecordSource


class Hook:
    def __init__(self, source: RecordSource, kernels: KnownKernels, checker: Checker) -> None:
        self._source, self._kernels, self._checker = source, kernels, checker

    def compile(
        self, schedule: Schedule, misaligned_inputs: Mapping[int, int]
    ) -> tuple[Schedule, list[KnownKernel], list[KnownKernel]]:
        """Returns the compiled schedule, the kernel of each call that can be tuned, and those with a new answer."""
        try:
            found = self._kernels.find(schedule, misaligned_inputs)
            answers = dict(self._kernels.new_answers(filter(self._kernels.is_wanted, dict.fromkeys(found.values()))))
        except Exception as error:  # whatever goes wrong in here, the user's program must go on
            self._source.failed(f"the lookup failed ({one_line(error)})")
            return schedules.compiled(schedule, {}), [], []
        try:
            _compile_first_offers(schedule, found, answers)
            for known, answer in answers.items():
                known.choice = choose(known.builder, answer, self._checker.on(known.device))
            compiled = schedules.compiled(schedule, {call: known.choice.code for call, known in found.items()})
        except BaseException:  # the compile was interrupted, or the program's own kernel does not compile
            for known in answers:
                known.answer = None
            raise
        for known in answers:
            known.work = schedules.estimated_work(known.builder, known.choice.code)
            origins.note_parts(known.builder, known.choice.candidate.recipe, known.choice.code)
            for problem in known.choice.problems:
                self._source.failed(problem, known.builder.kernel.key)
        return compiled, [found[call] for call in schedule.src if call in found], list(answers)


def choose(builder: Builder, answer: Answer, admit: Callable[[Builder, Choice], None]) -> Choice:
    """The first offer that builds and that `admit` loads and checks. With none, the choice is the kernel's own AST."""
    rejections = []
    for offer in answer.offers:
        try:
            if (candidate := _built(builder, offer)) is None:
                continue
            with rejecting(Reason.NOT_COMPILED):
                program = builder.compile(candidate)
            if offer.code and offer.code != code_hash(program):
                raise Rejected(Reason.OTHER_CODE)
            admit(builder, Choice(program, offer, candidate))
        except Rejected as rejected:
            rejections.append(Rejection(offer, *rejected.args))
        else:
            return explained(Choice(program, offer, candidate), answer, rejections)
    return explained(Choice(builder.ast), answer, rejections)


def _built(builder: Builder, offer: Offer) -> Candidate | None:
    """The offer's candidate, once its code has been written. None if it is another size's, and does not fit."""
    with rejecting(Reason.NOT_BUILT):
        candidate = builder.fitted(offer.candidate, offer.other_size) if offer.other_size else offer.candidate
        if candidate is None:
            return None
        builder.build(candidate)
        if candidate != DEFAULT and (failure := known_failure(builder.kernel, candidate, builder.target)):
            raise Rejected(Reason.MISCOMPILED, failure.detail)
        return candidate


def _compile_first_offers(
    schedule: Schedule, found: Mapping[Call, KnownKernel], answers: Mapping[KnownKernel, Answer]
) -> None:
    """tinygrad compiles these side by side, and keeps them for `choose`. If one fails, that compiles the rest."""
    firsts: dict[KnownKernel, Code] = {}
    for known, answer in answers.items():
        with contextlib.suppress(Rejected):
            if answer.offers and (candidate := _built(known.builder, answer.offers[0])):
                firsts[known] = known.builder.build(candidate)
    if firsts:
        with contextlib.suppress(Exception):
            schedules.compiled(schedule, {call: firsts.get(known, known.choice.code) for call, known in found.items()})
