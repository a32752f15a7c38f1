"""Our own model of the opt space, held against tinygrad's scheduler."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tinygrad import Context, Device, Tensor, dtypes
from tinygrad.codegen.opt import OptOps
from tinygrad.codegen.opt.heuristic import hand_coded_optimizations
from tinygrad.helpers import Target
from tinygrad.runtime.ops_python import PythonRenderer

from autotune.compiler.kernel import codec, inspection, padding
from autotune.compiler.opts import from_native, to_native
from autotune.model.candidate import Candidate
from autotune.tune.space.moves import Move, Space
from tests import odd_kernels
from tests.support import convolution, instance_of, matmul, symbolic

KERNELS = [
    matmul,
    convolution,
    symbolic,
    lambda: matmul(64, 48, 35, dtypes.half),
    lambda: Tensor.empty(6, 50).max(1) + Tensor.empty(6, 8).sum(1),
]


@functools.cache
def case(kernel, gpu):
    renderer = PythonRenderer(Target("PYTHON", arch="gfx1100")) if gpu else Device["CPU"].renderer
    instance = instance_of(KERNELS[kernel]())
    ast = codec.decode(instance.kernel, "CPU")
    with Context(NUM_CPU_THREADS=4, NOLOCALS=int(gpu)):
        return Space(inspection.read(ast, renderer, instance.bindings)), inspection.scheduler(ast, renderer)


@settings(max_examples=400)
@given(st.integers(0, len(KERNELS) - 1), st.booleans(), st.lists(st.integers(0, 9999), max_size=5))
def test_every_variant_gives_the_axes_that_tinygrad_gives(kernel, gpu, picks):
    space, bare = case(kernel, gpu)
    variant = ()
    for pick in picks:
        if moves := space.moves(variant):
            variant += (moves[pick % len(moves)],)
    state = bare.copy()
    with Context(NUM_CPU_THREADS=4):
        for opt in to_native(space.opts(variant)):
            state.apply_opt(opt)
    loops = space.nest(variant).loops
    assert [kind.name for kind in state.axis_types] == [loop.kind for loop in loops]
    assert all(size == loop.size for size, loop in zip(state.full_shape, loops) if isinstance(size, int))
    assert space.variant(space.candidate(variant)) == variant


@pytest.mark.parametrize("arch", ["sm_80", "gfx1100", "METAL"])
@pytest.mark.parametrize("inner", [24, 64])
def test_each_tensor_core_is_found_again_from_its_opt(arch, inner):
    ast = codec.decode(instance_of(matmul(64, inner, 64, dtypes.half)).kernel, "CPU")
    space = Space(inspection.read(ast, PythonRenderer(Target("PYTHON", arch=arch)), ()))
    variants = [(move,) for move in space.tensor_cores]
    assert len(variants) == (2 if (arch, inner) == ("sm_80", 24) else 1)  # a smaller core fits, and a larger one pads
    assert [space.variant(space.candidate(variant)) for variant in variants] == variants


def test_the_space_holds_every_opt_and_amounts_beyond_stock_beam():
    moves = [*case(3, True)[0].moves(()), *case(0, False)[0].moves(())]
    assert {move.op for move in moves} == {op.name for op in OptOps}
    assert {Move("UPCAST", 1, 12), Move("UNROLL", 2, 16), Move("LOCAL", 0, 64)} <= set(moves)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("kernel", range(len(KERNELS)))
def test_tinygrad_s_default_is_a_variant_in_the_space(kernel, gpu):
    space, bare = case(kernel, gpu)
    opts = from_native(hand_coded_optimizations(bare).applied_opts)
    assert len(space.variant(Candidate(opts))) == len(opts)


def test_strides_and_arithmetic_are_read_without_lowering():
    read = case(0, False)[0].structure
    assert {(access.store, access.strides) for access in read.accesses} == {
        (True, (48, 1, 0)),
        (False, (64, 0, 1)),
        (False, (0, 64, 1)),
    }
    assert read.flops == 2 * 32 * 48 * 64


@settings(max_examples=150)
@given(st.sampled_from(["max", "padded sum", "max of sums", "convolution", "two sums"]), st.randoms())
def test_no_variant_in_the_space_is_a_known_miscompile(kind, rng):
    space, bare = odd_case(kind)
    variant = ()
    for op in ("TC", "PADTO", "PADTO", "GROUP", "GROUPTOP", "UNROLL", "UNROLL"):
        if (moves := [move for move in space.moves(variant) if move.op == op]) and rng.random() < 0.7:
            variant += (rng.choice(moves),)
    assert padding.fault(bare, space.opts(variant)) == ""


@functools.cache
def odd_case(kind):
    renderer = PythonRenderer(Target("PYTHON", arch="gfx1100"))
    ast = codec.decode(instance_of(odd_kernels.make(kind, dtypes.half, 15, 15, 61)).kernel, "CPU")
    return Space(inspection.read(ast, renderer, ())), inspection.scheduler(ast, renderer)
