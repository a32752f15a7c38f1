from tinygrad import Tensor, Variable

from autotune.compiler.kernel import codec, variables
from tests.support import instance_of


def test_a_position_and_a_length_do_not_both_reach_the_end_of_a_cache():
    start, length = Variable("start", 0, 99).bind(3), Variable("length", 1, 8).bind(2)
    read = Tensor.empty(100).shrink(((0, start + length),)).sum()
    assert variables.bounds(codec.decode(instance_of(read).kernel, "CPU")) == {"start": (0, 92), "length": (1, 8)}
