"""Make tinygrad compile with stored opts, by wrapping the one function that every compile passes through."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tinygrad import Device
from tinygrad.codegen import to_program_cache, to_program_key
from tinygrad.engine import realize
from tinygrad.helpers import to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import codec, flags, layers, origins, parts, target
from autotune.compiler.build import build_and_compile
from autotune.compiler.choices import Chooser, KnownKernel
from autotune.compiler.offers import Answer, Question, RecordSource
from autotune.errors import FormatError, one_line
from autotune.types import Flags, Target

_stock = realize.lower_and_compile


class Hook:
    def __init__(self, source: RecordSource, nearby: bool) -> None:
        self.source, self._nearby = source, nearby
        self.known: dict[tuple[UOp, str, Flags], KnownKernel | None] = {}  # None for one that cannot be tuned
        self.misses_expire = True  # off where a background thread looks them up again

    def compile(self, linear: UOp) -> tuple[UOp, list[KnownKernel], list[KnownKernel]]:
        """Returns the compiled calls, the kernel of each that can be tuned, and the kernels with a new answer."""
        try:
            kernels = self._kernels(linear)
            choosers = {
                known: Chooser(known.ast, known.kernel, known.target, Device[known.device].renderer, answer)
                for known, answer in self.news(filter(self._is_wanted, dict.fromkeys(kernels.values())))
            }
        except Exception as error:  # whatever goes wrong in here, the user's program must go on
            self.source.failed(f"the lookup failed ({one_line(error)})")
            return _stock(linear), [], []
        compiled = self._compile(linear, kernels, choosers)
        for known, chooser in choosers.items():
            for problem in chooser.problems:
                self.source.failed(problem, known.kernel.key)
        return compiled, [kernels[call] for call in linear.src if call in kernels], list(choosers)

    def news(self, kernels: Iterable[KnownKernel]) -> Iterator[tuple[KnownKernel, Answer]]:
        """Look kernels up, and yield those whose answer has changed. This touches nothing of tinygrad's."""
        groups: defaultdict[tuple[Target, Target | None], list[KnownKernel]] = defaultdict(list)
        for known in kernels:
            groups[known.target, known.former].append(known)
        for (where, former), group in groups.items():
            sizes = tuple(layers.layer_of(known.kernel) for known in group) if self._nearby else ()
            question = Question(where, tuple(known.kernel.key for known in group), former, sizes)
            for known, answer in zip(group, self.source.offers(question)):
                known.was_looked_up()
                if answer != known.answer:
                    known.answer = answer
                    yield known, answer

    def _is_wanted(self, known: KnownKernel) -> bool:
        return known.answer is None or (self.misses_expire and not known.choice.is_hit and known.is_due())

    def _kernels(self, linear: UOp) -> dict[UOp, KnownKernel]:
        calls = [call for call in linear.src if call.op is Ops.CALL and call.src[0].op is Ops.SINK]
        active, found = flags.current() if calls else (), {}
        for call in calls:
            if (use := (call.src[0], to_tuple(call.device)[0], active)) not in self.known:
                self.known[use] = None
                if codec.is_tunable(use[0]):
                    where, former = target.of_device(use[1]).with_flags(active), target.former(use[1])
                    with contextlib.suppress(FormatError):  # no record can exist for a kernel that the codec refuses
                        self.known[use] = KnownKernel(*use[:2], where, former and former.with_flags(active))
            if known := self.known[use]:
                found[call] = known
        return found

    def _compile(self, linear: UOp, kernels: Mapping[UOp, KnownKernel], choosers: Mapping[KnownKernel, Chooser]) -> UOp:
        """A choice becomes its kernel's only once it has compiled to code that its record vouches for, and loaded."""
        open_ = dict(choosers)
        try:
            while True:
                chosen = {call: open_.get(known, known).choice.ast for call, known in kernels.items()}
                calls = (parts.calls(chosen[call], call) if call in chosen else [call] for call in linear.src)
                swapped = linear.replace(src=tuple(itertools.chain.from_iterable(calls)))
                try:
                    compiled = _stock(swapped)
                except Exception:
                    if not _compile_one_by_one(open_):
                        raise
                    continue
                for known, chooser in list(open_.items()):
                    program = parts.changed(chooser.choice.ast, functools.partial(_cached, chooser.renderer))
                    if chooser.accepts(program) and _loads(program, known.device, chooser):
                        known.choice, known.cause = chooser.choice, chooser.cause
                        known.note_work(program)
                        origins.note_parts(known.ast, chooser.choice.candidate.recipe, chooser.renderer, program)
                        del open_[known]
                if not open_:
                    return compiled
        finally:
            for known in open_:  # the compile was interrupted, or the program's own kernel does not compile
                known.answer = None


def _cached(renderer: Renderer, ast: UOp) -> UOp:
    return to_program_cache[to_program_key(ast, renderer)]


def _loads(program: UOp, device: str, chooser: Chooser) -> bool:
    """Code that was verified elsewhere may call a helper that this machine's libraries lack.

    tinygrad keeps what is loaded here, and would load it before the first launch anyway.
    """
    try:
        for part in parts.each(program) if chooser.choice.offer else ():
            realize.get_runtime(device, part)
    except Exception as error:
        chooser.did_not("load", error)
        return False
    return True


def _compile_one_by_one(choosers: Mapping[KnownKernel, Chooser]) -> bool:
    """One illegal opt aborts tinygrad's whole batch. Find the offers at fault, and return whether any was tried."""
    tried = False
    for known, chooser in choosers.items():
        choice, renderer = chooser.choice, chooser.renderer
        keys = [to_program_key(ast, renderer) for ast in parts.each(choice.ast)]
        if choice.offer and any(key not in to_program_cache for key in keys):
            tried = True
            try:
                to_program_cache.update(zip(keys, parts.each(build_and_compile(known.ast, choice.candidate, renderer))))
            except Exception as error:
                chooser.did_not("compile", error)
    return tried
