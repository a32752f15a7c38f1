import asyncio
import sys

import pytest

from autotune.compiler.device.devices import DeviceName
from autotune.workloads.capture import Command, capture
from autotune.workloads.models import ModelSpec
from tests.support import program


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
