import pytest
from tinygrad import Tensor

from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.space import features
from autotune.tune.space.moves import Move
from tests.support import convolution, instance_of


def test_two_sums_in_a_row_look_like_one_of_them_and_not_like_a_nest(measurer):
    x, gate, up = Tensor.empty(1, 128), Tensor.empty(64, 128), Tensor.empty(64, 128)
    one, two = (ScoredSpace(measurer.baseline(instance_of(each))[0]) for each in (x @ up.T, (x @ gate.T) * (x @ up.T)))
    assert sorted(features.side_by_side(two.space.structure), key=min) == [{1}, {2}]
    variant = (Move("UPCAST", 0, 8), Move("UNROLL", 1, 4))
    columns = [features.INDEX[name] for name in ("tile", "trips", "cache_ways", "loads_per_op", "k_reduce")]
    assert two.rows([(*variant, Move("UNROLL", 2, 4))])[0].mean(0)[columns] == pytest.approx(
        one.rows([variant])[0].mean(0)[columns]
    )


def test_a_convolution_s_window_is_one_sum(measurer):
    assert [len(axes) for axes in features.side_by_side(measurer.baseline(instance_of(convolution()))[0])] == [3]
