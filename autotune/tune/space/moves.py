"""The opts that a kernel can take on a target, worked out without tinygrad.

An Opt names its axis by position, which shifts as earlier opts use axes up. A Move names it by its place in the bare
kernel. So in a variant, which is a list of moves, each move can be changed, dropped, reordered or carried to another
kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from autotune.model.candidate import Candidate, Opt, Opts
from autotune.model.structure import Axis, KernelStructure

MAX_TILE, MAX_WORKGROUP = 256, 1024  # upcast x unroll; local x group
_MOST = {"UPCAST": 16, "UNROLL": 32, "LOCAL": 256, "GROUP": 256, "GROUPTOP": 256}
_MAKES = {"GROUP": "GROUP_REDUCE", "GROUPTOP": "GROUP_REDUCE"} | {
    op: op for op in ("UPCAST", "UNROLL", "LOCAL", "THREAD")
}
_PADS = (4, 8, 16, 32)
# tinygrad sorts a kernel's axes by this, then by age.
_ORDER = dict(WEAK=-1, LOOP=-1, THREAD=0, GLOBAL=0, WARP=1, LOCAL=2, GROUP_REDUCE=2, UPCAST=3, REDUCE=4, UNROLL=5)
OUTPUT_KINDS = ("WEAK", "GLOBAL")
_BARE_KINDS = ("WEAK", "GLOBAL", "LOOP", "REDUCE")


class Move(NamedTuple):
    op: str
    axis: int  # in the bare kernel. For TC, the choice of axes; for NOLOCALS, 0
    amount: int = 0  # for SWAP, the other axis; for TC, 1 for a larger, padded core where a smaller one fits


Variant = tuple[Move, ...]


class Loop(NamedTuple):
    kind: str
    origin: int
    size: int
    step: int  # how far one iteration moves along the bare kernel's axis
    factor: int


class LoopNest(NamedTuple):
    """A kernel's loops after some opts. Plans with equal nests give equal kernels."""

    loops: tuple[Loop, ...]
    tensor_core: int = -1
    no_locals: bool = False

    def product(self, *kinds: str) -> int:
        return math.prod([loop.size for loop in self.loops if loop.kind in kinds])

    @property
    def tile(self) -> int:
        """How many copies of the body are spelled out, beyond those that one tensor core instruction covers."""
        sizes = [loop.size for loop in self.loops if loop.kind in ("UPCAST", "UNROLL") and loop.origin >= 0]
        return math.prod(sizes)

    @property
    def workgroup(self) -> int:
        return self.product("WARP", "LOCAL", "GROUP_REDUCE")


