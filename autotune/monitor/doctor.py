"""What is wrong with this set-up. Each check does the real thing: a query, a compile, a kernel on the device."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.db.connection import Connection
from autotune.errors import AutotuneError
from autotune.fleet import presence
from autotune.model.program import DeviceInfo
from autotune.model.target import Target
from autotune.model.text import show_seconds
from autotune.store import Store
from autotune.system import tools
from autotune.system.child import Child, ChildError
from autotune.tune.measure.measurer import Measurer

_LEAST_REDIS = (6, 2)
_BF16_PROGRAM = "void copy(__bf16 *to, __bf16 *from) { *to = *from; }"
_COMPILE_LIMIT_S = 60.0
_AMD_DRIVER = "/dev/kfd"
_CUDA_HEADERS_HINT = (
    "NVRTC needs CUDA's headers: set CUDA_PATH to a CUDA toolkit, "
    "or pip install nvidia-cuda-runtime-cu12 and set it to that package's nvidia/cuda_runtime folder"
)


@dataclass(frozen=True)
class Diagnosis:
    name: str
    status: str  # ok, warning or failed
    detail: str


class _Warning(AutotuneError):
    pass


def run(url: str | None, device: DeviceName | None) -> list[Diagnosis]:
    on_cpu = device is None or device.kind == "CPU"
    served: list[Target] = []  # by each live worker
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "redis": lambda: _redis(url, served),
        **({"compiler": _compiler} if on_cpu else {}),
        "device": lambda: _device(device, served),
    }
    results = []
    for name, check in checks.items():
        try:
            results.append(Diagnosis(name, "ok", check()))
        except AutotuneError as error:
            results.append(Diagnosis(name, "warning" if isinstance(error, _Warning) else "failed", str(error)))
    return results


def _versions() -> str:
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("redis", "rq", "msgpack"))
    version.require_supported()
    return f"tinygrad {version.build()}, Python {platform.python_version()}, {libraries}"


def _redis(url: str | None, served: list[Target]) -> str:
    with Connection(url) as connection:
        store = Store(connection.redis)
        info = store.redis.info()
        served += presence.live_targets(store).elements()
    found = f"{connection.name}, version {info['redis_version']}"
    if tuple(map(int, str(info["redis_version"]).split(".")[:2])) < _LEAST_REDIS:
        raise AutotuneError(f"{found}, is older than 6.2; {tools.install_hint('redis-server')}")
    if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        raise _Warning(f"{found}, may evict records or leases; set maxmemory-policy to noeviction")
    return f"{found}, {len(served)} live workers"


def _compiler() -> str:
    compiler = tools.require("clang")
    banner = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    if "clang" not in banner:
        raise AutotuneError(
            f"{compiler} is not clang, which tinygrad's CPU device needs; {tools.install_hint('clang')}"
        )
    banner = banner.partition(" (")[0]
    command = [compiler, "-x", "c", "-fsyntax-only", "-"]
    if subprocess.run(command, input=_BF16_PROGRAM, capture_output=True, text=True).returncode:
        raise _Warning(f"{banner} cannot compile bfloat16 kernels; for a newer one, {tools.install_hint('clang')}")
    return banner


def _device(device: DeviceName | None, served: Sequence[Target]) -> str:
    """Compile, check and time a kernel as a worker does, through its compile pool and its sandbox."""
    with Measurer(device, pool_size=1) as measurer:
        try:
            opened = measurer.open()
        except AutotuneError as error:
            raise AutotuneError(f"{error}{_access_hint(device)}") from None
        measurer.check_device(tries=1)
        found = f"{opened.target}; its smallest kernel takes {show_seconds(measurer.floor_s())}"
    require_half(opened)
    if difference := opened.target.unlike_all(served):
        raise _Warning(f"{found}. The fleet's records will not serve it: its workers have {difference}")
    return found


def _access_hint(device: DeviceName | None) -> str:
    if device and device.kind == "AMD" and os.path.exists(_AMD_DRIVER) and not os.access(_AMD_DRIVER, os.W_OK):
        group = os.stat(_AMD_DRIVER).st_gid
        return f"; this user may not open {_AMD_DRIVER}: add it to group {group}, or for Compose set RENDER_GID={group}"
    return ""


def require_half(device: DeviceInfo) -> None:
    """Fail unless a half-precision kernel compiles.

    Otherwise a worker would look healthy and skip every such kernel.
    """
    child = Child(_new_probe, {})
    try:
        child.call("compile_half", device.name, device.renderer, timeout=_COMPILE_LIMIT_S)
    except ChildError as error:
        hint = f"; {_CUDA_HEADERS_HINT}" if device.target.compiler.startswith("NVRTC") else ""
        raise AutotuneError(f"{device.target} cannot compile a half kernel: {error}{hint}") from None
    finally:
        child.kill()


def _new_probe() -> object:
    """In the child, which alone loads tinygrad."""
    from autotune.compiler.codegen.probe import Probe

    return Probe()
