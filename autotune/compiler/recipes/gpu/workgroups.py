"""A matrix of stored weights times a vector, on a GPU: quantised, float16 or plain.

A team of threads goes along a few rows together, each thread with its own share of every step. A thread loads its
activations once for all of those rows, and applies a scale once to all of its terms that have it. The team's partial
sums then meet in local memory. Nothing depends on how many threads the GPU runs in lockstep.
A row whose sum comes out infinite or NaN is summed again in the plain way, by one thread.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, KernelInfo, UOp

from autotune.compiler.recipes import gpu_repair
from autotune.compiler.recipes.gpu import words
from autotune.compiler.recipes.gpu.shares import Place, Shares, shares_of
from autotune.compiler.recipes.gpu.unpacking import Unpacker
from autotune.compiler.recipes.kind import FirstTries, Kind, has_workgroups
from autotune.compiler.recipes.loops import KernelLoops, Unfit, unravelled, volume
from autotune.compiler.recipes.weights import LARGEST_SAFE_SCALE, MatrixTimesVector, matrices_times_vectors
from autotune.model.numbers import Size, switch

NUMBERS = {
    "rows": Size((1, 2, 4, 8), default=1),  # that a team sums together
    "teams": Size((1, 2, 4, 8, 16, 32), default=1),  # in a workgroup, which so takes `rows * teams` rows
    "threads": Size((2, 4, 8, 16, 32, 64, 128, 256), default=2),  # in a team, and so for each row
    "width": Size((1, 2, 4, 8, 16, 32), default=1),  # the bytes of codes in a thread's share
    "unroll": Size((1, 2, 4, 8), default=1),  # the shares that a thread takes in one turn of its loop
    "bits": switch(),  # whether codes become floats by bit operations, in place of the GPU's conversion
}
_MOST_THREADS = 256  # in a workgroup. Not every driver grants more, and its renderer does not say
_MOST_WEIGHTS = 512  # in one turn of a loop, for each of which there is code
_FLOAT_BYTES = 4
# What first tries aim for: the threads in a workgroup and in all, and the most terms and loads of codes in a share.
_GROUP_THREADS, _BUSY_THREADS, _SHARE_TERMS, _SHARE_LOADS = 128, 1 << 16, 32, 4
_UNROLLED = 64  # the weights up to which first tries unroll. Twice as many have spilled registers on gfx1100
_LEAST_ROWS, _LEAST_TERMS = 8, 16
_SLOW_TO_CONVERT = "CUDA", "NV"  # their integer conversions run at a fraction of the rate of other arithmetic


def first_tries(loops: KernelLoops) -> FirstTries:
    """Wide loads and several rows for each team, and then one with less of each, which needs fewer registers."""
    if not (products := _to_deal_out(loops)) or not (widths := _likely_widths(products)):
        return
    first, tried = products[0], list[dict[str, int]]()
    if volume(first.rows) < _LEAST_ROWS or first.weights.terms < _LEAST_TERMS:
        return
    # Outputs that share their weights want them unpacked once for all. Opts do well enough on plain floats.
    reuse = volume(axis for axis in first.batch if axis not in first.weights.main.row.ranges)
    chance = (1.1 if first.weights.is_packed else 0.4) / max(1, reuse / 4)
    for width, rows in ((widths[-1], 4), (widths[-2:][0], 2), (widths[-1], 1)):
        numbers = _likely_numbers(loops, first, width, rows)
        if numbers not in tried and not why_illegal(loops, **numbers):
            yield numbers, chance / 3 ** len(tried)
            tried.append(numbers)


def _likely_widths(products: Sequence[MatrixTimesVector]) -> list[int]:
    """The narrowest first."""
    found, weights = list[int](), products[0].weights
    for width in NUMBERS["width"].values[:-1]:
        with contextlib.suppress(Unfit):
            shares, *_ = [shares_of(each.weights, width) for each in products]
            aligned = words.alignment(weights, weights.main, shares) * weights.main.buffer.dtype.itemsize
            if not found or (len(shares.terms) <= _SHARE_TERMS and width <= _SHARE_LOADS * math.gcd(aligned, width)):
                found.append(width)
    return found


def _likely_numbers(loops: KernelLoops, product: MatrixTimesVector, width: int, rows: int) -> dict[str, int]:
    """A team grows until the GPU has enough threads, unless many of them would have nothing to do."""
    shares, in_all = shares_of(product.weights, width), volume((*product.rows, *product.batch)) / rows
    usable = [
        each
        for each in NUMBERS["threads"].values
        if -shares.in_a_row % each <= shares.in_a_row / 6 and each <= _GROUP_THREADS
    ] or [NUMBERS["threads"].values[0]]
    threads = next((each for each in usable if each >= 32 and each * in_all >= _BUSY_THREADS), usable[-1])
    turns, rows = -(-shares.in_a_row // threads), min(rows, threads)
    unroll = max(n for n in (1, 2, 4) if n == 1 or (turns % n == 0 and n * rows * len(shares.terms) <= _UNROLLED))
    teams = max(n for n in NUMBERS["teams"].values if n == 1 or (n * threads <= _GROUP_THREADS and n <= in_all))
    bits = int(loops.renderer.target.device in _SLOW_TO_CONVERT or loops.renderer.target.arch.startswith("sm_"))
    return {"rows": rows, "teams": teams, "threads": threads, "width": width, "unroll": unroll, "bits": bits}


def why_illegal(loops: KernelLoops, rows: int, teams: int, threads: int, width: int, unroll: int, bits: int) -> str:
    if not (products := _to_deal_out(loops)):
        return "none of its sums is a matrix of stored weights times a vector"
    renderer = loops.renderer
    if rows > threads:
        return "a team needs a thread for each of its rows"
    if threads * teams > min((_MOST_THREADS, *(renderer.local_max or ())[:1])):
        return f"a workgroup of {threads * teams} threads is too large"
    if len(products) * teams * threads * (rows + 1) * _FLOAT_BYTES > renderer.shared_max:
        return "its partial sums do not fit in local memory"
    for shares in (shares_of(each.weights, width) for each in products):
        if rows * unroll * len(shares.terms) > _MOST_WEIGHTS:
            return f"it would unpack more than {_MOST_WEIGHTS} weights at once"
        if threads * (unroll - 1) >= shares.in_a_row:
            return "its rows are too short to unroll so far"
    return ""


def build(loops: KernelLoops, rows: int, teams: int, threads: int, width: int, unroll: int, bits: int) -> UOp:
    products = _to_deal_out(loops)
    first, dealt = products[0], [shares_of(each.weights, width) for each in products]
    reader = words.Words(loops, zip((each.weights for each in products), dealt))
    grid = _Grid(loops, first, rows, teams, threads)
    row, totals = grid.first_row + grid.thread % rows, {}  # the first threads of a team each finish one row
    for product, shares in zip(products, dealt):
        partials = _partial_sums(grid, reader, product, shares, unroll, bool(bits))
        total = grid.joined(partials)
        if product.weights.is_factored:
            plain = reader.rewritten(product.total).substitute(grid.at(row), walk=True)
            total = gpu_repair.redone(
                total, (grid.thread < rows) & gpu_repair.is_not_finite(total), plain, grid.numbers
            )
        totals[product.total] = total.cast(product.total.dtype)

    # The outputs that no product varies with are a loop.
    others = {axis: grid.axis(axis.src[0], AxisType.LOOP) for axis in loops.outputs if axis not in grid.at(row)}
    stand_ins = {total: UOp(Ops.NOOP, total.dtype, arg=at) for at, total in enumerate(totals)}
    store = reader.rewritten(loops.store.substitute(stand_ins, walk=True))
    store = store.substitute(grid.at(row) | others | {stand_ins[each]: totals[each] for each in totals}, walk=True)
    buffer, index = store.src[0].src
    is_ours = (grid.thread < rows) & (row < grid.all_rows) & index.get_valid()
    store = buffer.index(index.get_idx().valid(is_ours)).store(store.src[1])
    name = f"workgroups_{volume(first.rows)}_{first.weights.terms}"
    # The tag tells tinygrad to apply no opts.
    return store.end(*others.values()).sink(arg=KernelInfo(name=name, estimates=gpu_repair.estimates(loops))).rtag(1)


def _to_deal_out(loops: KernelLoops) -> list[MatrixTimesVector]:
    """None, unless the heaviest sum is among them. Any other sum stays a plain loop."""
    found = matrices_times_vectors(loops)
    return list(filter(_can_be_dealt_out, found)) if found and _can_be_dealt_out(found[0]) else []


def _can_be_dealt_out(product: MatrixTimesVector) -> bool:
    weights = product.weights
    has_inner_sum = any(node.op is Ops.REDUCE and weights.varies(node) for node in product.activation.toposort())
    return not has_inner_sum and all(node.dtype.itemsize <= words.WORD for node in weights.loads)


class _Grid:
    """The kernel's workgroups and threads, and the rows that each team takes."""

    def __init__(self, loops: KernelLoops, product: MatrixTimesVector, rows: int, teams: int, threads: int) -> None:
        self.rows, self.threads, self._teams, self._row_axes = rows, threads, teams, product.rows
        self.numbers = itertools.count(1 + max(axis.arg[0] for axis in loops.axes))
        self.all_rows = gpu_repair.count(product.rows)
        batch = [self.axis(axis.src[0], AxisType.GLOBAL) for axis in product.batch]
        group = self.axis(((self.all_rows + (rows * teams - 1)) // (rows * teams)).simplify(), AxisType.GLOBAL)
        local = self.axis(teams * threads, AxisType.LOCAL)
        *batch, group, self._local = gpu_repair.device_indices([*batch, group, local], loops.renderer)
        self.batch = dict(zip(product.batch, batch))
        self.thread, self._team = self._local % threads, self._local // threads
        self.first_row = (group * teams + self._team) * rows

    def axis(self, length: UOp | int, kind: AxisType) -> UOp:
        return UOp.range(length, next(self.numbers), kind)

    def at(self, row: UOp) -> dict[UOp, UOp]:
        """A row's position along the output axes. One past the end reads the last row again, and is not stored."""
        return self.batch | unravelled(_at_most(row, self.all_rows - 1), self._row_axes)

    def joined(self, partials: Sequence[UOp]) -> UOp:
        """From each thread's sum for each row, the whole sum of the row `thread % rows`."""
        rows, threads = self.rows, self.threads
        own = partials[0]
        if rows > 1:  # first each thread is left with one number, of its own row
            shared, start = self._shared(partials), self._team * threads * rows
            own = _sum(shared.index(start + self.thread + each * threads) for each in range(rows))
        other = self.axis(threads // rows, AxisType.REDUCE)
        term = self._shared([own]).index(self._team * threads + other * rows + self.thread % rows)
        return term.reduce(other, arg=Ops.ADD)

    def _shared(self, values: Sequence[UOp]) -> UOp:
        """Local memory, once every thread has put its values there side by side."""
        size = self._teams * self.threads * len(values)
        memory = UOp.placeholder((size,), dtypes.float32, next(self.numbers), AddrSpace.LOCAL)
        stores = (memory.index(self._local * len(values) + at).store(each) for at, each in enumerate(values))
        return memory.after(UOp.group(*stores).barrier())


def _partial_sums(
    grid: _Grid, reader: words.Words, product: MatrixTimesVector, shares: Shares, unroll: int, by_bits: bool
) -> list[UOp]:
    """One thread's part of each of its team's rows."""
    weights, activation = product.weights, reader.rewritten(product.activation)
    turn = grid.axis(-(-shares.in_a_row // (grid.threads * unroll)), AxisType.REDUCE)
    rows = [grid.at(grid.first_row + each) for each in range(grid.rows)]
    added: list[list[UOp]] = [[] for _ in rows]
    for each in range(unroll):
        number = (turn * unroll + each) * grid.threads + grid.thread
        step, share = (number // shares.count).simplify(), (number % shares.count).simplify()
        place = Place(shares, _at_most(step, UOp.const(shares.steps - 1)), share)
        positions = (grid.batch | place.positions(weights.axes, terms) for terms in shares.terms)
        activations = [activation.substitute(position, walk=True) for position in positions]
        for outputs, own in zip(rows, added):
            value = _share_of_a_row(product, reader, place, outputs, activations, by_bits)
            own.append(value if step.vmax < shares.steps else (step < shares.steps).where(value, 0.0))
    return [_sum(own).reduce(turn, arg=Ops.ADD) for own in added]


def _share_of_a_row(
    product: MatrixTimesVector,
    reader: words.Words,
    place: Place,
    outputs: Mapping[UOp, UOp],
    activations: Sequence[UOp],
    by_bits: bool,
) -> UOp:
    """Codes meet the activations as exact floats. A group's offset meets the sum of its activations."""
    weights = product.weights
    unpacker = Unpacker(weights, reader, place, outputs)
    groups = defaultdict(list)
    for terms, code, activation in zip(place.shares.terms, unpacker.codes(by_bits), activations):
        groups[tuple(term - term % (weights.group or weights.terms) for term in terms)].append((code, activation))
    found, times = [], _in_float16 if _multiplies_in_float16(product) else operator.mul
    for firsts, pairs in groups.items():
        total = _sum(times(code, activation) for code, activation in pairs)
        if weights.scale is not None:
            scale = unpacker.value(weights.scale, firsts)
            # A weight that overflows must not give a finite sum, however small its activation is.
            total *= (scale.abs() > LARGEST_SAFE_SCALE).where(math.inf, scale) if weights.may_overflow else scale
        found.append(total)
        if weights.offset is not None:
            found.append(unpacker.value(weights.offset, firsts) * _sum(activation for _, activation in pairs))
    return _sum(found)


def _multiplies_in_float16(product: MatrixTimesVector) -> bool:
    """So that a product overflows where the default's does. For a batch the default may use tensor cores instead."""
    term = product.total.src[0]
    term = term.src[0] if term.op is Ops.CAST else term
    return term.dtype == dtypes.float16 and not product.weights.is_factored and not product.batch


def _in_float16(code: UOp, activation: UOp) -> UOp:
    return (code.cast(dtypes.float16) * activation.cast(dtypes.float16)).cast(dtypes.float32)


def _at_most(index: UOp, greatest: UOp) -> UOp:
    return index if index.vmax <= greatest.vmin else (index < greatest).where(index, greatest)


def _sum(values: Iterable[UOp]) -> UOp:
    return functools.reduce(operator.add, values)


KIND = Kind("kernel", has_workgroups, NUMBERS, first_tries, build, why_illegal, is_a_guess=True)