class Space:
    def __init__(self, structure: KernelStructure) -> None:
        self.structure = structure
        self._built: dict[Variant, tuple[LoopNest, Opts] | None] = {(): (LoopNest(self._loops(structure.axes)), ())}
        self._variants: dict[Opts, Variant | None] = {}
        self.tensor_cores: dict[Move, tuple[Opt, tuple[Axis, ...]]] = {}
        for opt, axes in structure.tensor_cores:
            move = Move("TC", opt.axis or 0)
            self.tensor_cores[move._replace(amount=1) if move in self.tensor_cores else move] = opt, axes

    def nest(self, variant: Variant) -> LoopNest | None:
        """The loops that a variant gives, or None if it is illegal or past the limits."""
        built = self._build(variant)
        return built[0] if built else None

    def opts(self, variant: Variant) -> Opts:
        built = self._build(variant)
        if built is None:
            raise ValueError(f"illegal variant: {variant}")
        return built[1]

    def candidate(self, variant: Variant) -> Candidate:
        return Candidate(self.opts(variant))

    def variant(self, candidate: Candidate) -> Variant | None:
        """The variant that gives this candidate, or None if this space has no such variant."""
        return None if candidate.opts is None else self._variant(candidate.opts)

    def nest_of(self, candidate: Candidate) -> LoopNest | None:
        return None if (variant := self.variant(candidate)) is None else self.nest(variant)

    def _variant(self, opts: Opts) -> Variant | None:
        if opts not in self._variants:
            before = self._variant(opts[:-1]) if opts else ()
            move = self._move(before, opts[-1]) if opts and before is not None else None
            variant = (*before, move) if before is not None and move else None if opts else ()
            self._variants[opts] = variant if variant is not None and self.nest(variant) else None
        return self._variants[opts]

    def moves(self, variant: Variant) -> list[Move]:
        """Every legal next move."""
        nest = self.nest(variant)
        return [move for move in self._candidates(nest, variant) if self.nest((*variant, move))] if nest else []

    def miscompiles(self, nest: LoopNest, move: Move) -> bool:
        """Whether tinygrad would miscompile this move. A test compares it with compiler/kernel/padding.py."""
        if move.op not in ("PADTO", "UNROLL", "GROUP", "GROUPTOP") or move.axis not in range(len(self.structure.axes)):
            return False
        if (axis := self.structure.axes[move.axis]).kind != "REDUCE":
            return False
        left = next((loop.size for loop in nest.loops if (loop.origin, loop.kind) == (move.axis, "REDUCE")), 1)
        if move.op == "PADTO":
            is_short = self.structure.has_local and left < 4
            return move.axis in self.structure.unpaddable or nest.tensor_core >= 0 or is_short
        if move.op != "UNROLL" and move.amount != left:
            return False
        size = math.prod([loop.size for loop in nest.loops if loop.origin == move.axis])
        return size > axis.size and not axis.symbolic and nest.tensor_core < 0

    def amounts(self, op: str, factor: int) -> tuple[int, ...]:
        return divisors(factor, self.structure.max_threads if op == "THREAD" else _MOST[op])

    def _candidates(self, nest: LoopNest, variant: Variant) -> Iterator[Move]:
        structure = self.structure
        if not variant:
            yield from self.tensor_cores
        outputs = [loop for loop in nest.loops if loop.kind in OUTPUT_KINDS]
        reduces = [loop for loop in nest.loops if loop.kind == "REDUCE"]
        splits = [("UPCAST", outputs), ("UNROLL", reduces), ("THREAD", outputs)]
        if structure.has_local:
            splits += [("LOCAL", outputs), ("GROUP", reduces), ("GROUPTOP", reduces)]
        for op, loops in splits:
            yield from (Move(op, loop.origin, amount) for loop in loops for amount in self.amounts(op, loop.factor))
        yield from (Move("SWAP", a.origin, b.origin) for a in outputs for b in outputs if a.origin < b.origin)
        yield from (Move("PADTO", loop.origin, amount) for loop in (*outputs, *reduces) for amount in _PADS)
        if structure.has_local and structure.no_locals:
            yield Move("NOLOCALS", 0)

    def _loops(self, axes: tuple[Axis, ...]) -> tuple[Loop, ...]:
        # A tensor core splits the inner end off its axes, so what is left of them steps further.
        bare = self.structure.axes
        return tuple(
            Loop(a.kind, a.origin, a.size, -(-bare[a.origin].size // a.size) if a.origin >= 0 else 1, a.factor)
            for a in axes
        )

    def _build(self, variant: Variant) -> tuple[LoopNest, Opts] | None:
        if variant not in self._built:
            before = self._build(variant[:-1])
            sound = before and not self.miscompiles(before[0], variant[-1])
            step = before and sound and self._apply(before[0], variant[-1], first=len(variant) == 1)
            fits = step and step[0].tile <= MAX_TILE and step[0].workgroup <= MAX_WORKGROUP
            self._built[variant] = (step[0], (*before[1], step[1])) if before and step and fits else None
        return self._built[variant]

    def _apply(self, nest: LoopNest, move: Move, first: bool) -> tuple[LoopNest, Opt] | None:
        if move.op == "TC":
            found = self.tensor_cores.get(move)
            return (LoopNest(self._loops(found[1]), move.axis), found[0]) if first and found else None
        if move.op == "NOLOCALS":
            legal = nest.workgroup == 1 and not nest.no_locals
            return (nest._replace(no_locals=True), Opt("NOLOCALS")) if legal else None
        loops = list(nest.loops)
        at = _position(loops, move.axis)
        if at is None:
            return None
        loop, amount = loops[at], move.amount
        if move.op == "SWAP":
            other = _position(loops, amount)
            if other is None or other == at or not loop.kind == loops[other].kind == "GLOBAL":
                return None
            loops[at], loops[other] = loops[other], loop
            return nest._replace(loops=tuple(loops)), Opt("SWAP", at, other)
        if move.op == "PADTO":
            size = -(-loop.size // amount) * amount if amount > 1 else loop.size
            if self.structure.axes[loop.origin].symbolic or not loop.size < size <= 1.35 * loop.size:
                return None
            loops[at] = loop._replace(size=size, factor=size)
            return nest._replace(loops=tuple(loops)), Opt("PADTO", at, amount)

        listed = self._addressable(nest, move.op)
        if at not in listed or amount < 2 or loop.factor % amount or not self._allows(nest, move, loop):
            return None
        rest, outer = max(1, loop.size // amount), move.op in ("GROUPTOP", "THREAD")
        loops[at] = Loop(loop.kind, loop.origin, rest, loop.step * (1 if outer else amount), loop.factor // amount)
        if rest == 1 and not self.structure.axes[loop.origin].symbolic:
            del loops[at]
        loops.append(Loop(_MAKES[move.op], loop.origin, amount, loop.step * (rest if outer else 1), amount))
        loops.sort(key=lambda each: _ORDER[each.kind])
        return LoopNest(tuple(loops), nest.tensor_core, nest.no_locals), Opt(move.op, listed.index(at), amount)

    def _allows(self, nest: LoopNest, move: Move, loop: Loop) -> bool:
        if move.op == "THREAD":
            return move.amount <= self.structure.max_threads and loop.kind == "WEAK" and nest.product("THREAD") == 1
        if move.amount > _MOST[move.op] or loop.kind not in (
            OUTPUT_KINDS if move.op in ("UPCAST", "LOCAL") else ("REDUCE",)
        ):
            return False
        if self.structure.shared_elements and (move.op in ("GROUP", "GROUPTOP") or nest.product("GROUP_REDUCE") > 1):
            needed = move.amount * nest.product("UPCAST", "WARP", "LOCAL", "GROUP_REDUCE")  # as tinygrad counts it
            if needed > self.structure.shared_elements:
                return False
        if move.op in ("UPCAST", "UNROLL"):
            return True
        return self.structure.has_local and not nest.no_locals and (move.op == "LOCAL" or nest.tensor_core < 0)

    def _addressable(self, nest: LoopNest, op: str) -> list[int]:
        """The positions that an opt's axis number counts through."""
        if op == "UNROLL":
            return [
                at
                for at, loop in enumerate(nest.loops)
                if loop.kind == "GROUP_REDUCE"
                or (loop.kind == "REDUCE" and not self.structure.axes[loop.origin].symbolic)
            ]
        return [at for at, loop in enumerate(nest.loops) if op not in ("GROUP", "GROUPTOP") or loop.kind == "REDUCE"]

    def _move(self, variant: Variant, opt: Opt) -> Move | None:
        if opt.op == "TC":
            return self._tensor_core_move(opt)
        if opt.op == "NOLOCALS":
            return Move(opt.op, 0)
        nest = self.nest(variant)
        if nest is None or opt.op not in (*_MAKES, "SWAP", "PADTO") or not isinstance(opt.arg, int):
            return None
        listed = self._addressable(nest, opt.op)
        if opt.axis not in range(len(listed)) or opt.axis is None:
            return None
        loop = nest.loops[listed[opt.axis]]
        if loop.kind not in _BARE_KINDS:
            return None
        if opt.op == "SWAP":
            return Move("SWAP", loop.origin, nest.loops[opt.arg].origin) if opt.arg in listed else None
        return Move(opt.op, loop.origin, opt.arg or loop.size)

    def _tensor_core_move(self, opt: Opt) -> Move | None:
        """An opt that may pad takes the largest core. One that may not takes the largest that fits as it is."""
        may_pad = isinstance(opt.arg, tuple) and opt.arg[1:2] == (2,)
        offered = [move for move in self.tensor_cores if move.axis == opt.axis]
        return offered[-1 if may_pad else 0] if offered else None


def _position(loops: list[Loop], origin: int) -> int | None:
    return next((at for at, loop in enumerate(loops) if loop.origin == origin and loop.kind in _BARE_KINDS), None)


@functools.cache
def divisors(number: int, most: int) -> tuple[int, ...]:
    return tuple(amount for amount in range(2, min(number, most) + 1) if number % amount == 0)
