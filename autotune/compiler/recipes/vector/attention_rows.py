"""What both forms of one-pass attention share: its axes, its exponential, and a row's way from sums to the output."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import groups
from autotune.compiler.kernel.attention import Attention
from autotune.compiler.recipes import indices
from autotune.compiler.recipes.loops import KernelLoops, size, volume
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.code import INLINE
from autotune.compiler.recipes.vector.tasks import TaskWriter
from autotune.compiler.recipes.vector.units import Numbered
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    Index,
    Int,
    Pointer,
    Scalar,
    Value,
    Vector,
    choose,
    seldom,
)
from autotune.compiler.recipes.vector.writer import Span

# A running maximum starts here and not at minus infinity, so that a masked score less the maximum is never NaN.
LOWEST = -3.4028234663852886e38
_HELPERS = f"""\
#pragma clang diagnostic ignored "-Wparentheses"
#pragma clang diagnostic ignored "-Wpsabi"
{INLINE} vector larger(vector a, vector b) {{
  const whole_numbers is_less = a < b;
  return (vector)((is_less & (whole_numbers)b) | (~is_less & (whole_numbers)a));
}}
// 2 to the power of x, which is NaN or at most 0. Adding the constant leaves x's whole part in the exponent's form.
{INLINE} vector weight(vector x) {{
  const vector shifted = x + 12583039.0f;
  const vector f = x - (shifted - 12583039.0f);
  vector p = 1.535336188e-4f * f + 1.339887440e-3f;
  p = p * f + 9.618437357e-3f;
  p = p * f + 5.550332471e-2f;
  p = p * f + 2.402264791e-1f;
  p = p * f + 6.931472029e-1f;
  p = p * f + 1.0f;
  const vector power = (vector)(((whole_numbers)shifted & 255) << 23);
  return (vector)((whole_numbers)(p * power) & ~(x < -126.0f));
}}
// The greatest absolute value, or NaN if there is one.
{INLINE} float magnitude(const float* numbers, int count) {{
  int most = 0;
  for (int at = 0; at < count; at++) {{
    const int bits = __builtin_bit_cast(int, numbers[at]) & 0x7fffffff;
    most = bits > most ? bits : most;
  }}
  return __builtin_bit_cast(float, most);
}}"""


class Axes:
    """An attention with plain indices, and its output axes by what they do."""

    def __init__(self, found: Attention, loops: KernelLoops) -> None:
        self.nodes = nodes = found.changed(lambda sink: groups.split_outputs(indices.solved(sink)))
        self.loops = loops = KernelLoops(loops.kernel, nodes.store.sink(), loops.renderer)
        self.values = [axis for axis in loops.outputs if axis in nodes.value_axes]
        self.dots = loops.reduced_axes(nodes.dot)
        scored = loops.outputs_of(nodes.score)
        self.batch = [axis for axis in scored if axis in nodes.key.ranges or axis in nodes.value.ranges]
        # The queries that share their keys and values. The longest of these axes comes last.
        self.rows = sorted((axis for axis in scored if axis not in self.batch), key=size)
        self.head, self.value_head = volume(self.dots), volume(self.values)


class AttentionWriter(TaskWriter):
    def __init__(self, axes: Axes, lanes: int, grain: int) -> None:
        super().__init__(axes.loops, lanes, grain)
        self.axes, self.nodes = axes, axes.nodes
        self.batch, self.rows, self.dots, self.values = (
            list(map(self.whole, each)) for each in (axes.batch, axes.rows, axes.dots, axes.values)
        )
        self.keys = self.whole(self.nodes.key_axis)
        self.operations = 2 * self.nodes.multiplications()
        self.helpers["whole_numbers"] = f"typedef int whole_numbers __attribute__((ext_vector_type({lanes})));"
        self.helpers["softmax"] = _HELPERS

    def larger(self, first: Vector, second: Vector) -> Vector:
        return self.vector.call("larger", first, second)

    def weight(self, score: Vector, peak: Vector) -> Vector:
        return self.vector.call("weight", (score - peak) * float(self.nodes.rate.arg))

    def magnitude(self, numbers: Pointer[Scalar], count: Index) -> Scalar:
        return FLOAT.call("magnitude", numbers, count)

    def tasks(self, count: Index, most: int, only_if: Int | None) -> Numbered:
        """Of a phase. There are none while the condition does not hold."""
        return Numbered(self, count if only_if is None else choose(INT, only_if, count, 0), most, 1)

    def copy_row(self, name: str, node: UOp, along: Sequence[Span], row: Pointer[Scalar], step: int = 1) -> None:
        """The present query, key or value, as floats that lie `step` apart."""
        with self.each(along, vectorise=step == 1):
            self.evaluate(name, node, row[self.position(along) * step])

    def score(self, place: Scalar) -> None:
        """Turn the dot product in this place into the present position's score."""
        self._of_the_dot("find_score", self.nodes.score, place)

    def finish_row(self, sums: Pointer[Scalar], step: int, peak: Scalar, total: Scalar, may_be_huge: Int) -> None:
        """Store the present row's outputs, from its weighted sums of values, which lie `step` apart.

        Only a row that is wholly masked has a total of 0. The default gives NaN for it.
        """
        nodes, is_masked = self.nodes, total <= 0.0
        for node, value, if_masked in ((nodes.peak, peak, -math.inf), (nodes.total, total, math.nan)):
            start = choose(FLOAT, is_masked, if_masked, value)
            self.addresses[node] = self.variable(FLOAT, self.name(node), start).address
        total = self.addresses[nodes.total][0]
        divisor = total if nodes.divides_each_term else total.combined("/", total)
        scale = self.variable(FLOAT, "scale", FLOAT.cast(1.0).combined("/", divisor))
        with self.when(seldom(may_be_huge & (total > 0.0))):
            self.set(scale, self._redone(sums, step, scale))
        with self.each(self.values, vectorise=step == 1):
            product = self.variable(FLOAT, self.name(nodes.product), sums[self.position(self.values) * step] * scale)
            self.addresses[nodes.product] = product.address
            self.call("store_output", nodes.store)

    def _redone(self, sums: Pointer[Scalar], step: int, scale: Scalar) -> Scalar:
        """A call that works a row out term by term if it is not finite, and gives the scale that it then needs.

        Whether an infinite value gives NaN depends on whether its weight is 0, and only the last peak can say that.
        """
        nodes, row = self.nodes, self.let(sums, "row_sums")
        found = {node: self.let(self.addresses[node], f"{self.name(node)}_here") for node in (nodes.peak, nodes.total)}
        parameters: list[Value] = [*map(self.index, (*self.axes.batch, *self.axes.rows)), *self.variables]
        parameters += [each for each in (self.keys.count, row, scale, *found.values()) if isinstance(each, Value)]
        outer, self.addresses = self.addresses, found
        with self.rare_function(f"redo_row_{step}", parameters) as call:
            zero = self.variable(FLOAT, "zero", 0.0)
            with self.loop("at", self.axes.value_head) as at:
                self.add(zero, row[at * step] * 0.0)
            with self.when(zero <= 0.0):
                self.give_back(scale)
            with self.loop("at", self.axes.value_head) as at:
                self.set(row[at * step], 0.0)
            with self.each([self.keys]):
                dot, term = self.variable(FLOAT, "dot", 0.0), self.variable(FLOAT, "term")
                with self.each(self.dots):
                    self.evaluate("find_plain_term", nodes.dot.src[0], term)
                    self.add(dot, term)
                with self.each(self.values):
                    self.set(term, dot)
                    self._of_the_dot("find_weighted_value", nodes.product.src[0], term)
                    self.add(row[self.position(self.values) * step], term)
            self.give_back(FLOAT.cast(1.0))
        self.addresses = outer
        return call

    def _of_the_dot(self, name: str, node: UOp, place: Scalar) -> None:
        result, dot = expressions.result(), self.nodes.dot
        value = node.substitute({dot: result.cast(dot.dtype)}, walk=True)
        self.call(name, result.store(value.cast(result.dtype)), place.address)
