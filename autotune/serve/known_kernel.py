"""A kernel that a program has run: what it compiles to now, and when to look it up again."""

from __future__ import annotations

import time

from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import parts
from autotune.compiler.kernel import codec, label
from autotune.serve.choices import Choice
from autotune.serve.offers import MISSED, Answer, Runs
from autotune.types import Target

FIRST_PAUSE_S, LONGEST_PAUSE_S = 2.0, 20.0  # between two lookups of one kernel


class KnownKernel:
    """There is one for each device and set of flags that the kernel has run under."""

    def __init__(self, ast: UOp, device: str, target: Target, why_default: str) -> None:
        """Raises FormatError for a kernel that the codec refuses."""
        self.ast, self.device, self.target = ast, device, target
        self.why_default = why_default  # why only the default is safe for its calls, or ""
        self.kernel = codec.encode(ast)
        self.choice = Choice(ast)
        self.answer: Answer | None = None  # the last one that was acted on
        self._work = 0.0, 0.0  # operations and bytes, once it is compiled
        self._names = label.label(ast), label.shape(ast)
        self._due, self._pause_s = 0.0, FIRST_PAUSE_S

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def make_due(self) -> None:
        self._due, self._pause_s = 0.0, FIRST_PAUSE_S

    def was_looked_up(self) -> None:
        self._due, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, LONGEST_PAUSE_S)

    def note_work(self, program: UOp) -> None:
        known = [estimates for part in parts.each(program) if (estimates := part.src[0].arg.estimates)]
        self._work = sum(_typical(each.ops) for each in known), sum(_typical(each.mem) for each in known)

    def take_runs(self, choice: Choice) -> Runs:
        """How often this choice has run since it was last asked. The count is then reset."""
        calls, choice.calls = choice.calls, 0
        offer = choice.offer
        times = (offer.default_s, offer.tuned_s) if offer and not offer.other_size else (0.0, 0.0)
        state, cause = offer.state if offer else MISSED, "" if choice.is_hit else choice.cause
        where = self.kernel.key, self.target.key, self.target.device
        return Runs(*where, state, cause, *self._names, calls, *times, *self._work)


def _typical(amount: UOp | int) -> float:
    return float(amount.vmin + amount.vmax) / 2 if isinstance(amount, UOp) else float(amount)
