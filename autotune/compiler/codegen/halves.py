"""Products of float16 numbers. A tensor core keeps them whole, and other code on a GPU rounds them, or overflows."""

from __future__ import annotations

from tinygrad.codegen.opt.postrange import apply_opts
from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import inspection
from autotune.compiler.opts import with_opts
from autotune.model.candidate import Opts


def widened(ast: UOp) -> UOp:
    """The kernel with the products in its sums worked out in float32. Its axes stay the same."""
    terms = (node.src[0] for node in ast.toposort() if node.op is Ops.REDUCE)
    narrow = [each for each in terms if each.op is Ops.CAST and each.src[0].op is Ops.MUL]
    products = {each: each.src[0].src for each in narrow if each.src[0].dtype == dtypes.float16}
    return ast.substitute({each: a.cast(each.dtype) * b.cast(each.dtype) for each, (a, b) in products.items()})


def like_the_default(kernel: UOp, opts: Opts | None, renderer: Renderer) -> UOp:
    """Where the default uses tensor cores and these opts do not, their products must not overflow sooner."""
    if opts is None or not renderer.tensor_cores or any(opt.op == "TC" for opt in opts):
        return kernel
    if (wide := widened(kernel)) is kernel:
        return kernel
    default = apply_opts(inspection.simplified(with_opts(kernel, None)), renderer)
    return wide if any(node.op is Ops.WMMA for node in default.toposort()) else kernel
