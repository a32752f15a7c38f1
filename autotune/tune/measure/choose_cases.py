"""Choose the cases on which a kernel is checked, by trying them on a reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from autotune.tune.measure import extremes, needles, outputs, samples
from autotune.tune.measure.cases import SIGNED, USUAL, Case, Fill, Needles, Size
from autotune.tune.measure.loaded import LoadedKernel, Outputs
from autotune.tune.measure.reference import Reference

# A small kernel gets more cases. Together they may take about this many iterations and elements.
_WORK, _MOST_ROUNDS, _MOST_WIDE_FILLS = 10_000_000, 64, 4
_LEAST_NEEDLES = 16
_CLEARLY = 4  # tolerances by which a needle must move an output
# The search for a kind of needle ends with one that moves this share of the outputs: in any kernel, and in a small one.
_ENOUGH_SHARE, _NEARLY_ALL, _SMALL = 0.4, 0.9, 1 << 17
# A brief check spends this long on further cases. It goes by these estimates, so that no verdict hangs on a clock.
_SPARE_S = 0.02
_CASE_S, _BYTE_S, _KERNEL_OPERATION_S, _NUMPY_OPERATION_S = 5e-4, 4e-10, 5e-12, 1.5e-9

Run = Callable[[Case], Outputs]  # gives the right outputs, or the same few of them on every case


def choose(kernel: LoadedKernel, run: Run) -> list[Case]:
    """Every case that suits the kernel."""
    buffers, operands = kernel.buffers, kernel.buffers.operands
    affordable = _WORK // (operands.iterations() + sum(slot.size for slot in buffers.slots))
    cases = [USUAL, SIGNED, *[Case(Fill.NEGATIVE)] * (not operands.is_layer)]
    if not operands.has_product:  # wide values overflow in one order of multiplying and not in another
        cases += [Case(Fill.WIDE, seed=seed) for seed in range(min(_MOST_WIDE_FILLS, 1 + affordable // 8))]
    cases += [Case(fill, size) for size in _bounds(kernel) for fill in (Fill.POSITIVE, Fill.SIGNED)]
    for load in range(len(operands.reduced_loads)):
        for kind in _best_kinds(kernel, load, run):
            cases += _rounds(kernel, kind, "usual", min(affordable, _MOST_ROUNDS))
            cases += [case for size in _bounds(kernel) for case in _rounds(kernel, kind, size, 1)]
    return cases + _at_the_ends_of_types(kernel)


def choose_sampled(kernel: LoadedKernel, reference: Reference, is_brief: bool) -> list[Case]:
    """For a check that works out only some of the outputs. Inputs that repeat let it vouch for the others."""
    formula = reference.formula()
    is_whole = formula.count <= reference.sample_count()
    periodic = USUAL._replace(period=0 if is_whole else samples.period_for(formula.shape))
    if not formula.count:  # at its usual size it writes nothing
        return [Case(Fill.SIGNED, size) for size in _bounds(kernel)]
    if is_brief:
        return [*_briefly(kernel, reference), periodic]
    return list(dict.fromkeys([*choose(kernel, reference.probe), periodic, periodic._replace(fill=Fill.SIGNED)]))


def _briefly(kernel: LoadedKernel, reference: Reference) -> list[Case]:
    """Those that show what the signed fill and the positive one cannot, and more if the kernel is small."""
    operands, formula = kernel.buffers.operands, reference.formula()
    cases = [*_at_the_ends_of_types(kernel), *(Case(Fill.SIGNED, size) for size in _bounds(kernel))]
    spare = [Case(Fill.POSITIVE, size) for size in _bounds(kernel)]
    if operands.has_maximum:
        cases.append(Case(Fill.NEGATIVE))
    if not operands.has_product and not operands.is_polynomial:
        cases.append(Case(Fill.WIDE))
        spare.append(Case(Fill.NEGATIVE))
    sampled = min(formula.count, reference.sample_count())
    case_s = _CASE_S + _BYTE_S * kernel.buffers.bytes
    case_s += formula.operations * (_KERNEL_OPERATION_S * formula.count + _NUMPY_OPERATION_S * sampled)
    affordable = int(_SPARE_S / case_s)
    for at, load in enumerate(() if reference.is_slow else operands.reduced_loads):
        is_hidden = not any(reference.shows_a_dropped_term(load, case) for case in (SIGNED, USUAL))
        for kind in _best_kinds(kernel, at, reference.probe) if is_hidden else ():
            cases += _rounds(kernel, kind, "usual", min(affordable, _MOST_ROUNDS))
    return list(dict.fromkeys([*cases, *spare[:affordable]]))


def _at_the_ends_of_types(kernel: LoadedKernel) -> list[Case]:
    operands = kernel.buffers.operands
    whole_bytes = [Case(Fill.SIGNED, whole_bytes=True)] * operands.has_integer_sum
    return [*extremes.cases(operands, kernel.buffers.keeps_subnormals), *whole_bytes]


def _bounds(kernel: LoadedKernel) -> list[Size]:
    ends: tuple[Size, ...] = "least", "most"
    return [size for size in ends if kernel.values(size) != kernel.values("usual")]


def _best_kinds(kernel: LoadedKernel, load: int, run: Run) -> list[Needles]:
    """The first kind of needle that moves enough outputs off the background's, and the one that moves the most."""
    operands, values = kernel.buffers.operands, kernel.values("usual")
    rows = operands.reduced_loads[load].rows(values)
    rounds, limit = range(-(-4 // rows)), _CLEARLY * kernel.tolerance(USUAL)
    shares: dict[Needles, float] = {}
    for kind in (each._replace(load=load) for each in needles.kinds(operands.all_thresholds)):
        without = run(Case(needles=kind))
        runs = (run(Case(needles=kind._replace(round=number))) for number in rounds)
        moved = sum(outputs.count_off(ours, theirs, limit) for found in runs for ours, theirs in zip(found, without))
        if moved:
            seen = min(operands.outputs(values), sum(map(len, without)))
            shares[kind] = moved / (len(rounds) * seen * min(1, needles.MOST_ROWS / rows))
            if shares[kind] >= (_NEARLY_ALL if operands.iterations() <= _SMALL else _ENOUGH_SHARE):
                break
    first = [kind for kind, share in shares.items() if share >= _ENOUGH_SHARE][:1]
    return list(dict.fromkeys([*first, *sorted(shares, key=lambda kind: -shares[kind])[:1]]))


def _rounds(kernel: LoadedKernel, kind: Needles, size: Size, most: int) -> Iterator[Case]:
    load, values = kernel.buffers.operands.reduced_loads[kind.load], kernel.values(size)
    count = max(-(-_LEAST_NEEDLES // load.rows(values)), min(most, needles.rounds_to_cover(load, values)))
    # The background alone is a case too: a count may be of the elements that are not needles.
    return (Case(size=size, needles=kind._replace(round=number)) for number in (None, *range(count)))
