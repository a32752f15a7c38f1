"""`autotune store verify`: put older records through today's output check, and withdraw those that fail."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from autotune.compiler.codegen.miscompiles import known_failure
from autotune.compiler.device.devices import DeviceName
from autotune.db.migrations.targets import stands_for
from autotune.errors import FormatError
from autotune.fleet.lease import LEASE_S, Lease, LeaseLost
from autotune.fleet.slices.recheck import Inconclusive, failure_of, what_passes
from autotune.fleet.withdrawal import withdraw
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.record import Record, Verdict, Verified
from autotune.model.trial import Trial
from autotune.store import Store
from autotune.system.child import ChildError
from autotune.tune.measure.device_lock import DeviceLock
from autotune.tune.measure.measurer import Measurer, Untunable

_CHANGED = "the record changed meanwhile; run this again"
_BUSY = "it is wrong, but a worker is searching its kernel; run this again"


class State(StrEnum):
    CURRENT = "current"  # it needs no check: it has passed today's, or keeps tinygrad's default
    PASSED = "passed"
    WITHDRAWN = "withdrawn"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Finding:
    record: Record
    state: State
    reason: str = ""


def verify_records(store: Store, records: Sequence[Record], device: DeviceName | None) -> Iterator[Finding]:
    """Yield a finding for each record. Those that need no device come first, so a sick device does not hold them up."""
    outdated = []
    for record in records:
        kernel = store.kernel_or_empty(record.kernel) if record.verdict is Verdict.TUNED else None
        if kernel and (failure := known_failure(kernel, record.plain.candidate, record.target)):
            yield _withdraw(store, record, kernel, [failure])
        elif not record.is_outdated:
            yield Finding(record, State.CURRENT)
        elif device and device.kind != record.target.device:
            yield _for_another_target(record)
        else:
            outdated.append(record)
    if outdated:
        with Measurer(device) as measurer:
            measurer.open()
            yield from check_on(measurer, store, outdated)


def check_on(measurer: Measurer, store: Store, records: Sequence[Record]) -> Iterator[Finding]:
    """Check these records on the measurer's device."""
    device_lock = DeviceLock(measurer.device)
    for record in records:
        if not stands_for(record.target.with_flags(()), measurer.device.target):
            yield _for_another_target(record)
            continue
        try:
            instance = KernelInstance(store.kernel(record.kernel), record.target.flags)
            # A kernel that runs beside a worker's would spoil its timings.
            with device_lock.held_and_renewed():
                _, default, seconds = measurer.baseline(instance)
                check = functools.partial(failure_of, measurer, instance, default=default.candidate, default_s=seconds)
                plain = Verified(default.candidate, seconds, default.code)
                left, failures = what_passes(record, measurer, instance, plain, check)
        except (FormatError, Untunable, Inconclusive, ChildError) as error:
            yield Finding(record, State.UNCHECKED, str(error))
        else:
            if failures or not left:
                yield _withdraw(store, record, instance.kernel, failures, left)
            else:
                yield _mark_passed(store, record, left)


def _for_another_target(record: Record) -> Finding:
    return Finding(record, State.UNCHECKED, f"it needs a machine with {record.target.with_flags(())}")


def _mark_passed(store: Store, record: Record, passed: Record) -> Finding:
    [(stored, expected)] = store.records([record.pair])
    if stored == passed or (stored == record and store.replace_record(passed, expected)):
        return Finding(passed, State.PASSED)
    return Finding(record, State.UNCHECKED, _CHANGED)


def _withdraw(
    store: Store, record: Record, kernel: Kernel, failures: Sequence[Trial], left: Record | None = None
) -> Finding:
    lease, end = Lease(store, record.pair, record.target, ()), time.monotonic() + 2 * LEASE_S
    while not lease.acquire():
        if time.monotonic() > end:
            return Finding(record, State.UNCHECKED, _BUSY)
        time.sleep(0.01)
    try:
        [(stored, expected)] = store.records([record.pair])
        is_gone = stored is None or stored.winners != record.winners
        if is_gone or withdraw(store, lease, record, expected, kernel, failures, left):
            kept = f"; {left.best} passed, and stays" if left else ""
            return Finding(record, State.WITHDRAWN, failures[0].detail + kept)
        return Finding(record, State.UNCHECKED, _CHANGED)
    except LeaseLost:
        return Finding(record, State.UNCHECKED, _BUSY)
    finally:
        lease.release()
