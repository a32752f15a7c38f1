"""The C expressions that generators put together must mean what the same Python means."""

import operator
import random

import pytest
from tinygrad import Device

from autotune.compiler.recipes.vector.code import Code
from autotune.compiler.recipes.vector.values import INT, divided_up, least, text_of

UNKNOWNS = {"a": 3, "b": 5, "c": 14}


def random_index(rng, depth):
    """An index and its value. Like a kernel's, it is never negative."""
    if not depth:
        name, number = rng.choice(list(UNKNOWNS)), rng.choice((0, 1, 1, 2, 7))
        return (INT.named(name), UNKNOWNS[name]) if rng.random() < 0.6 else (number, number)
    (left, ours), (right, theirs) = (random_index(rng, rng.randrange(depth)) for _ in range(2))
    ways = [operator.add, operator.mul, least, *[operator.sub] * (ours >= theirs)]
    if theirs and not isinstance(left, int):
        ways += [operator.floordiv, operator.mod, operator.and_, operator.or_]
    if theirs and isinstance(right, int):
        ways += [divided_up]
    way = rng.choice(ways)
    return way(left, right), way(ours, theirs)


def test_clang_gives_an_index_the_value_that_python_does():
    rng = random.Random(0)
    lines = [Code(4).helpers["LEAST"], *(f"enum {{ {name} = {value} }};" for name, value in UNKNOWNS.items())]
    for index, value in (random_index(rng, 4) for _ in range(2000)):
        lines.append(f'_Static_assert(({text_of(index)}) == {value}, "");')
    Device["CPU"].renderer.compiler.compile("\n".join([*lines, "void kernel() {}"]))


def test_python_cannot_branch_on_what_only_the_kernel_knows():
    with pytest.raises(TypeError, match="until the kernel runs"):
        min(INT.named("a"), 4)
