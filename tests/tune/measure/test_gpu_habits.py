"""What a GPU needs of the processes that open it. OpenCL on the host's cores stands in for one."""

import contextlib
import os
import sys
from dataclasses import replace
from urllib.error import URLError

import pytest
from tinygrad import GlobalCounters

from autotune.compiler.device import launch
from autotune.compiler.device.devices import DeviceName
from autotune.errors import one_line
from autotune.local import replay
from autotune.model.candidate import BARE
from autotune.model.kernel import WeightBuffers
from autotune.system import tools
from autotune.tune.measure.sandbox import run_limit
from tests.slow_host import SlowToFill
from tests.support import ROOT, instance_of, matmul
from tests.travelling import PLAIN, export, tuned

COUNT_CHILDREN = """
from pathlib import Path
from tinygrad import Tensor
(Tensor.empty(34, 37) @ Tensor.empty(48, 37).T).realize()
children = [pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()]
print(sum(b"child._serve" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children))
"""


def test_the_process_that_checks_a_kernel_has_left_the_gpu_when_the_program_goes_on(cli, measurer_of, tmp_path):
    kernel, record = tuned(measurer_of("CL"), matmul(34, 37, 48), PLAIN)
    unchecked = replace(record, candidates=(record.plain._replace(binary="another"),))
    flags = ["--store", export(tmp_path / "file", (kernel, unchecked))]
    result = cli.run(sys.executable, "-c", COUNT_CHILDREN, flags=flags, env={"DEV": "CL"})
    assert "checking tuned kernels" in result.stderr
    assert (result.stats["hits"], result.stdout) == (1, "0\n")


@pytest.mark.parametrize(("step_bytes", "is_cold"), [(1 << 10, False), (1 << 30, True)])
def test_the_cache_is_emptied_before_weights_that_arrive_cold_are_timed(measurer_of, step_bytes, is_cold):
    instance = replace(instance_of(matmul()), weights=WeightBuffers((1,), step_bytes))
    program, buffers = measurer_of("CL").program(instance, BARE), launch.KernelBuffers("CL", instance)
    for _ in range(2):
        before = GlobalCounters.global_mem
        assert buffers.launch(program, {}) > 0
        assert (GlobalCounters.global_mem - before >= 256 << 20) == is_cold


def test_filling_the_buffers_does_not_count_against_a_run_s_limit(measurer):
    instance = instance_of(matmul())
    with contextlib.closing(SlowToFill(DeviceName.parse("CPU"), {"PYTHONPATH": str(ROOT)})) as sandbox:
        sandbox.run_once(instance, program := measurer.program(instance, BARE), run_limit(0))
        assert sandbox.time(instance, program, run_limit(0)) > 0
        assert sandbox.busy_s > run_limit(0)


def test_the_process_of_a_replay_runs_its_exit_handlers_where_drivers_shut_down(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import atexit; atexit.register(open, {str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    with replay._replayer(replay.Request("unread.pkl")) as call:
        call("__sizeof__")
    assert (tmp_path / "ran").exists()


def test_firmware_that_cannot_be_downloaded_is_named_as_the_cause():
    refused = ExceptionGroup("No interface for AMD:0 is available", [OSError("no kfd"), URLError("no route")])
    assert "firmware from gitlab.com" in tools.explain_device_error("AMD", one_line(refused))
    assert "firmware" not in tools.explain_device_error("AMD", "no kfd")
