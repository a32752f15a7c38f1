"""A tuned JIT's CPU kernels are launched from C, and must behave as if tinygrad had launched them."""

import numpy as np
import pytest
from tinygrad import Context, GlobalCounters, Tensor, TinyJit, Variable
from tinygrad.runtime.ops_cpu import CPUProgram

import autotune
from autotune.db import exports
from autotune.model.candidate import Opt
from autotune.model.record import Verdict
from tests.support import instance_of, record_of

pytestmark = pytest.mark.quick
WEIGHTS = np.random.default_rng(0).integers(-3, 4, (48, 64)).astype("float32")


@pytest.fixture
def launches(tmp_path, measurer, monkeypatch):
    """A record for the layer, and a list of what Python launches."""
    kernel = instance_of(Tensor.empty(48, 64) @ Tensor.empty(64)).kernel
    opts = Opt("UPCAST", 0, 4), Opt("THREAD", 0, 2)
    record = record_of(kernel.key, measurer.device.target, Verdict.TUNED, opts, 2.0, 1.0)
    exports.write(tmp_path / "store", exports.Export((exports.Item(record),), (kernel,), {}))
    made, launch = [], CPUProgram.__call__
    monkeypatch.setattr(CPUProgram, "__call__", lambda *args, **options: (made.append(1), launch(*args, **options))[1])
    autotune.enable(store=tmp_path / "store")
    yield made
    autotune.disable()


def step_of(weights):
    def step(x, count):
        hidden = (weights @ x).contiguous().to("CPU:1").to("CPU")
        return hidden[:count].sum().realize()

    jit, calls = TinyJit(step), iter(range(1, 48))

    def check(count=None):
        count = count or next(calls)
        x = np.arange(64, dtype="float32") - count
        assert jit(Tensor(x).realize(), Variable("count", 1, 48).bind(count)).item() == (WEIGHTS @ x)[:count].sum()

    return jit, check


def test_new_inputs_variables_copies_and_freed_buffers_are_followed(launches):
    jit, check = step_of(Tensor(WEIGHTS).realize())
    check(), launches.clear()
    for _ in range(3):
        check()
    jit.captured.free_intermediates()
    held = [Tensor(np.ones(48, "float32")).realize() for _ in range(8)]  # these take the freed memory
    check()
    assert not launches and all(each.tolist() == [1] * 48 for each in held)


def test_tinygrad_s_counters_and_its_own_timing_still_work(launches, capsys):
    _, check = step_of(Tensor(WEIGHTS).realize())
    check(), check()
    counts = []
    for level in (0, 2):
        launches.clear(), GlobalCounters.reset()
        with Context(DEBUG=level):
            check(7)
        counts.append((GlobalCounters.kernel_count, GlobalCounters.global_ops, GlobalCounters.global_mem))
        assert len(launches) == (3 if level else 0)
    assert counts[0] == counts[1] and "*** CPU" in capsys.readouterr().out
