import contextlib
import functools

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tinygrad import Tensor, UOp, Variable, dtypes
from tinygrad.uop import Ops

from autotune.compiler.kernel import codec
from autotune.compiler.opts import with_opts
from autotune.errors import FormatError
from autotune.model.kernel import Kernel
from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import Values
from tests.support import convolution, instance_of, matmul, symbolic

STEPS = [
    lambda x: x + 1.5,
    lambda x: x * -0.0,
    lambda x: x.maximum(float("-inf")),
    lambda x: (x > 0).where(x, float("nan")),
    lambda x: x.float().softmax(-1),
    lambda x: x.float().sin().sqrt(),
    lambda x: x @ x.T,
    lambda x: x.T.contiguous(),
    lambda x: x.pad((1, 2, 0, 1)),
    lambda x: x.flip(0).cumsum(1),
    lambda x: x.cat(x),
    lambda x: x[Tensor.empty(3, dtype=dtypes.int)],
    lambda x: x.argmax(1, keepdim=True),
    lambda x: x.prod(0, keepdim=True),
    lambda x: x.cast(dtypes.uint64) ^ (2**64 - 1),
    lambda x: x.float().bitcast(dtypes.int) >> 3,
    lambda x: x + Tensor.rand(*x.shape),
    lambda x: x * Variable("scale", 1, 9).bind(3),
    lambda x: x.contiguous().assign(x * x),
]
TYPES = [dtypes.float, dtypes.half, dtypes.bfloat16, dtypes.double, dtypes.int, dtypes.uint8]


def asts_of(tensor):
    return {call.src[0] for call in tensor.linear_with_vars()[0].src if codec.is_tunable(call.src[0])}


def assert_survives(ast):
    assert codec.decode(codec.encode(ast), "CPU") is ast


@functools.cache
def samples():
    return [instance_of(make()).kernel.data for make in (matmul, convolution, symbolic)]


@settings(max_examples=120)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.sampled_from(TYPES), st.integers(2, 9))
@pytest.mark.slow
def test_every_captured_kernel_comes_back_as_the_identical_ast(steps, dtype, rows):
    for ast in asts_of(
        functools.reduce(lambda x, step: step(x).cast(dtype), steps, Tensor.empty(rows, 6, dtype=dtype))
    ):
        assert_survives(ast)


@pytest.mark.parametrize("name", ["bert", "resnet50", "dummy"])
@pytest.mark.slow
def test_every_kernel_of_a_built_in_model_survives(name):
    model = ModelSpec(name).build(Values())
    asts = asts_of(model.forward(*model.inputs))
    assert asts
    for ast in asts:
        assert_survives(ast)


def test_the_key_ignores_the_device_and_beam_but_not_the_shape():
    ast = codec.decode(Kernel(samples()[0]), "AMD:3")
    assert codec.encode(ast).data == codec.encode(with_opts(ast, None)).data == samples()[0]
    assert instance_of(matmul(rows=33)).kernel.data != samples()[0]


@settings(max_examples=1500)
@given(st.integers(0, 2), st.lists(st.tuples(st.integers(0), st.integers(0, 3), st.binary(max_size=3)), max_size=4))
def test_mutated_bytes_are_refused_or_are_a_kernel(which, edits):
    data = bytearray(samples()[which])
    for position, length, replacement in edits:
        data[position % len(data) : position % len(data) + length] = replacement
    with contextlib.suppress(FormatError):
        assert codec.encode(codec.decode(Kernel(bytes(data)), "CPU")).data == data


WORDS = st.sampled_from(["tuple", "param", "const", "dtype", "axis", "op", "wide", "float", "ADD", "SINK", "CALL"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.floats() | st.binary(max_size=8) | WORDS,
    st.lists,
    max_leaves=6,
)


@settings(max_examples=1000)
@given(st.integers(0, 2), st.lists(st.integers(0, 999), min_size=2, max_size=4), VALUES)
def test_mutated_structure_is_refused_or_is_a_kernel(which, path, value):
    document = msgpack.unpackb(samples()[which])
    holder = document[1]
    for step in path[:-1]:
        inner = holder[step % len(holder)]
        holder = inner if isinstance(inner, list) and inner else holder
    holder[path[-1] % len(holder)] = value
    with contextlib.suppress(FormatError):
        assert codec.decode(Kernel(msgpack.packb(document)), "CPU").op is Ops.SINK


ONE = ["CONST", "weakint", [], 1]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([2, []], "format 2"),
        ([1, [ONE] * (codec.MAX_NODES + 1)], "past the limit of 20000"),
        ([1, [ONE, *(["NEG", "weakint", [i], None] for i in range(codec.MAX_DEPTH))]], "deeper than the limit"),
        ([1, [["CONST", "weakint", [], b"x" * codec.MAX_BYTES]]], "bytes, past the limit"),
        ([1, [["CUSTOM", "void", [], None]]], "CUSTOM node, which is not allowed"),
        ([1, [["CONST", "weakint", [], "abort()"]]], "unknown kind"),
        ([1, [["CONST", "weakint", [], True]]], "CONST node is malformed"),
        ([1, [["NEG", "weakint", [0], None]]], "malformed"),
        ([1, [ONE]], "canonical"),
    ],
)
def test_a_bad_kernel_is_refused_with_the_cause(document, cause):
    with pytest.raises(FormatError, match=cause):
        codec.decode(Kernel(msgpack.packb(document)), "CPU")


def test_a_variable_name_cannot_carry_code():
    with pytest.raises(FormatError, match="PARAM node is malformed"):
        codec.decode(Kernel(samples()[2].replace(b"length", b"x=f();")), "CPU")


def test_custom_and_hand_optimised_kernels_are_left_alone():
    ast = codec.decode(Kernel(samples()[0]), "CPU")
    assert codec.is_tunable(ast)
    assert not any(map(codec.is_tunable, (with_opts(ast, ()), ast.replace(tag=1), UOp.sink(*ast.src))))
