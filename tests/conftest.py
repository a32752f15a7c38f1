"""Every test gets its own home, and real Redis servers on request. Nothing touches the user's caches."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.programs.quick import made_up_clock, quick_start

_SCRATCH = tempfile.TemporaryDirectory(prefix="autotune-tests-")
# Without bytecode files, each of the hundreds of processes that the tests start would compile the package again.
for _name in ("AUTOTUNE_REDIS_URL", "BEAM", "JITBEAM", "CC", "DEBUG", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)
os.environ |= {"DEV": "CPU", "CACHEDB": f"{_SCRATCH.name}/cache.db", "TMPDIR": _SCRATCH.name, "PARALLEL": "0"}
os.environ["AUTOTUNE_HOME"] = f"{_SCRATCH.name}/home"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its other threads spin, on cores that the tests need
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
tempfile.tempdir = None
os.environ["PYTHONPATH"] = str(Path(quick_start.__file__).parent)
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share the folders of the process that starts them
    os.environ[quick_start.FOLDER_VARIABLE] = tempfile.mkdtemp()
    os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp()
quick_start.install()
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

from tinygrad import Context, helpers  # noqa: E402 - tinygrad reads the settings above at import

from tests.in_process import CommandsInProcess  # noqa: E402
from tests.support import Commands, RedisServer, importing_from  # noqa: E402

helpers.db_connection()  # only the thread that opens it may use it, and some tests run a worker in another
_SLOW_FIXTURES = {"cli", "measurer_of", "fuzz"}  # they start processes that load tinygrad, or that tune


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests, and so every worker and search")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    """The `slow` or `quick` mark that is nearest to a test decides. With neither, its fixtures do."""
    mark = next((mark.name for mark in item.iter_markers() if mark.name in ("slow", "quick")), None)
    return mark == "quick" if mark else _SLOW_FIXTURES.isdisjoint(item.fixturenames)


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


@pytest.fixture
def fuzz(monkeypatch):
    """tests.fuzz.opts, which makes its ROOT the whole PYTHONPATH of its processes. They get the quick start too."""
    from tests.fuzz import opts

    monkeypatch.setattr(opts, "ROOT", importing_from(opts.ROOT)["PYTHONPATH"])
    return opts.fuzz


@pytest.fixture
def candidates_win(monkeypatch):
    """Every right candidate is timed at half of the default's time, here and in the commands that the test starts."""
    from autotune.tune.measure.sandbox import Sandbox

    monkeypatch.setenv(made_up_clock.VARIABLE, "0.5")
    monkeypatch.setattr(Sandbox, "_call", made_up_clock.timing(Sandbox._call, 0.5))


@pytest.fixture(scope="module")
def no_opts():
    """For tests that need a kernel's result and not its speed: without opts, tinygrad lowers it far sooner."""
    with Context(NOOPT=1):
        yield


@pytest.fixture(scope="session")
def measurer_of():
    """Gives a device's one measurer, which stays open for later tests."""
    from autotune.compiler.device.devices import DeviceName
    from autotune.tune.measure.measurer import Measurer

    start, close, started = Measurer.__init__, Measurer.__exit__, {}  # `shared_measurers` replaces both methods

    def opened(device):
        if device not in started:
            started[device] = Measurer.__new__(Measurer)
            start(started[device], DeviceName.parse(device))
            # Kernels at the floor are not searched, and the tests' smallest are so near it that timing would decide.
            started[device]._floor_s = 0.0
        started[device].open()
        return started[device]

    yield opened
    for each in started.values():
        close(each)


@pytest.fixture(scope="session")
def measurer(measurer_of):
    return measurer_of("CPU")


@pytest.fixture
def shared_measurers(measurer, measurer_of, monkeypatch):
    """Whatever makes a Measurer in this process gets the processes of the device's open one."""

    def share(self, device, pool_size=0):
        self.__dict__ = vars(measurer_of(device.kind if device else os.environ["DEV"]))

    monkeypatch.setattr(type(measurer), "__init__", share)
    monkeypatch.setattr(type(measurer), "__exit__", lambda *_: None)


@pytest.fixture
def warm_cli(tmp_path, shared_measurers):
    """Like `cli`, but a command runs in this process, on a device that is already open."""
    with CommandsInProcess(tmp_path) as commands:
        yield commands
