"""Make tinygrad compile with stored opts, by wrapping the one function that every compile passes through."""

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
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import alignment, codec, flags, layers, origins, parts, scratch, target
from autotune.compiler.build import build_and_compile
from autotune.compiler.choices import Chooser, KnownKernel
from autotune.compiler.offers import Answer, Question, RecordSource
from autotune.errors import FormatError, one_line
from autotune.types import DEFAULT, Flags, Target

_stock = realize.lower_and_compile
_MISALIGNED = Answer(cause="on a misaligned view")


class _Use(NamedTuple):
    ast: UOp
    device: str
    flags: Flags
    is_misaligned: bool


class Hook:
    def __init__(self, source: RecordSource, nearby: bool) -> None:
        self.source, self._nearby = source, nearby
        self.known: dict[_Use, KnownKernel | None] = {}  # None for one that cannot be tuned
        self.misses_expire = True  # off where a background thread looks them up again

    def compile(self, linear: UOp, inputs: Mapping[int, int]) -> tuple[UOp, list[KnownKernel], list[KnownKernel]]:
        """Returns the compiled calls, the kernel of each that can be tuned, and the kernels with a new answer.

        `inputs` says which of a TinyJit's are misaligned.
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
        for known, chooser in choosers.items():
            for problem in chooser.problems:
                self.source.failed(problem, known.kernel.key)
        return compiled, [kernels[call] for call in linear.src if call in kernels], list(choosers)

    def news(self, kernels: Iterable[KnownKernel]) -> Iterator[tuple[KnownKernel, Answer]]:
        """Look kernels up, and yield those whose answer has changed. This touches nothing of tinygrad's."""
        groups: defaultdict[tuple[Target, Target | None], list[KnownKernel]] = defaultdict(list)
        for known in kernels:
            if not known.is_misaligned:
                groups[known.target, known.former].append(known)
            elif known.answer != _MISALIGNED:
                known.answer = _MISALIGNED
                yield known, _MISALIGNED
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

    def _kernels(self, linear: UOp, inputs: Mapping[int, int]) -> dict[UOp, KnownKernel]:
        calls = [call for call in linear.src if call.op is Ops.CALL and call.src[0].op is Ops.SINK]
        active, found = flags.current() if calls else (), {}
        for call in calls:
            device = to_tuple(call.device)[0]
            is_misaligned = alignment.matters_on(device) and alignment.has_misaligned_view(call, inputs)
            if (use := _Use(call.src[0], device, active, is_misaligned)) not in self.known:
                self.known[use] = _meet(use)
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
                swapped = linear.replace(src=scratch.supplied(list(itertools.chain.from_iterable(calls))))
                try:
                    compiled = _stock(swapped)
                except Exception:
                    if not _compile_one_by_one(open_):
                        raise
                    continue
                is_final = True
                for known, chooser in list(open_.items()):
                    try:
                        is_final &= not _recompile_for_any_address(chooser)
                    except Exception as error:
                        chooser.did_not("compile", error)
                        continue
                    program = parts.changed(chooser.choice.ast, functools.partial(_cached, chooser.renderer))
                    if chooser.accepts(program) and _loads(program, known.device, chooser):
                        known.choice, known.cause = chooser.choice, chooser.cause
                        known.note_work(program)
                        origins.note_parts(known.ast, chooser.choice.candidate.recipe, chooser.renderer, program)
                        del open_[known]
                if is_final and not open_:
                    return compiled
        finally:
            for known in open_:  # the compile was interrupted, or the program's own kernel does not compile
                known.answer = None


def _meet(use: _Use) -> KnownKernel | None:
    if codec.is_tunable(use.ast):
        where, former = target.of_device(use.device).with_flags(use.flags), target.former(use.device)
        with contextlib.suppress(FormatError):  # no record can exist for a kernel that the codec refuses
            return KnownKernel(use.ast, use.device, where, former and former.with_flags(use.flags), use.is_misaligned)
    return None


def _recompile_for_any_address(chooser: Chooser) -> bool:
    """tinygrad's own pool lowers opts, so their source can only be changed afterwards. Returns whether it was."""
    changed = False
    for ast in parts.each(chooser.choice.ast) if chooser.choice.candidate != DEFAULT else ():
        before = to_program_cache[key := to_program_key(ast, chooser.renderer)]
        to_program_cache[key] = alignment.for_any_address(before, chooser.renderer)
        changed |= to_program_cache[key] is not before
    return changed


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
