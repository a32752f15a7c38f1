"""Decide what a running program's kernel compiles to, by trying the lookup's offers in turn."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler import codec, label, parts, refit
from autotune.compiler.build import build, is_named_by
from autotune.compiler.known_bad import known_failure
from autotune.compiler.offers import MISSED, UNUSABLE, Answer, Offer, Runs
from autotune.errors import FormatError, one_line
from autotune.types import DEFAULT, Candidate, Kernel, Target

FIRST_PAUSE_S, LONGEST_PAUSE_S = 2.0, 20.0  # between two lookups of one kernel
_OTHER_CODE = " whose code differs"
_USED_OPTS = "; used its opts"


@dataclass(eq=False)
class Choice:
    """What a kernel compiles to, and how often that has run since the last report."""

    ast: UOp  # or its finished program, or its parts
    offer: Offer | None = None
    candidate: Candidate = DEFAULT
    calls: int = 0

    @property
    def is_hit(self) -> bool:
        return self.offer is not None and not self.offer.other_size


class Chooser:
    """Goes through one answer's offers. `choice` is the one in hand, and after the last offer the kernel as it came."""

    def __init__(self, ast: UOp, kernel: Kernel, target: Target, renderer: Renderer, answer: Answer) -> None:
        self._ast, self._kernel, self._target, self.renderer = ast, kernel, target, renderer
        self.cause = answer.cause
        self.problems: list[str] = []
        self._choices = self._usable(answer)
        self.choice = next(self._choices)

    def accepts(self, program: UOp) -> bool:
        """Whether the choice's record vouches for this code. If it does not, the next offer is taken."""
        offer = self.choice.offer
        if not (offer and offer.code) or is_named_by(
            offer.code, program, self._ast, self.choice.candidate, self.renderer
        ):
            return True
        self._reject(offer, "a record's recipe now gives other code")
        self.choice = next(self._choices)
        return False

    def did_not(self, step: Literal["compile", "load"], error: Exception) -> None:
        """The choice failed at this step, so the next offer is taken."""
        assert self.choice.offer is not None
        what = "recipe does" if self.choice.candidate.recipe else "opts do"
        self._reject(self.choice.offer, f"a record's {what} not {step} ({one_line(error)})")
        self.choice = next(self._choices)

    def _usable(self, answer: Answer) -> Iterator[Choice]:
        for offer in answer.offers:
            try:
                if (candidate := self._refitted(offer) if offer.other_size else offer.candidate) is None:
                    continue
                built = self._build(candidate, offer.code)
            except KeyError as error:
                self._reject(offer, f"a record names the unknown opt {error}")
                continue
            except Exception as error:
                self._reject(offer, f"a record's recipe cannot be built ({one_line(error)})")
                continue
            if failure := known_failure(self._kernel, candidate, self._target):
                self._reject(offer, f"a record has {failure.detail} (`autotune store verify` withdraws it)")
                continue
            yield Choice(built, offer, candidate)
        yield Choice(self._ast)

    def _build(self, candidate: Candidate, code: str) -> UOp:
        if not (candidate.recipe and code):
            return build(self._ast, candidate, self.renderer)
        from autotune.compiler import source_cache

        return source_cache.build(self._ast, candidate.recipe, code, self._target, self.renderer)

    def _refitted(self, offer: Offer) -> Candidate | None:
        try:
            theirs = codec.decode(Kernel(offer.other_size), self._target.device)
        except FormatError:
            return None
        if offer.candidate.recipe:
            recipe = refit.refit_recipe(offer.candidate.recipe, theirs, self._ast, self.renderer)
            return None if recipe is None else Candidate.of(recipe)
        opts = refit.refit(offer.candidate.opts or (), theirs, self._ast, self.renderer)
        return None if opts is None else Candidate(opts)

    def _reject(self, offer: Offer, problem: str) -> None:
        """Only a record of this very kernel and target is expected to work, so only its failure is a problem."""
        if offer.candidate.recipe and not self.cause:
            self.problems.append(f"{problem}{_USED_OPTS}")
        elif offer.code:
            self.cause = f"{self.cause.removesuffix(_OTHER_CODE)}{_OTHER_CODE}"
        elif not offer.other_size:
            self.cause = UNUSABLE
            self.problems = [each for each in self.problems if not each.endswith(_USED_OPTS)]  # they failed too
            self.problems.append(f"{problem}; used tinygrad's default")


class KnownKernel:
    """A kernel that the program has run, on one device and under one set of flags."""

    def __init__(self, ast: UOp, device: str, target: Target, former: Target | None, is_misaligned: bool) -> None:
        """Raises FormatError for a kernel that the codec refuses."""
        self.ast, self.device, self.target, self.former = ast, device, target, former
        self.is_misaligned = is_misaligned  # its calls have views that only the default may be given
        self.kernel = codec.encode(ast)
        self.choice, self.cause = Choice(ast), ""
        self.answer: Answer | None = None  # the last one that was acted on
        self.work = 0.0, 0.0  # operations and bytes, once it is compiled
        self._names = label.label(ast), label.shape(ast)
        self._due, self._pause_s = 0.0, FIRST_PAUSE_S

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def was_looked_up(self) -> None:
        self._due, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, LONGEST_PAUSE_S)

    def note_work(self, program: UOp) -> None:
        known = [estimates for part in parts.each(program) if (estimates := part.src[0].arg.estimates)]
        self.work = sum(_typical(each.ops) for each in known), sum(_typical(each.mem) for each in known)

    def take_runs(self, choice: Choice) -> Runs:
        """The executions of one of its choices since the last call."""
        calls, choice.calls = choice.calls, 0
        offer = choice.offer
        times = (offer.default_s, offer.tuned_s) if offer and choice.is_hit else (0.0, 0.0)
        state, cause = offer.state if offer else MISSED, "" if choice.is_hit else self.cause
        where = self.kernel.key, self.target.key, self.target.device
        return Runs(*where, state, cause, *self._names, calls, *times, *self.work)


def _typical(amount: UOp | int) -> float:
    return float(amount.vmin + amount.vmax) / 2 if isinstance(amount, UOp) else float(amount)
