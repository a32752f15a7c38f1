"""Decide what a kernel compiles to: try each offer in turn, and fall back to the default.

This is the only such loop. The hook, `--live`, `replay` and the export to tinygrad's cache differ in how they compile.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import refit
from autotune.compiler.codegen.build import build, build_and_compile
from autotune.compiler.codegen.code_hashes import code_hash
from autotune.compiler.codegen.miscompiles import known_failure
from autotune.compiler.kernel import codec
from autotune.serve.offers import UNUSABLE, Answer, Offer
from autotune.errors import FormatError, one_line
from autotune.types import DEFAULT, Candidate, Kernel, Target


class Reason(StrEnum):
    """Why an offer was passed over. Each value is a message template, in which `what` is `recipe` or `opts`."""

    UNKNOWN_OPT = "a record names the unknown opt {detail}"
    NOT_BUILT = "a record's {what} cannot be built ({detail})"
    MISCOMPILED = "a record has {detail} (`autotune store verify` withdraws it)"
    NOT_COMPILED = "a record's {what} {does} not compile ({detail})"
    OTHER_CODE = "a record's {what} now gives other code"
    NOT_LOADED = "a record's {what} {does} not load ({detail})"
    WRONG_HERE = "{whose} {what} {is_} wrong on this machine ({detail})"
    UNCHECKED = "{whose} {what} cannot be checked on this machine ({detail})"


class FailedCheck(Exception):
    """A kernel may not be used here. Its arguments are the reason and the detail."""


class Rejection(NamedTuple):
    offer: Offer
    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        what, does, is_ = ("recipe", "does", "is") if self.offer.candidate.recipe else ("opts", "do", "are")
        whose = (
            "another size's"
            if self.offer.other_size
            else "a similar target's"
            if self.offer.is_similar
            else "a record's"
        )
        return self.reason.format(what=what, does=does, is_=is_, whose=whose, detail=self.detail)


@dataclass(eq=False)
class Choice:
    """What a kernel compiles to, and how often that has run since the last report."""

    ast: UOp  # the kernel as built: an AST, a compiled program, or several parts
    offer: Offer | None = None  # None if no record serves it
    candidate: Candidate = DEFAULT
    cause: str = ""  # why no record of its own serves it
    rejections: tuple[Rejection, ...] = ()  # those worth telling: of its own record's offers, and failed checks
    calls: int = 0

    @property
    def is_hit(self) -> bool:
        return self.offer is not None and not self.offer.is_borrowed

    @property
    def problems(self) -> list[str]:
        """What to tell the user."""
        outcome = "used tinygrad's default"
        if self.offer:
            outcome = "used the next best" if self.offer.is_borrowed else "used its opts"
        return [f"{each}; {outcome}" for each in self.rejections[-1:]]


class Chooser:
    def __init__(self, ast: UOp, kernel: Kernel, target: Target, renderer: Renderer, answer: Answer) -> None:
        self.ast, self.kernel, self.target, self.renderer, self._answer = ast, kernel, target, renderer, answer
        self._rejections: list[Rejection] = []
        self._built = self._build_each()
        self.first = next(self._built, None)  # so that a caller can compile many kernels' first choices together

    def choose(
        self,
        check: Callable[[Chooser, Choice], None],
        compile_: Callable[[Choice], UOp] | None = None,
        load: Callable[[UOp], None] = lambda program: None,
    ) -> Choice:
        """The first offer that compiles, loads and gets past `check`, which may raise FailedCheck.

        If there is none, the choice holds the original AST, not yet compiled.
        """
        choice = self.first
        while choice and choice.offer:
            offer, step = choice.offer, Reason.NOT_COMPILED
            try:
                program = compile_(choice) if compile_ else build_and_compile(self.ast, choice.candidate, self.renderer)
                if not offer.code or offer.code == code_hash(program):
                    step = Reason.NOT_LOADED
                    load(program)
                    if choice.candidate != DEFAULT:
                        step = Reason.UNCHECKED
                        check(self, Choice(program, offer, choice.candidate))
                    return self._explained(program, offer, choice.candidate)
                self._rejections.append(Rejection(offer, Reason.OTHER_CODE))
            except FailedCheck as failure:
                self._rejections.append(Rejection(offer, *failure.args))
            except Exception as error:
                self._rejections.append(Rejection(offer, step, one_line(error)))
            choice = next(self._built, None)
        return self._explained(self.ast, None, DEFAULT)

    def _explained(self, ast: UOp, offer: Offer | None, candidate: Candidate) -> Choice:
        if not (cause := self._answer.cause):
            return Choice(ast, offer, candidate, "" if offer else UNUSABLE, tuple(self._rejections))
        failed = tuple(each for each in self._rejections if each.reason in (Reason.WRONG_HERE, Reason.UNCHECKED))
        if failed and not offer:
            cause += " and not right here" if failed[-1].reason is Reason.WRONG_HERE else " and not checked here"
        elif any(each.offer.code for each in self._rejections) and not (offer and offer.is_similar):
            cause += " whose code differs"
        return Choice(ast, offer, candidate, cause, failed)

    def _build_each(self) -> Iterator[Choice]:
        for offer in self._answer.offers:
            try:
                if (candidate := self._refitted(offer) if offer.other_size else offer.candidate) is None:
                    continue
                built = self._build(candidate)
            except KeyError as error:
                self._rejections.append(Rejection(offer, Reason.UNKNOWN_OPT, str(error)))
            except Exception as error:
                self._rejections.append(Rejection(offer, Reason.NOT_BUILT, one_line(error)))
            else:
                if failure := known_failure(self.kernel, candidate, self.target):
                    self._rejections.append(Rejection(offer, Reason.MISCOMPILED, failure.detail))
                else:
                    yield Choice(built, offer, candidate)

    def _build(self, candidate: Candidate) -> UOp:
        if not candidate.recipe:
            return build(self.ast, candidate, self.renderer)
        from autotune.compiler.codegen import source_cache

        return source_cache.build(self.ast, candidate.recipe, self.target, self.renderer)

    def _refitted(self, offer: Offer) -> Candidate | None:
        with contextlib.suppress(FormatError):
            theirs = codec.decode(Kernel(offer.other_size), self.target.device)
            if offer.candidate.recipe:
                recipe = refit.refit_recipe(offer.candidate.recipe, theirs, self.ast, self.renderer)
                return None if recipe is None else Candidate.of(recipe)
            opts = refit.refit(offer.candidate.opts or (), theirs, self.ast, self.renderer)
            return None if opts is None else Candidate(opts)
        return None
