"""What a kernel compiles to, and why the offers before that were passed over."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from autotune.compiler.runtime.builder import Code
from autotune.errors import one_line
from autotune.model.candidate import DEFAULT, Candidate
from autotune.serve.offers import UNUSABLE, Answer, Offer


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


class Rejected(Exception):
    """An offer may not be used here. Its arguments are the reason and, if there is one, the detail."""


@contextlib.contextmanager
def rejecting(reason: Reason) -> Iterator[None]:
    """A record may be anyone's data, so any error in this step only rejects its offer."""
    try:
        yield
    except Rejected:
        raise
    except Exception as error:
        if isinstance(error, KeyError) and reason is Reason.NOT_BUILT:
            raise Rejected(Reason.UNKNOWN_OPT, str(error)) from None
        raise Rejected(reason, one_line(error)) from None


class Rejection(NamedTuple):
    offer: Offer
    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        is_a_recipe = self.offer.is_guess or self.offer.candidate.recipe
        what, does, is_ = ("recipe", "does", "is") if is_a_recipe else ("opts", "do", "are")
        whose = "another size's" if self.offer.other_size else "a similar target's" if self.offer.is_similar else ""
        whose = "an instant kernel's" if self.offer.is_guess else whose or "a record's"
        return self.reason.format(what=what, does=does, is_=is_, whose=whose, detail=self.detail)


@dataclass(eq=False)
class Choice:
    """What a kernel compiles to, and how often that has run since the last report."""

    code: Code  # the offer's compiled program, or else the kernel's own AST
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
            outcome = "used the next best" if self.offer.is_borrowed or self.offer.is_guess else "used its opts"
        return [f"{each}; {outcome}" for each in sorted(self.rejections, key=lambda each: not each.offer.is_guess)[-1:]]


def explained(choice: Choice, answer: Answer, rejections: Sequence[Rejection]) -> Choice:
    """With its cause, and the rejections that are worth telling."""
    failed = tuple(each for each in rejections if each.reason in (Reason.WRONG_HERE, Reason.UNCHECKED))
    if not (cause := answer.cause):
        told = tuple(each for each in rejections if each in failed or not each.offer.is_guess)
        return replace(choice, cause="" if choice.is_hit else UNUSABLE, rejections=told)
    if failed and (not choice.offer or choice.offer.is_guess):
        cause += " and not right here" if failed[-1].reason is Reason.WRONG_HERE else " and not checked here"
    elif any(each.offer.code for each in rejections) and not (choice.offer and choice.offer.is_similar):
        cause += " whose code differs"
    return replace(choice, cause=cause, rejections=failed)
