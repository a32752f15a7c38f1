"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """By its affinity and its cgroups' quotas. A part of a core is left out: a throttled thread holds up the rest."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and version 1
            with contextlib.suppress(OSError, ValueError):  # no limit is written as "max" or -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota // period


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Its own and those above. In a container, its own is often mounted as the top one."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))
