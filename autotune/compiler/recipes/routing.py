"""Find a product whose matrix is chosen by a loaded index, as in a mixture of experts."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import KernelLoops, volume
from autotune.compiler.recipes.weights import MatrixTimesVector, matrix_times_vector


@dataclass(frozen=True)
class ChosenMatrix:
    """A request is one vector of activations with one choice of a matrix, such as a token and one of its experts."""

    product: MatrixTimesVector
    requests: tuple[UOp, ...]  # the output axes that the activations or the choice vary with
    rows: tuple[UOp, ...]  # the others, in the order of the weights' memory

    @property
    def requests_for_a_matrix(self) -> float:
        """If they are spread evenly, and the buffer holds nothing but the matrices."""
        main = self.product.weights.main
        in_a_matrix = volume(self.rows) * (max(main.offsets) - min(main.offsets) + 1)
        return volume(self.requests) * min(1.0, in_a_matrix / main.buffer.max_numel())


@functools.lru_cache(maxsize=64)
def chosen_matrix(loops: KernelLoops, total: UOp) -> ChosenMatrix | None:
    if not (product := matrix_times_vector(loops, total)):
        return None
    main = product.weights.main
    start = main.row.src[1] if main.gate is not None and main.row.op is Ops.WHERE else main.row
    loaded = [term for term in start.split_uop(Ops.ADD) if any(node.op is Ops.INDEX for node in term.toposort())]
    choosing = {axis for term in loaded for axis in term.ranges}
    rows = tuple(axis for axis in product.rows if axis not in choosing)
    requests = tuple(axis for axis in loops.outputs_of(total) if axis not in rows)
    return ChosenMatrix(product, requests, rows) if choosing and rows else None
