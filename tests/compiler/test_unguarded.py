"""Code that runs without autotune's hook must be as right as what the hook serves."""

import json
import os
import subprocess
import sys

import pytest
from tinygrad import Device, Tensor, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.uop import Ops

from autotune.compiler.codegen import build, unguarded
from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel import codec
from autotune.db import exports
from autotune.model.candidate import BARE, DEFAULT, Opt
from autotune.model.record import Verdict
from autotune.tune.measure.sandbox import Sandbox
from tests.support import instance_of, record_of

E = Tensor.empty
WIDE_LOADS, LOOPS_OVER_A_WINDOW = (Opt("UNROLL", 0, 4),), (Opt("UPCAST", 0, 2),)
# tinygrad's LLVM code needs aligned vectors, as a GPU's does. Unoptimised, its default does not.
LIKE_A_GPU = {"DEV": "CPU:LLVM", "LLVMOPT": "0", "NOOPT": "1"}
SAVE = """
import pickle, sys, numpy as np
from tinygrad import Tensor, TinyJit
step = TinyJit(lambda x: x.sum(1).realize())
for _ in range(2):
    step(Tensor(np.ones((251, 512), "f")).realize())
open(sys.argv[1], "wb").write(pickle.dumps(step))
"""
RUN_ON_A_VIEW = """
import itertools, pickle, sys, numpy as np
from tinygrad import Tensor, UOp, dtypes
UOp.unique_num = itertools.count(1 << 20)
step, flat = pickle.load(open(sys.argv[1], "rb")), np.ones(252 * 512, "f")
print(step(Tensor.from_blob(flat[1:].ctypes.data, (251, 512), dtype=dtypes.float)).numpy().sum())
"""


def ast_of(tensor):
    return codec.decode(instance_of(tensor).kernel, "CPU")


def exported(path, target, *pairs):
    kernels = [instance_of(tensor).kernel for tensor, _ in pairs]
    records = (record_of(each.key, target, Verdict.TUNED, opts, 2.0, 1.0) for each, (_, opts) in zip(kernels, pairs))
    exports.write(path, exports.Export(tuple(map(exports.Item, records)), tuple(kernels), {}))
    return path


def pooling():
    return E(6, 1, 23, 23).max_pool2d(3, stride=1, padding=1)


def test_opts_are_unsafe_only_where_they_assume_more_than_the_default(monkeypatch):
    def fault(tensor, opts):
        return unguarded.why_unsafe(ast_of(tensor), opts, Device["CPU"].renderer)

    assert fault(pooling(), LOOPS_OVER_A_WINDOW) == unguarded.EXTREMES
    assert fault(E(64, 64) @ E(64, 64), (Opt("UPCAST", 1, 16), Opt("UNROLL", 0, 4))) == ""
    reads_columns = E(64, 16, 8).sum(0).T.contiguous(), (Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 4))
    assert fault(*reads_columns) == unguarded.ALIGNMENT
    monkeypatch.setenv("ALIGNED", "0")
    assert fault(*reads_columns) == ""


def test_stock_beam_keeps_a_window_of_nans_after_an_export(warm_cli, cli, server, measurer, tmp_path):
    safe = E(64, 64) @ E(64, 64), (Opt("UPCAST", 1, 16),)
    warm_cli(
        "store", "import", exported(tmp_path / "in", measurer.device.target, (pooling(), LOOPS_OVER_A_WINDOW), safe)
    )
    env = {"CACHEDB": str(tmp_path / "cache.db")}
    result = cli("store", "export", "--tinygrad-cache", "--json", env=env)
    assert json.loads(result.stdout)[0]["records"] == 1 and "left out 1 records" in result.stderr
    program = """
import numpy as np
from tinygrad import Tensor
print(np.isnan(Tensor(np.full((6, 1, 23, 23), np.nan, "f")).max_pool2d(3, stride=1, padding=1).numpy()).sum())
"""
    stock = os.environ | env | {"BEAM": "2", "BEAM_DEBUG": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=stock, text=True).split() == [str(6 * 22 * 22)]


def test_a_saved_jit_takes_a_misaligned_input_where_the_default_does(warm_cli, cli, server, tmp_path):
    sandbox = Sandbox(DeviceName.parse("CPU:LLVM"), LIKE_A_GPU)
    target = sandbox.open().target.with_flags((("NOOPT", 1),))
    sandbox.close()
    warm_cli("store", "import", exported(tmp_path / "in", target, (E(251, 512).sum(1), WIDE_LOADS)))
    saved, replayed = tmp_path / "saved", tmp_path / "replayed"
    assert "out of a saved JIT" in cli.run(sys.executable, "-c", SAVE, saved, env=LIKE_A_GPU).stderr
    assert "Left 1 tuned kernels out" in cli("replay", saved, "-o", replayed, env=LIKE_A_GPU).stdout
    for path in (saved, replayed):
        printed = subprocess.check_output([sys.executable, "-c", RUN_ON_A_VIEW, path], env=os.environ | LIKE_A_GPU)
        assert float(printed) == 251 * 512


@pytest.mark.parametrize(("rows", "is_rounded"), [(16, False), (1, True)])
def test_float16_products_overflow_no_sooner_than_the_default_s(rows, is_rounded):
    """The default keeps them whole only where it uses tensor cores, which need several rows."""
    kernel = ast_of(E(rows, 32, dtype=dtypes.half) @ E(32, 16, dtype=dtypes.half))
    for candidate in (DEFAULT, BARE):
        nodes = build.build_and_render(kernel, candidate, CUDARenderer(Target("CUDA", arch="sm_80"))).src[1].src
        assert any(node.op is Ops.MUL and node.dtype == dtypes.half for node in nodes) == is_rounded
