"""Real kernels on the real device, some of them sabotaged in their C source."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np
import psutil
import pytest
from tinygrad import Tensor, dtypes

from autotune.compiler.device.devices import DeviceName
from autotune.model.candidate import BARE, DEFAULT, Opt
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.trial import Outcome, Trial
from autotune.tune.measure import outputs, pool
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.measure.sandbox import Sandbox
from tests.broken_kernels import edited
from tests.programs.quick import made_up_clock
from tests.support import candidate, convolution, eventually, instance_of, matmul, symbolic

TILE, PAIRS = candidate(Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 4)), candidate(Opt("UPCAST", 0, 2))


@pytest.fixture
def sabotage(measurer, monkeypatch):
    """Have TILE's source edited by a regular expression before it is compiled."""

    def install(pattern, replacement):
        honest = measurer.program

        def program(instance, chosen):
            made = honest(instance, chosen)
            return edited(made, pattern, replacement) if chosen == TILE else made

        monkeypatch.setattr(measurer, "program", program)

    return install


def try_one(measurer, instance, chosen):
    _, default, seconds = measurer.baseline(instance)
    return measurer.trial(instance, chosen, [default], default, seconds)


def at_start(code):
    return r"(void r_\w+\(.*\{)", rf"\1 {code}"


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ('for (;;) __asm__ volatile("");', Outcome.TIMED_OUT),
        ("*(volatile int *)8 = 0;", Outcome.CRASHED),
        ("return;", Outcome.WRONG),  # the default's right answer is still in the buffer, and must not pass for it
    ],
)
def test_a_bad_candidate_costs_one_trial(measurer, sabotage, code, outcome):
    sabotage(*at_start(code))
    instance = instance_of(matmul())
    assert try_one(measurer, instance, TILE).outcome is outcome
    assert measurer.judge(instance, TILE, None, 1e-3).outcome is outcome
    assert try_one(measurer, instance, PAIRS).outcome is Outcome.TIMED


def test_a_kernel_that_is_wrong_only_on_negative_values_is_caught_at_promotion(measurer, sabotage):
    sabotage(r"(float val0 = )(.*);", r"\1__builtin_fabsf(\2);")
    instance = instance_of(matmul())
    assert try_one(measurer, instance, TILE).outcome is Outcome.TIMED
    assert measurer.verify(instance, TILE, 1e-3).outcome is Outcome.WRONG


@pytest.mark.quick
def test_a_small_error_is_caught_at_promotion(measurer, sabotage):
    sabotage(r"(float val0 = )(.*);", r"\g<1>1.002f*\2;")
    assert measurer.verify(instance_of(matmul()), TILE, 1e-3).outcome is Outcome.WRONG


@pytest.mark.parametrize("length", [1, 64])
def test_a_symbolic_kernel_is_checked_at_its_bounds(measurer, sabotage, length):
    sabotage(r"(void r_\w+\(.*const int (\w+)\) \{)", rf"\1 if (\2 == {length}) return;")
    instance = instance_of(symbolic())
    assert try_one(measurer, instance, TILE).outcome is Outcome.TIMED
    assert measurer.verify(instance, TILE, 1e-3).outcome is Outcome.WRONG


def in_place():
    total = Tensor.empty(32, 48)
    return total.assign(total * 3 + matmul())


def sharded():
    return (
        Tensor.empty(32, 64).shard(("CPU:0", "CPU:1"), 0).realize()
        @ Tensor.empty(64, 48).shard(("CPU:0", "CPU:1")).realize()
    )


@pytest.mark.parametrize(
    "make",
    [
        convolution,
        symbolic,
        in_place,
        sharded,
        lambda: matmul(dtype=dtypes.half),
        lambda: matmul(dtype=dtypes.bfloat16),
        lambda: matmul(dtype=dtypes.int8),
        lambda: matmul().cast(dtypes.fp8e4m3),
        lambda: matmul() > 19,
        lambda: matmul().log().sqrt(),
        lambda: matmul(dtype=dtypes.int) // Tensor.empty(48, dtype=dtypes.int),
        lambda: Tensor.empty(20, 16)[Tensor.empty(32, dtype=dtypes.int)],
    ],
)
def test_right_kernels_pass(measurer, make):
    instance = instance_of(make())
    assert try_one(measurer, instance, PAIRS).outcome is Outcome.TIMED
    assert measurer.verify(instance, PAIRS, 1e-3) is None


@pytest.mark.quick
def test_illegal_opts_are_an_outcome(measurer):
    trial = try_one(measurer, instance_of(matmul()), candidate(Opt("UPCAST", 0, 5)))
    assert trial.outcome is Outcome.ILLEGAL
    assert "can't divide" in trial.detail


def test_a_compile_past_its_limit_costs_one_trial(measurer, monkeypatch):
    instance = instance_of(convolution())
    measurer.baseline(instance)
    with monkeypatch.context() as patch:
        patch.setattr(pool, "COMPILE_LIMIT_S", 0.0)
        huge = candidate(Opt("UPCAST", 2, 14), Opt("UPCAST", 0, 12), Opt("UNROLL", 0, 8))
        assert try_one(measurer, instance, huge).outcome is Outcome.TIMED_OUT
    assert try_one(measurer, instance, candidate(Opt("UPCAST", 0, 3))).outcome is Outcome.TIMED


def test_a_compile_process_is_replaced_before_it_grows(measurer, monkeypatch):
    def compiling():
        return {child._process.pid for child in list(one._children)}

    monkeypatch.setattr(pool, "_TASKS_PER_PROCESS", 1)
    instance = instance_of(matmul())
    with contextlib.closing(pool.Pool(1)) as one:
        first = eventually(compiling)
        one.use(measurer.device)
        assert one.result(pool.Task("text", instance))
        assert one.result(pool.Task("structure", instance)).axes
        assert not any(map(psutil.pid_exists, first))


