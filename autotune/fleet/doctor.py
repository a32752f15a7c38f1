"""What is wrong with this set-up. Each check does the real thing: a query, a compile, a kernel on the device."""

from __future__ import annotations

import importlib.metadata
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from autotune import tools
from autotune.compiler import version
from autotune.compiler.devices import DeviceName
from autotune.errors import AutotuneError
from autotune.fleet import presence
from autotune.fleet.connection import Connection
from autotune.measure.child import ChildError
from autotune.measure.sandbox import Sandbox
from autotune.store import Store

_LEAST_REDIS = (6, 2)
_BF16_PROGRAM = "void copy(__bf16 *to, __bf16 *from) { *to = *from; }"


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # ok, warning or failed
    detail: str


class _Warning(AutotuneError):
    pass


def run(url: str | None, device: DeviceName | None) -> list[Check]:
    on_cpu = device is None or device.kind == "CPU"
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "redis": lambda: _redis(url),
        **({"compiler": _compiler} if on_cpu else {}),
        "device": lambda: _device(device),
    }
    results = []
    for name, check in checks.items():
        try:
            results.append(Check(name, "ok", check()))
        except AutotuneError as error:
            results.append(Check(name, "warning" if isinstance(error, _Warning) else "failed", str(error)))
    return results


def _versions() -> str:
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("redis", "rq", "msgpack"))
    return f"tinygrad {version.build()}, Python {platform.python_version()}, {libraries}"


def _redis(url: str | None) -> str:
    with Connection(url) as connection:
        store = Store(connection.redis)
        info, workers = store.redis.info(), presence.live_targets(store).total()
    found = f"{connection.name}, version {info['redis_version']}"
    if tuple(map(int, str(info["redis_version"]).split(".")[:2])) < _LEAST_REDIS:
        raise AutotuneError(f"{found}, is older than 6.2; {tools.install_hint('redis-server')}")
    if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        raise _Warning(f"{found}, may evict records or leases; set maxmemory-policy to noeviction")
    return f"{found}, {workers} live workers"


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


def _device(device: DeviceName | None) -> str:
    sandbox = Sandbox(device)
    try:
        target = sandbox.open().target
        sandbox.self_test()
    except ChildError as error:
        raise AutotuneError(f"{target} opens but cannot run a kernel: {error}") from None
    finally:
        sandbox.close()
    return str(target)
