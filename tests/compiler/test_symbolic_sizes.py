import contextlib
import weakref

import pytest
from tinygrad import Tensor, Variable
from tinygrad.uop import ops

from autotune.compiler.runtime import symbolic_sizes


@pytest.fixture
def remembering():
    with contextlib.ExitStack() as undo:
        symbolic_sizes.remember(undo)
        yield


@pytest.mark.parametrize("value", [3, 5])
def test_a_size_is_simplified_once_and_to_the_same(remembering, monkeypatch, value):
    length = Variable("length", 1, 8).bind(value)
    size = (length * 6 + 3) // 3 - 1
    first = size.simplify()
    assert first is size.simplify(tracked=True) is not size
    assert Tensor.ones(8)[:length].contiguous().sum().item() == value
    monkeypatch.delattr(ops, "graph_rewrite")
    assert size.simplify() is first


def test_no_buffer_is_kept_alive(remembering):
    flags = Tensor([True, False]).realize()
    (flags.uop & flags.uop).simplify()
    buffer = weakref.ref(flags.uop.buffer)
    del flags
    assert buffer() is None
