"""Which kernels become a group, and that a group's bytes are taken as warily as any kernel's."""

import contextlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tinygrad import Tensor

from autotune.compiler.kernel import capture, codec, grouping, groups, layers
from autotune.errors import FormatError
from autotune.model.kernel import Kernel
from tests.support import instance_of, workload_of


def operands(tokens=64):
    return [Tensor.empty(2, tokens, 32) for _ in range(3)]


def attention(tokens=64):
    return Tensor.scaled_dot_product_attention(*operands(tokens))


def has_a_group(*tensors):
    return any(seen.members for seen in capture.of_tensors(tensors))


def test_attention_is_one_kernel_with_a_key_and_a_layer():
    [seen] = capture.of_tensors([attention()])
    assert (seen.label, seen.shape) == ("attention", "2x64x32 / 64")
    assert codec.encode(codec.decode(Kernel(seen.data), "CPU")).data == seen.data
    ours, longer = (layers.layer_of(instance_of(attention(tokens)).kernel) for tokens in (64, 96))
    assert ours.key == longer.key and ours.sizes != longer.sizes


def test_a_workload_holds_it_both_ways():
    workload = workload_of(attention())
    grouped, apart = workload.for_tuning(True), workload.for_tuning(False)
    assert [entry.label for entry in grouped.entries] == ["attention"]
    assert [entry.label for entry in apart.entries] == ["matmul", "max", "sum+exp", "matmul+exp"]
    for each in (grouped, apart):
        assert {kernel.key for kernel in each.kernels} == {entry.kernel for entry in each.entries}


def test_an_intermediate_that_is_kept_or_read_elsewhere_is_still_written():
    query, key, value = operands()
    scores = query @ key.transpose(1, 2)
    result = scores.softmax(-1) @ value
    assert has_a_group(result)
    assert not has_a_group(result, scores)
    assert not has_a_group(result, scores.sum(1))
    assert not has_a_group(result, *result.square().sum().gradient(query, value))


@pytest.mark.parametrize(
    "weights",
    [
        lambda scores: scores.softmax(1),
        lambda scores: scores.log_softmax(-1),
        lambda scores: scores.softmax(-1).square(),
        lambda scores: scores.softmax(-1) * Tensor.empty(*scores.shape),
        lambda scores: (scores - scores.max(-1, keepdim=True)).exp() / scores.exp().sum(-1, keepdim=True),
        lambda scores: (scores - scores[..., :32].max(-1, keepdim=True)).exp().div(scores.sum(-1, keepdim=True)),
        lambda scores: scores.softmax(-1).flip(-1),
    ],
)
def test_what_only_looks_like_attention_is_left_alone(weights):
    query, key, value = operands()
    assert not has_a_group(weights(query @ key.transpose(1, 2)) @ value)


def test_members_do_not_wait_past_a_write_to_what_they_read():
    linear, _ = capture.schedule_of([attention()])
    first, *rest = linear.src
    [fill] = capture.schedule_of([Tensor.empty(2, 64, 32) + 1])[0].src
    for target, is_grouped in ((fill.src[1], True), (first.src[2], False)):
        step = linear.replace(src=(first, fill.replace(src=(fill.src[0], target, *fill.src[2:])), *rest))
        calls = grouping.merged(step, {rest[-1].src[1]}, lambda device: True).src
        assert any(groups.is_group(call.src[0]) for call in calls) == is_grouped


@settings(max_examples=40)
@given(st.integers(0, 3), st.lists(st.integers(-5, 5) | st.booleans() | st.none(), max_size=5), st.integers(0, 3))
def test_members_that_are_wired_wrongly_are_refused_or_make_another_group(member, slots, stand_in):
    version, name, members = msgpack.unpackb(instance_of(attention()).kernel.data)
    members[member] = [members[stand_in][0], slots or members[member][1]]
    data = msgpack.packb([version, name, members])
    with contextlib.suppress(FormatError):
        assert codec.encode(codec.decode(Kernel(data), "CPU")).data == data
