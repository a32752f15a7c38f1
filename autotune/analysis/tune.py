"""`autotune tune`: submit a workload and serve it with a worker in this process."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from redis import RedisError

from autotune.compiler.devices import DeviceName
from autotune.fleet import status
from autotune.fleet.connection import Connection
from autotune.fleet.status import Report
from autotune.fleet.submissions import Submissions
from autotune.measure.lab import Lab
from autotune.producer import enqueue
from autotune.store import Store
from autotune.types import Terms, Workload
from autotune.worker import REDIS_RETRY_S, Worker
from autotune.workloads.capture import Source, capture
from autotune.workloads.models import ModelSpec

_PROGRESS_EVERY_S = 0.5


def tune(
    source: Source | Workload,
    device: DeviceName | None,
    terms: Terms,
    url: str | None,
    show: Callable[[Report], None],
) -> Report:
    """A signal ends it early as a cancelled submission. What was found is kept, and the next run starts from it."""
    with Connection(url, REDIS_RETRY_S) as connection, Lab(device) as lab:
        workload = source if isinstance(source, Workload) else capture_for(lab, source, device)
        store, target = Store(connection.redis), lab.open().target
        submissions = Submissions(store)
        submission_id = enqueue(store, workload, target.device, terms, target.key)

        def report() -> Report:
            return status.report(store, submissions, submission_id)

        try:
            with _repeating(lambda: show(report())):
                Worker(store, lab).serve(burst=True, only=submission_id)
        finally:
            submissions.cancel(submission_id)
        return report()


def capture_for(lab: Lab, source: Source, device: DeviceName | None) -> Workload:
    """Capture for the lab's device, and leave the lab open."""
    runs_kernels = not isinstance(source, ModelSpec)
    if device is None or runs_kernels:
        info = lab.open()
        device = device or DeviceName.parse(info.name)
        if runs_kernels and not info.on_host_cores:
            lab.sandbox.close()  # some drivers let only one process open the card, and the program wants it
    workload = asyncio.run(capture(source, device))
    lab.open()
    return workload


@contextlib.contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(_PROGRESS_EVERY_S):
            with contextlib.suppress(RedisError):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(1)
