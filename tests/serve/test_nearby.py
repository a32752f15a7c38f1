"""Records of the same layer at another size."""

import json
from dataclasses import replace

import pytest
from tinygrad import Device, Tensor

from autotune.compiler.codegen.refit import refit
from autotune.compiler.kernel import codec
from autotune.compiler.kernel.layers import layer_of, with_layer
from autotune.model.candidate import Opt
from autotune.model.record import CHECK_VERSION, Verdict
from tests.support import instance_of, matmul, program, record_of

TILE = Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 16)


def layer(rows):
    return instance_of(matmul(rows, 64, 96).relu()).kernel


def test_a_layer_keeps_its_key_at_other_sizes_and_other_layers_have_other_keys():
    def softmax(length):
        return instance_of(Tensor.empty(4, length, length).softmax()).kernel

    assert layer_of(layer(32)) == layer_of(layer(33))._replace(sizes=layer_of(layer(32)).sizes)
    assert sorted(layer_of(layer(33)).sizes) == [33, 64, 96]
    assert layer_of(softmax(20)).key == layer_of(softmax(31)).key
    others = matmul(32, 64, 96), matmul(32, 64, 96).tanh(), (Tensor.empty(32, 64) @ Tensor.empty(64, 96)).relu()
    assert len({layer_of(layer(32)).key, *(layer_of(instance_of(each).kernel).key for each in others)}) == 4


@pytest.mark.parametrize(
    ("opts", "rows", "expected"),
    [
        (TILE, 48, TILE),
        (TILE, 33, (Opt("UPCAST", 0, 3), TILE[1])),
        (TILE, 31, TILE[1:]),
        ((Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 2)), 31, None),
        ((Opt("PADTO", 0, 64), *TILE), 48, TILE),
        ((Opt("PADTO", 0, 64), *TILE), 31, TILE[1:]),
    ],
)
def test_a_tile_is_refitted_only_where_it_fits(opts, rows, expected):
    theirs, ours = (codec.decode(layer(each), "CPU") for each in (32, rows))
    assert refit(opts, theirs, ours, Device["CPU"].renderer) == expected


def test_nearby_is_off_by_default_counted_apart_and_still_submitted(store, measurer, cli):
    kernel = layer(32)
    store.put_kernels([kernel])
    record = record_of(kernel.key, measurer.device.target, Verdict.TUNED, TILE, 2.0, 1.0, check=CHECK_VERSION)
    assert store.replace_record(with_layer(record, kernel), b"")
    assert cli.run(*program("sized.py", 33)).stats["nearby"] == 0

    result = cli.run(*program("sized.py", 32, 33, 500), flags=["--nearby", "--submit-misses"])
    assert [["UPCAST", 0, 3], ["UPCAST", 1, 16]] in json.loads(result.stdout)["opts"]
    assert [result.stats[name] for name in ("hits", "misses", "nearby", "errors")] == [1, 2, 1, 0]
    assert "refitted 1 from other sizes" in result.stderr
    assert "submitted 2 for tuning" in result.stderr

    closer = layer(36)  # where the default won, no tile from further away is borrowed
    store.put_kernels([closer])
    assert store.replace_record(with_layer(replace(record, kernel=closer.key, verdict=Verdict.DEFAULT), closer), b"")
    assert cli.run(*program("sized.py", 40), flags=["--nearby"]).stats["nearby"] == 0
