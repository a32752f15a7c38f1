"""Make a recipe round a kernel's expressions as tinygrad's default does.

tinygrad gives a value a C variable only if several others use it, and otherwise prints it inside its one user. There
the compiler fuses a product with a sum, `a * (b * c)` loses its parentheses, and a float16 is not rounded. So the bits
depend on how often each value is used, and a recipe changes that: it has none of the default's upcasts, and it cuts
the kernel into functions or parts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel.compared import Compared
from autotune.compiler.kernel.inspection import Upcasts

_PART, _COPY = "part", "copy"  # tags
_ROUNDING = Ops.ADD, Ops.MUL, Ops.SQRT, Ops.RECIPROCAL


def as_a_part(store: UOp) -> UOp:
    """Mark a part's store. The part rounds as its kernel's default does, whatever its own default would do."""
    return store.rtag(_PART)


def is_a_part(kernel: UOp) -> bool:
    return any(node.tag == _PART for node in kernel.toposort())


def kept_apart(term: UOp, axes: Collection[UOp]) -> UOp:
    """A sum's term, whose compared values will not merge with copies outside the sum when its axes are replaced."""
    done: dict[UOp, UOp] = {}
    compared = UOp.sink(*Compared(term).comparisons).toposort()
    for old in term.toposort():
        done[old] = old.replace(src=tuple(done[source] for source in old.src))
        is_arithmetic = old.op in GroupOp.ALU and dtypes.is_float(old.dtype)
        if is_arithmetic and old in compared and any(axis in old.ranges for axis in axes):
            done[old] = done[old].rtag(_COPY)
    return done[term]


def like_the_default(ast: UOp, renderer: Renderer, upcasts: Callable[[], Upcasts]) -> UOp:
    """A simplified kernel, in which the values that the default shares keep their variables."""
    nodes, kept = ast.toposort(), Compared(ast).kept
    users: defaultdict[UOp, list[UOp]] = defaultdict(list)
    for node in reversed(nodes):
        for at in range(len(node.src) if users[node] or node is ast else 0):  # one with no users is never printed
            users[_operand(node, at, renderer)].append(node)

    def is_shared(value: UOp) -> bool:
        """Among users that loop over more axes than it does. Other users stay beside it in any recipe."""
        wider = {axis.arg[:-1] for user in users[value] for axis in user.ranges if axis not in value.ranges}
        return bool(wider) and (len(users[value]) > 1 or not wider.isdisjoint(upcasts()))

    done: dict[UOp, UOp] = {}
    for node in nodes:
        sources = [done[source] for source in node.src]
        for at, source in enumerate(node.src if node in kept else ()):
            value = _operand(node, at, renderer)
            if _rounds_otherwise_inline(node, at, value) and is_shared(value):
                own = in_a_variable(done[value])
                sources[at] = own if value is source else sources[at].replace(src=(own, *sources[at].src[1:]))
        done[node] = node.replace(src=tuple(sources))
    return done[ast]


def _operand(node: UOp, at: int, renderer: Renderer) -> UOp:
    """As it is printed: `a + b * -1` becomes `a - b`, and `a * (1 / b)` may become `a / b`."""

    def is_folded(source: UOp) -> bool:
        if node.op is Ops.ADD:
            return source.op is Ops.MUL and source.src[1].op is Ops.CONST and source.src[1].arg == -1
        return node.op is Ops.MUL and source.op is Ops.RECIPROCAL and Ops.FDIV in renderer.code_for_op

    source = node.src[at]
    return source.src[0] if is_folded(source) and not any(map(is_folded, node.src[at + 1 :])) else source


def _rounds_otherwise_inline(user: UOp, at: int, value: UOp) -> bool:
    if value.op not in _ROUNDING or value.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
        return False
    is_regrouped = at == 1 and value is user.src[at] and value.op is user.op
    return value.dtype == dtypes.float16 or is_regrouped or (user.op is Ops.ADD and value.op is Ops.MUL)


def in_a_variable(value: UOp) -> UOp:
    """The same number. tinygrad cannot see that, and it gives every choice a variable."""
    return value.ne(value).where(value.const_like(float("nan")), value)