@pytest.mark.quick
def test_no_binary_is_measured_twice(measurer):
    instance = instance_of(matmul())
    _, default, seconds = measurer.baseline(instance)
    whole = measurer.program(instance, PAIRS)
    earlier = Trial((Opt("PADTO", 0, 1), *whole.opts), Outcome.TIMED, 123.0, whole.code)
    assert measurer.trial(instance, whole.candidate, [default, earlier], default, seconds).ratio == 123.0


@pytest.mark.parametrize(("share", "wins"), [(0.5, True), (1.0, False), (2.0, False)])
def test_a_finalist_wins_only_if_it_is_faster_and_the_default_never_beats_itself(measurer, monkeypatch, share, wins):
    monkeypatch.setattr(Sandbox, "_call", made_up_clock.timing(Sandbox._call, share))
    instance = instance_of(matmul())
    _, default, seconds = measurer.baseline(instance)
    assert not measurer.judge(instance, default.candidate, None, seconds).won
    result = measurer.judge(instance, BARE, None, seconds)
    assert (result.won, result.ratios) == (wins, pytest.approx((share,)))


def test_a_kernel_too_large_for_memory_is_skipped_with_that_reason(measurer):
    with pytest.raises(Untunable, match="too large for the device's memory"):
        measurer.baseline(instance_of(Tensor.empty(1 << 20, 1 << 20) + 1))


def test_a_malformed_kernel_is_refused(measurer):
    with pytest.raises(Untunable, match="refused by the decoder"):
        measurer.baseline(KernelInstance(Kernel(b"\x92\x01\x90")))


def test_the_workload_s_flags_reach_the_compiler(measurer):
    instance = instance_of(matmul())
    assert measurer.program(instance, DEFAULT).opts
    assert measurer.program(replace(instance, flags=(("NOOPT", 1),)), DEFAULT).opts == ()


def test_locals_and_groups_run_on_opencl(measurer_of):
    measurer = measurer_of("CL")
    assert measurer.open().target.device == "CL"
    instance = instance_of(matmul())
    for chosen in [
        candidate(Opt("LOCAL", 0, 8), Opt("UPCAST", 1, 3)),
        candidate(Opt("GROUPTOP", 0, 16)),
        candidate(Opt("NOLOCALS")),
    ]:
        assert try_one(measurer, instance, chosen).outcome is Outcome.TIMED
    too_wide = candidate(Opt("LOCAL", 0, 128), Opt("LOCAL", 0, 128))  # it compiles, and then the launch is refused
    opened = measurer.sandbox.open()
    assert try_one(measurer, instance_of(matmul(128, 4, 128)), too_wide).outcome is Outcome.ILLEGAL
    assert measurer.sandbox.open() is opened
    assert measurer.verify(instance, candidate(Opt("GROUP", 0, 4)), 1e-3) is None


def test_tensor_cores_are_found_and_verified_on_the_emulator():
    with Measurer(DeviceName.parse("PYTHON::METAL")) as measurer:
        assert "emulated" in measurer.open().target.model
        instance = instance_of(matmul(16, 8, 8))
        structure, _, seconds = measurer.baseline(instance)
        [(opt, _)] = structure.tensor_cores
        assert measurer.verify(instance, candidate(opt, Opt("UPCAST", 0, 2)), seconds) is None


@pytest.mark.parametrize(
    ("output", "reference", "same"),
    [
        ([1.0, np.nan, np.inf], [1.00001, np.nan, np.inf], True),
        ([1.0, 1e-7], [1.0, -1e-7], True),
        ([1.0, np.nan], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, -np.inf], [1.0, np.inf], False),
        ([2.0, -1e38], [1.0, -1e38], False),
        ([100000], [100001], False),
    ],
)
def test_when_outputs_count_as_the_same(output, reference, same):
    assert (outputs.error(np.array(output), np.array(reference)) < 1e-4) == same


def test_on_a_card_the_clock_s_own_time_is_taken_off_and_the_smallest_kernel_is_at_the_floor(measurer, monkeypatch):
    """The CPU stands in for a card whose clock reads 5 us for the smallest kernel."""
    monkeypatch.setattr(measurer, "device", replace(measurer.device, on_host_cores=False))
    monkeypatch.setattr(measurer, "_floor_s", None)
    monkeypatch.setattr(measurer.sandbox, "overhead_s", 0.0)
    readings = [5e-6]
    monkeypatch.setattr(measurer.sandbox, "_call", lambda *_, **__: readings)
    assert measurer.floor_s() == pytest.approx(2.25e-6)
    readings[:] = 5e-6, 6e-6, 104e-6
    assert measurer.sandbox.times(None, [], 1.0) == pytest.approx([1e-6, 2e-6, 100e-6])


def test_a_busy_moment_does_not_raise_the_cpu_s_floor(measurer, monkeypatch):
    monkeypatch.setattr(measurer, "_floor_s", None)
    clock = iter([40e-6, 30e-6, 2e-6, 50e-6, 20e-6])
    monkeypatch.setattr(measurer.sandbox, "time", lambda *_: next(clock))
    assert measurer.floor_s() == 2e-6


def test_cold_caches_do_not_make_a_candidate_look_faster_than_its_equal(measurer, monkeypatch):
    instance = instance_of(matmul())
    _, default, _ = measurer.baseline(instance)
    clock = itertools.chain([1.2e-3, 0.7e-3], itertools.repeat(0.6e-3))
    monkeypatch.setattr(measurer.sandbox, "times", lambda _, programs, *__: [next(clock) for _ in programs])
    assert measurer.trial(instance, TILE, [default], default, 0.6e-3).ratio == 1
