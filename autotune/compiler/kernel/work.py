"""Count the arithmetic and memory traffic that a kernel needs, and tell whether any candidate could do with less."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from tinygrad.dtype import dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import inspection, needed_terms, sparse_reductions
from autotune.model.kernel import Bindings, Work

_NEARLY_ALL = 0.98
_MOST_WRITTEN = 0.05  # of the bytes. Bandwidth is measured by reading, and writes may travel beside the reads
_AFFINE = (Ops.ADD, Ops.MUL, Ops.CONST, Ops.RANGE, Ops.PARAM, Ops.CAST)


def count(kernel: UOp, bindings: Bindings, is_cold: Callable[[int, int], bool]) -> Work:
    """`is_cold` is given a buffer's slot and its size in bytes."""
    ast, values = inspection.simplified(kernel), dict(bindings)
    sizes = {node: inspection.evaluate(node.src[0], {}, values) for node in ast.toposort() if node.op is Ops.RANGE}
    terms = {node: needed_terms.count(ast, node, sizes, values) for node in ast.toposort() if node.op is Ops.REDUCE}
    flops, exact_flops = _arithmetic(ast, sizes, terms)
    gathered = {total: count for total, count in terms.items() if sparse_reductions.gather(total)}

    stored = {node.src[0] for node in ast.toposort() if node.op is Ops.STORE}
    unmasked = ast.toposort(lambda node: not _is_mask(node))
    accesses = defaultdict(list)
    for node in (node for node in ast.toposort() if node.op is Ops.INDEX and node.src[0].op is Ops.PARAM):
        accesses[node.src[0]].append(node)
    moved = cold = surely_read = 0
    for buffer, its in accesses.items():
        most = {each: min(_most_elements(each, sizes), _evaluations(each, sizes, gathered)) for each in its}
        exact = {each: 0 if gathered else _exact_elements(each, sizes, values) for each in its}
        elements = sum(exact[each] or most[each] for each in its)
        moved += (its_bytes := min(elements, buffer.max_numel()) * buffer.dtype.itemsize)
        cold += its_bytes if is_cold(buffer.arg.slot, buffer.max_numel() * buffer.dtype.itemsize) else 0
        sure = (exact[each] for each in its if each in unmasked and each not in stored)
        surely_read += max(sure, default=0) * buffer.dtype.itemsize
    written = sum(_most_elements(each, sizes) * each.dtype.itemsize for each in stored)
    exact_bytes = written <= _MOST_WRITTEN * moved and surely_read >= _NEARLY_ALL * (moved - written)
    return Work(float(flops), float(moved), float(cold), exact_flops, exact_bytes)


def _arithmetic(ast: UOp, sizes: Mapping[UOp, int], terms: Mapping[UOp, int]) -> tuple[int, bool]:
    """Of a kernel with a product, only that counts: candidates differ in their unpacking, masks and activations."""
    nodes = ast.toposort(lambda node: node.op not in (Ops.INDEX, Ops.RANGE))
    if products := [node for node in nodes if _is_product(node)]:
        is_plain = not any(map(_is_mask, ast.toposort())) and all(map(_is_plain_float32, products))
        return sum(2 * terms[node] for node in products), is_plain
    counted = (node for node in nodes if node.op in GroupOp.ALU or node.op is Ops.REDUCE)
    return sum(terms[node] if node in terms else _evaluations(node, sizes, terms) for node in counted), False


def _evaluations(node: UOp, sizes: Mapping[UOp, int], terms: Mapping[UOp, int]) -> int:
    """How often it is needed: inside a reduction, at most once for each of that one's needed terms."""
    around = [count for total, count in terms.items() if any(axis in node.ranges for axis in total.src[1:])]
    return min(_iterations(node.ranges, sizes), max(around)) if around else _iterations(node.ranges, sizes)


def _is_product(node: UOp) -> bool:
    if node.op is not Ops.REDUCE or node.arg[0] is not Ops.ADD:
        return False
    body = node.src[0]
    while body.op is Ops.CAST or (_is_mask(body) and body.src[2].op is Ops.CONST):
        body = body.src[body.op is Ops.WHERE]
    return body.op is Ops.MUL


def _is_plain_float32(product: UOp) -> bool:
    """Other types have faster instructions, and a factor that skips a reduced axis can be taken out of its sum."""
    return product.src[0].op is Ops.MUL and all(
        factor.op is Ops.INDEX and factor.dtype == dtypes.float32 and set(product.src[1:]) <= set(factor.ranges)
        for factor in product.src[0].src
    )


def _is_mask(node: UOp) -> bool:
    """A choice that depends on the position alone. A candidate may skip the work that it throws away."""
    return node.op is Ops.WHERE and not any(each.op is Ops.INDEX for each in node.src[0].toposort())


def _iterations(axes: Iterable[UOp], sizes: Mapping[UOp, int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _most_elements(access: UOp, sizes: Mapping[UOp, int]) -> int:
    offset = access.src[-1].get_idx()
    return min(_iterations(offset.ranges, sizes), int(offset.vmax - offset.vmin) + 1)


def _exact_elements(access: UOp, sizes: Mapping[UOp, int], values: Mapping[str, int]) -> int:
    """How many different elements it touches. 0 unless its strides are plain, and overlap densely or not at all."""
    offset = access.src[-1]
    if any(node.op not in _AFFINE for node in offset.toposort(lambda node: node.op is not Ops.RANGE)):
        return 0
    start = inspection.evaluate(offset, {}, values)
    strides = sorted(
        (abs(inspection.evaluate(offset, {axis: 1}, values) - start), sizes[axis]) for axis in offset.ranges
    )
    elements = extent = 1
    for stride, size in strides:
        if stride < extent and elements < extent:
            return 0
        elements = elements * size if stride >= extent else extent + stride * (size - 1)
        extent += stride * (size - 1)
    return elements
