"""Every test gets its own home, and real Redis servers on request. Nothing touches the user's caches."""

import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_SCRATCH = tempfile.TemporaryDirectory(prefix="autotune-tests-")
# Without bytecode files, each of the hundreds of processes that the tests start would compile the package again.
for _name in ("AUTOTUNE_REDIS_URL", "BEAM", "JITBEAM", "CC", "DEBUG", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)
os.environ |= {"DEV": "CPU", "CACHEDB": f"{_SCRATCH.name}/cache.db", "TMPDIR": _SCRATCH.name, "PARALLEL": "0"}
os.environ |= {"AUTOTUNE_HOME": f"{_SCRATCH.name}/home", "POCL_CACHE_DIR": f"{_SCRATCH.name}/pocl"}
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its other threads spin, on cores that the tests need
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
tempfile.tempdir = None
gc.set_threshold(50_000)  # tinygrad makes millions of short-lived nodes
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and so would children
if (_POCL := Path(sys.prefix, "tools", "pocl")).is_dir():
    os.environ |= {"OPENCL_PATH": f"{_POCL}/lib/libOpenCL.so.1", "OCL_ICD_VENDORS": f"{_POCL}/etc/OpenCL/vendors"}

for _name, _pattern in (
    ("LLVM_PATH", "tools/llvm/lib/libLLVM.so.*"),
    ("NVRTC_PATH", "lib/*/*/nvidia/*/lib/libnvrtc.so.*"),
):
    for _library in Path(sys.prefix).glob(_pattern):
        os.environ.setdefault(_name, str(_library))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

from tinygrad import Context  # noqa: E402 - tinygrad reads the settings above at import

from tests.support import Commands, RedisServer  # noqa: E402


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with RedisServer(tmp_path / "server") as running:
        monkeypatch.setenv("AUTOTUNE_REDIS_URL", running.url)
        yield running


@pytest.fixture
def store(server):
    from autotune.store import Store

    return Store(server.client)


@pytest.fixture
def cli(tmp_path):
    with Commands(tmp_path) as commands:
        yield commands


@pytest.fixture(scope="module")
def no_opts():
    """For tests that need a kernel's result and not its speed: without opts, tinygrad lowers it far sooner."""
    with Context(NOOPT=1):
        yield


@pytest.fixture(scope="session")
def measurer():
    from autotune.compiler.device.devices import DeviceName
    from autotune.measure.measurer import Measurer

    with Measurer(DeviceName.parse("CPU")) as opened:
        opened.open()
        yield opened
