"""`autotune tune`: submit a workload and serve it with a worker in this process."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from autotune.compiler.device.devices import DeviceName
from autotune.compiler.version import Installation
from autotune.errors import AutotuneError
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.submission import Terms
from autotune.model.workload import Sighting, Workload
from autotune.system.cores import usable_cores
from autotune.tune.measure.measurer import Measurer
from autotune.workloads.capture import WorkloadSource, capture
from autotune.workloads.gguf import GgufFile
from autotune.workloads.models import ModelSpec

if TYPE_CHECKING:
    from autotune.db.connection import Connection
    from autotune.fleet.status import Report

_PROGRESS_EVERY_S = 0.5
_MOST_COMPILED_EARLY = 64


def tune(
    source: WorkloadSource | Workload,
    device: DeviceName | None,
    terms: Terms,
    url: str | None,
    show: Callable[[Report], None],
) -> Report:
    """Tune a workload with a worker in this process.

    A signal cancels the submission. What was found is kept, and the next run starts from it.
    """
    with contextlib.ExitStack() as stack:
        measurer, opened = stack.enter_context(Measurer(device)), []

        def connect() -> None:
            # Half a second of imports, spent while the workload is being captured.
            from autotune.db.connection import Connection
            from autotune.worker import REDIS_RETRY_S

            opened.append(stack.enter_context(Connection(url, REDIS_RETRY_S)))

        workload = capture_for(measurer, source, device, meanwhile=connect)
        return _serve(opened[0], measurer, workload, terms, show)


def stored_kernel(kernel_id: str, url: str | None) -> Workload:
    from autotune.db.connection import Connection
    from autotune.fleet.stored_kernel import workload
    from autotune.store import Store

    with Connection(url) as connection:
        return workload(Store(connection.redis), kernel_id)


def capture_for(
    measurer: Measurer,
    source: WorkloadSource | Workload,
    device: DeviceName | None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Workload:
    """Capture for the measurer's device, and leave the measurer open. Defaults compile as their kernels turn up."""
    runs_kernels = not isinstance(source, ModelSpec | GgufFile | Workload)
    if device is None or (runs_kernels and device.kind != "CPU"):
        info = measurer.open()
        device = device or DeviceName.parse(info.name)
        if runs_kernels and not info.on_host_cores:
            measurer.sandbox.close()  # some drivers let only one process open the GPU, and the program wants it
    sighted: deque[Sighting] = deque(maxlen=_MOST_COMPILED_EARLY)
    its_cores = usable_cores() // 2  # everything waits for the program, so it gets half of the cores
    kept_idle = measurer.pool.size // 2

    async def get() -> Workload:
        return source if isinstance(source, Workload) else await capture(source, device, sighted.append, its_cores)

    async def work() -> Workload:
        capturing = asyncio.create_task(get())
        if (await asyncio.wait([capturing], timeout=0.05))[0]:  # let it start its process first
            capturing.result()
        meanwhile()
        if not measurer.was_opened:
            measurer.open()
        while not (await asyncio.wait([capturing], timeout=0.02))[0]:
            while sighted and measurer.pool.idle > kept_idle:
                seen = sighted.popleft()
                measurer.compile_default(KernelInstance(Kernel(seen.data), seen.flags))
        return capturing.result()

    workload = asyncio.run(work())
    if workload.tinygrad and (its := Installation(*workload.tinygrad)).build != measurer.device.target.tinygrad:
        measurer.use_tinygrad(its)
    measurer.open()
    return workload


def _serve(
    connection: Connection, measurer: Measurer, workload: Workload, terms: Terms, show: Callable[[Report], None]
) -> Report:
    from redis import RedisError

    from autotune.fleet import status
    from autotune.fleet.submissions import Submissions
    from autotune.producer import enqueue
    from autotune.store import Store
    from autotune.worker import Worker

    store, target = Store(connection.redis), measurer.device.target
    submissions, submission_id = Submissions(store), enqueue(store, workload, target.device, terms, target.key)

    def show_progress() -> None:
        with contextlib.suppress(RedisError, AutotuneError):  # the main thread reports these
            show(status.report(store, submissions, submission_id))

    try:
        with _repeating(show_progress):
            Worker(store, measurer).serve(burst=True, only=submission_id)
    finally:
        submissions.require(submission_id)
        submissions.cancel(submission_id)
    return status.report(store, submissions, submission_id)


@contextlib.contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(_PROGRESS_EVERY_S):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(1)
