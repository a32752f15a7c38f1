import asyncio
import sys
from dataclasses import replace

import pytest
from tinygrad import Tensor

from autotune.compiler.device import cold, launch
from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel.capture import of_tensors
from autotune.db import exports
from autotune.model.candidate import BARE, Opt
from autotune.model.kernel import WeightBuffers
from autotune.model.record import Verdict
from autotune.workloads.capture import Command, capture
from autotune.workloads.models import ModelSpec
from tests.support import PROGRAMS, instance_of, matmul, program, record_of


def captured(source, device=None):
    source = source if isinstance(source, ModelSpec) else Command(tuple(source))
    return asyncio.run(capture(source, device and DeviceName.parse(device)))


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_kernels_are_weighted_by_executions_and_beam_does_not_search(mode, monkeypatch, capfd):
    monkeypatch.setenv("BEAM", "2")
    monkeypatch.setenv("BEAM_DEBUG", "1")
    entries = captured(program("layer.py", mode)).entries
    assert [(entry.label, entry.calls) for entry in entries] == [("matmul", 5), ("max", 5)]
    out, err = capfd.readouterr()
    assert (out, "BEAM_SEARCH" in err) == ("", False)


def test_a_symbolic_kernel_carries_the_median_of_its_values():
    [entry] = captured(program("growing.py")).entries
    assert entry.bindings == (("length", 40),)


@pytest.mark.parametrize("device", ["AMD", "NV", "METAL"])
@pytest.mark.slow
def test_a_program_is_captured_for_a_gpu_that_is_not_here_and_still_computes_right(device):
    assert captured(program("layer.py", "jit"), device).entries == captured(program("layer.py")).entries


@pytest.mark.slow
def test_the_device_s_name_decides_the_schedule():
    code = "from tinygrad import Tensor; sum(Tensor([i, 1.0]).realize() for i in range(40)).realize()"
    counts = [len(captured([sys.executable, "-c", code], device).entries) for device in ("AMD", "CPU")]
    assert counts[0] == 1 < counts[1]  # a CPU kernel takes at most 31 buffers


@pytest.mark.slow
def test_a_built_in_model_is_captured_at_full_size_for_an_absent_gpu():
    entries = captured(ModelSpec("bert", batch_size=2, seq_len=64, dtype="float16"), "AMD").entries
    assert ("2x64x768 / 3072", 12) in [(entry.shape, entry.calls) for entry in entries]
    assert {entry.flags for entry in entries} == {(("DEFAULT_FLOAT", "float16"),)}


def test_a_program_that_leaves_without_cleaning_up_is_still_captured():
    code = "import os; from tinygrad import Tensor; (Tensor.empty(8) + 1).realize(); os._exit(0)"
    assert len(captured([sys.executable, "-c", code]).entries) == 1


def test_a_step_s_weights_are_what_it_reads_and_has_not_written():
    x, first, second = Tensor.empty(64), Tensor.empty(32, 64), Tensor.empty(16, 32)
    seen = of_tensors([second @ (first @ x).contiguous()])
    assert [len(each.weights.slots) for each in seen] == [2, 1]
    assert {each.weights.step_bytes for each in seen} == {4 * (64 + 32 * 64 + 16 * 32)}


@pytest.mark.parametrize(("step_bytes", "evicted"), [(1 << 10, []), (1 << 40, [4 * 32 * 64])])
def test_they_are_timed_cold_if_they_do_not_fit_the_cache(measurer, monkeypatch, step_bytes, evicted):
    instance = replace(instance_of(matmul()), weights=WeightBuffers((1,), step_bytes))
    sizes, evict = [], cold.evict
    monkeypatch.setattr(cold, "evict", lambda device, each: (sizes.extend(b.nbytes for b in each), evict(device, each)))
    assert launch.KernelBuffers("CPU", instance).launch(measurer.program(instance, BARE), {}) > 0
    assert sizes == evicted


def test_a_program_is_captured_on_the_records_that_it_has(warm_cli, tmp_path, measurer):
    kernel = instance_of(matmul()).kernel
    record = record_of(kernel.key, measurer.device.target, Verdict.TUNED, (Opt("UPCAST", 0, 2),), 2.0, 1.0)
    exports.write(tmp_path / "store", exports.Export((exports.Item(record),), (kernel,), {}))
    warm_cli("store", "import", "store")
    source = """
from tinygrad import Tensor, codegen
(Tensor.empty(32, 64) @ Tensor.empty(48, 64).T).realize()
open("ran", "w").write(str([each.src[0].arg.applied_opts for each in codegen.to_program_cache.values()]))
"""
    [found] = warm_cli.json("tune", "--budget", "0.1s", "--", sys.executable, "-c", source)["targets"][0]["kernels"]
    assert found["kernel"] == kernel.key and "(Opt(op=OptOps.UPCAST, axis=0, arg=2),)" in (tmp_path / "ran").read_text()


def test_a_program_with_no_records_is_captured_on_instant_kernels(server, cli):
    result = cli("submit", "--json", "--", *program("first_run.py", 131))
    assert '"tiles"' in result.stderr


@pytest.mark.slow
def test_a_kernel_names_its_line_and_whether_it_is_backward():
    source = (PROGRAMS / "training.py").read_text().splitlines()
    first, second, pooling = (f"training.py:{at}" for at, text in enumerate(source, 1) if text.endswith(" layer"))
    lines = {entry.shape: (entry.line, entry.backward) for entry in captured(program("training.py")).entries}
    assert [lines[shape] for shape in ("4x20 / 12", "4x6 / 20")] == [(first, False), (second, False)]
    assert [lines[shape] for shape in ("20x12 / 4", "6x20 / 4")] == [(first, True), (second, True)]
    assert lines["2x3x4x4 / 2x2"] == (pooling, False)


@pytest.mark.slow
def test_code_that_is_in_no_file_has_no_line():
    [entry] = captured(
        [sys.executable, "-c", "from tinygrad import Tensor; Tensor.empty(4, 8).sum(1).realize()"]
    ).entries
    assert (entry.line, entry.backward) == ("", False)
