"""Make tinygrad compile with stored records, by wrapping the one function that every compile passes through."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tinygrad import Device
from tinygrad.codegen import to_program_cache, to_program_key
from tinygrad.engine import realize
from tinygrad.helpers import to_tuple
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, parts, scratch
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import target
from autotune.compiler.kernel import codec, flags, layers
from autotune.compiler.runtime import origins
from autotune.serve.choices import Choice, Chooser
from autotune.serve.checking import FirstUse
from autotune.serve.known_kernel import KnownKernel
from autotune.serve.offers import Answer, Question, RecordSource
from autotune.errors import FormatError, one_line
from autotune.types import DEFAULT, Flags, Target

_stock = realize.lower_and_compile
_MISALIGNED, _RECOMPUTED = "on a misaligned view", "whose sums are worked out twice and compared"


class _Use(NamedTuple):
    ast: UOp
    device: str
    flags: Flags
    why_default: str


class Hook:
    def __init__(self, source: RecordSource, nearby: bool, live: bool, exact: bool) -> None:
        self.source, self._nearby, self._live, self._exact = source, nearby, live, exact
        self.first_use = FirstUse(source.say)
        self.known: dict[_Use, KnownKernel | None] = {}  # None for one that cannot be tuned
        self._recomputed = RecomputedSums()
        self.misses_expire = True  # off where a background thread looks them up again

    def compile(self, linear: UOp, inputs: Mapping[int, int]) -> tuple[UOp, list[KnownKernel], list[KnownKernel]]:
        """Returns the compiled calls, the kernel of each that can be tuned, and the kernels with a new answer.

        `inputs` says which of a TinyJit's inputs are misaligned.
        """
        try:
            kernels = self._kernels(linear, inputs)
            choosers = {
                known: Chooser(known.ast, known.kernel, known.target, Device[known.device].renderer, answer)
                for known, answer in self.news(filter(self._is_wanted, dict.fromkeys(kernels.values())))
            }
        except Exception as error:  # whatever goes wrong in here, the user's program must go on
            self.source.failed(f"the lookup failed ({one_line(error)})")
            return _stock(linear), [], []
        compiled = self._compile(linear, kernels, choosers)
        for known in choosers:
            for problem in known.choice.problems:
                self.source.failed(problem, known.kernel.key)
        return compiled, [kernels[call] for call in linear.src if call in kernels], list(choosers)

    def news(self, kernels: Iterable[KnownKernel]) -> Iterator[tuple[KnownKernel, Answer]]:
        """Look kernels up, and yield those whose answer has changed. This touches nothing of tinygrad's."""
        groups: defaultdict[Target, list[KnownKernel]] = defaultdict(list)
        for known in kernels:
            if not known.why_default:
                groups[known.target].append(known)
            elif known.answer != (answer := Answer(cause=known.why_default)):
                known.answer = answer
                yield known, answer
        for where, group in groups.items():
            sizes = tuple(layers.layer_of(known.kernel) for known in group) if self._nearby else ()
            question = Question(where, tuple(known.kernel.key for known in group), sizes, not self._exact, self._live)
            for known, answer in zip(group, self.source.offers(question)):
                known.was_looked_up()
                if answer != known.answer:
                    known.answer = answer
                    yield known, answer

    def ask_again(self) -> None:
        """Have each miss looked up when it is next compiled, or sooner by a background thread."""
        for known in filter(None, self.known.copy().values()):
            known.make_due()

    def _is_wanted(self, known: KnownKernel) -> bool:
        return known.answer is None or (self.misses_expire and not known.choice.is_hit and known.is_due())

    def _kernels(self, linear: UOp, inputs: Mapping[int, int]) -> dict[UOp, KnownKernel]:
        calls = [call for call in linear.src if call.op is Ops.CALL and call.src[0].op is Ops.SINK]
        active, found = flags.current() if calls else (), {}
        self._recomputed.look_at(linear)
        for call in calls:
            device = to_tuple(call.device)[0]
            is_misaligned = alignment.matters_on(device) and alignment.has_misaligned_view(call, inputs)
            why_default = _MISALIGNED if is_misaligned else _RECOMPUTED * (call.src[0] in self._recomputed.kernels)
            if (use := _Use(call.src[0], device, active, why_default)) not in self.known:
                self.known[use] = _meet(use)
            if known := self.known[use]:
                found[call] = known
        return found

    def _compile(self, linear: UOp, kernels: Mapping[UOp, KnownKernel], choosers: Mapping[KnownKernel, Chooser]) -> UOp:
        try:
            if firsts := {known: each.first.ast for known, each in choosers.items() if each.first}:
                # tinygrad compiles these in parallel. If one fails, the rest are compiled one by one below.
                with contextlib.suppress(Exception):
                    _stock(
                        _with(linear, {call: firsts.get(known, known.choice.ast) for call, known in kernels.items()})
                    )
            for known, chooser in choosers.items():
                known.choice = chooser.choose(
                    self.first_use.on(known.device),
                    functools.partial(_compiled, chooser),
                    functools.partial(load, known.device),
                )
            compiled = _stock(_with(linear, {call: known.choice.ast for call, known in kernels.items()}))
        except BaseException:  # the compile was interrupted, or the program's own kernel does not compile
            for known in choosers:
                known.answer = None
            raise
        for known, chooser in choosers.items():
            choice, renderer = known.choice, chooser.renderer
            known.note_work(choice.ast if choice.offer else to_program_cache[to_program_key(choice.ast, renderer)])
            origins.note_parts(known.ast, choice.candidate.recipe, renderer, choice.ast)
        return compiled


def load(device: str, program: UOp) -> None:
    """Load a program now, so that a failure raises while we can still fall back.

    Code that was verified elsewhere may call a helper that this machine's libraries lack. Loading early costs nothing,
    since tinygrad keeps the result for the first launch.
    """
    for part in parts.each(program):
        realize.get_runtime(device, part)


def _meet(use: _Use) -> KnownKernel | None:
    if codec.is_tunable(use.ast):
        with contextlib.suppress(FormatError):  # no record can exist for a kernel that the codec refuses
            return KnownKernel(use.ast, use.device, target.of_device(use.device).with_flags(use.flags), use.why_default)
    return None


def _with(linear: UOp, chosen: Mapping[UOp, UOp]) -> UOp:
    calls = (parts.calls(chosen[call], call) if call in chosen else [call] for call in linear.src)
    return linear.replace(src=scratch.supplied(list(itertools.chain.from_iterable(calls))))


def _compiled(chooser: Chooser, choice: Choice) -> UOp:
    """The choice's program, from tinygrad's cache of programs. If it is not there, it is compiled and added."""
    renderer = chooser.renderer
    keys = [to_program_key(ast, renderer) for ast in parts.each(choice.ast)]
    if any(key not in to_program_cache for key in keys):
        to_program_cache.update(zip(keys, parts.each(build_and_compile(chooser.ast, choice.candidate, renderer))))

    def finished(ast: UOp) -> UOp:
        program = to_program_cache[to_program_key(ast, renderer)]
        return program if choice.candidate == DEFAULT else alignment.for_any_address(program, renderer)

    return parts.changed(choice.ast, finished)
