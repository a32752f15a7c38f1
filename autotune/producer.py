"""The asyncio producer: submit a workload, follow it, cancel it. Nothing here blocks the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import redis

from autotune import settings
from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.db import clients, workload_names
from autotune.db.connection import Connection
from autotune.errors import AutotuneError, UsageError
from autotune.fleet import presence, status
from autotune.fleet.planner import Planner
from autotune.fleet.status import Report
from autotune.fleet.submissions import Submissions
from autotune.model.submission import Search, Terms
from autotune.model.target import Target
from autotune.model.workload import Workload
from autotune.store import Store
from autotune.system.processes import TINYGRAD_VARIABLE
from autotune.tune.measure.sandbox import Sandbox
from autotune.workloads.capture import WorkloadSource, capture
from autotune.workloads.models import ModelSpec

if TYPE_CHECKING:
    from tinygrad import Tensor

T = TypeVar("T")
_RETRY_S = 10.0


@dataclass(frozen=True)
class Event:
    kind: str  # submitted, joined, record, skipped, finished or cancelled
    target: str
    kernel: str


def enqueue(store: Store, workload: Workload, device: str | None, terms: Terms, target: str | None = None) -> str:
    """Submit, and queue the first slices for each target that has a worker."""
    submissions = Submissions(store)
    submission, joined = submissions.add(workload, device, terms, target)
    for hardware in joined:
        Planner(store, submissions, hardware).plan(may_finish=False)
    return submission.id


def _about_the_build(store: Store, workload: Workload, device: str | None) -> str:
    """What to tell the user if no live worker has the tinygrad that the workload was captured with."""
    folder, build = workload.tinygrad
    theirs = {target.tinygrad for target in presence.live_targets(store) if device in (None, target.device)}
    if any(version.same_generator(build, each) for each in theirs or [version.build()]):
        return ""
    others = f"; theirs is {', '.join(sorted(theirs))}, whose records serve it only where the code is the same"
    return (
        f"no live worker has this program's tinygrad build, {build}{others if theirs else ''}; "
        f"start one with: {TINYGRAD_VARIABLE}={shlex.quote(folder)} autotune worker"
    )


def _this_cpu() -> Target | None:
    """None on a machine that cannot run kernels, which may still submit them."""
    with contextlib.closing(Sandbox(DeviceName.parse("CPU"))) as sandbox, contextlib.suppress(AutotuneError):
        return sandbox.open().target
    return None


def _read_checkpoint(path: Path) -> bytes:
    from autotune.tune.search import policy

    try:
        return policy.read_file(path)
    except OSError as error:
        raise UsageError(f"cannot read the checkpoint {path}: {error.strerror}") from None


class Producer:
    """`async with Producer(url) as producer`. With no URL it uses AUTOTUNE_REDIS_URL, or the embedded Redis."""

    def __init__(self, url: str | None = None) -> None:
        self._url = settings.redis_url(url)
        self._connection: Connection | None = None

    async def __aenter__(self) -> Self:
        self._connection = connection = await asyncio.to_thread(Connection, self._url, _RETRY_S)
        self._store = Store(connection.redis)
        self._submissions = Submissions(self._store)
        self._stream: Any = await asyncio.to_thread(connection.asyncio_client)
        return self

    async def __aexit__(self, *_: object) -> None:
        connection, self._connection = self._open(), None
        await self._stream.aclose()
        await asyncio.to_thread(connection.close)

    async def submit(
        self,
        tensors: Tensor | Iterable[Tensor],
        *,
        device: str | None = None,
        strategy: str = "guided",
        budget: str | float | None = None,
        beam_width: int = 2,
        rollouts: int = 200,
        seed: int = 0,
        force: bool = False,
        priority: int = 1,
        checkpoint: str | os.PathLike[str] | None = None,
        opts_only: bool = False,
        name: str | None = None,
    ) -> Ticket:
        """Submit the kernels that these unrealized tensors need. The tensors are left as they were."""
        budget_s = None if budget is None else settings.seconds(budget)
        policy = b"" if checkpoint is None else await asyncio.to_thread(_read_checkpoint, Path(checkpoint))
        terms = Terms(
            Search(strategy, beam_width, rollouts, seed, opts_only=bool(opts_only)), budget_s, force, priority, policy
        )
        many = isinstance(tensors, Iterable) and not hasattr(tensors, "shape")
        listed: list[Any] = list(tensors) if many else [tensors]  # type: ignore[arg-type]
        return await self._submit(listed, device, terms, None if name is None else workload_names.checked(name))

    async def follow(self, submission_id: str) -> Ticket:
        """A submission made earlier, or on another machine."""
        await self._call(lambda: self._submissions.get(submission_id))
        return Ticket(self, submission_id)

    async def _submit(
        self, source: WorkloadSource | list[Tensor], device: str | None, terms: Terms, workload_name: str | None = None
    ) -> Ticket:
        self._open()
        name = None if device is None else await asyncio.to_thread(DeviceName.parse, device)
        kind = name.kind if name else None
        if isinstance(source, ModelSpec) and kind in (None, "CPU"):  # capturing it opens no device
            workload, origin = await asyncio.gather(capture(source, name), asyncio.to_thread(_this_cpu))
            workload = replace(workload, origin=origin)
        else:
            workload = await capture(source, name)
        workload = replace(workload, name=workload_name or workload.name)
        ticket = Ticket(self, await self._call(lambda: enqueue(self._store, workload, kind, terms)))
        of_the_build = await self._call(lambda: _about_the_build(self._store, workload, kind))
        ticket.caution = of_the_build or (await ticket.report()).caution
        return ticket

    async def _call(self, function: Callable[[], T]) -> T:
        # RQ has no asyncio client, so whatever may plan runs in a thread.
        with self._open().explained():
            return await asyncio.to_thread(function)

    def _open(self) -> Connection:
        if self._connection is None:
            raise UsageError("use the producer inside `async with autotune.Producer(url) as producer:`")
        return self._connection


class Ticket:
    """A handle on one submission."""

    def __init__(self, producer: Producer, submission_id: str) -> None:
        self._producer, self.id = producer, submission_id
        self.caution = ""  # why its records may not serve the program that was submitted

    async def report(self) -> Report:
        producer = self._producer
        return await self._call(lambda: status.report(producer._store, producer._submissions, self.id))

    async def cancel(self) -> bool:
        """Records found so far are kept. False if it had already ended."""
        return await self._call(lambda: self._producer._submissions.cancel(self.id))

    async def wait(self) -> Report:
        async for _ in self.events():
            pass
        return await self.report()

    async def events(self) -> AsyncIterator[Event]:
        """Every event from the submission's start, until it ends. Raises AutotuneError if Redis loses it."""
        producer, position = self._producer, b"0"
        while True:
            # Read before the stream: an ending is written together with its event, so none can be missed.
            ledger = await self._call(lambda: producer._submissions.ledger(self.id))
            ended = ledger.done or ledger.cancelled
            with producer._open().explained():
                try:
                    found = await Submissions.events_after(producer._stream, self.id, position, wait=not ended)
                except redis.RedisError as error:
                    if not (
                        isinstance(error, redis.ConnectionError | redis.TimeoutError) or clients.is_failover(error)
                    ):
                        raise
                    await asyncio.sleep(0.2)
                    continue  # the ledger read retries, and raises if Redis stays away
            for position, fields in found:  # noqa: B007 - the next read starts there
                yield Event(*(fields.get(name, b"").decode() for name in (b"kind", b"target", b"kernel")))
            if ended:
                return

    async def _call(self, function: Callable[[], T]) -> T:
        def while_it_exists() -> T:
            self._producer._submissions.require(self.id)
            return function()

        return await self._producer._call(while_it_exists)
