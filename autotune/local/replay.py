"""`autotune replay`: give a saved TinyJit its tuned opts, tuning the kernels that have no record."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.db.connection import Connection
from autotune.errors import AutotuneError, FormatError, UsageError
from autotune.fleet.status import Report
from autotune.local.replayed import Listed, Replayed
from autotune.local.tune import tune
from autotune.model.kernel import Kernel
from autotune.model.submission import Terms
from autotune.model.target import Target
from autotune.model.workload import Sighting
from autotune.serve import picking
from autotune.serve.offers import Answer
from autotune.store import Store
from autotune.system.child import Child, ChildError, Raised
from autotune.workloads.tally import Tally

HOW_TO_RECORD = "run the program that saves it under `autotune run --`, with this AUTOTUNE_HOME, and replay that file"
_FIXED_PARTS = ". Some rewrites cannot be moved: to leave them out, add --exact and use a store with no records of it"
_LIMIT_S = 3600.0


@dataclass(frozen=True)
class Request:
    path: str
    device: DeviceName | None = None
    kernel: int | None = None
    validate: bool = False
    run: bool = False
    output: str | None = None


@dataclass(frozen=True)
class ReplayRow:
    index: int
    name: str
    label: str
    shape: str
    calls: int
    state: str  # its record's verdict; "skipped" if it could not be tuned; "unknown" if its kernel was never recorded
    before_s: float | None = None
    after_s: float | None = None
    opts: tuple[str, ...] = ()
    valid: bool | None = None
    kind: str = "opts"
    recipe: str = ""


@dataclass(frozen=True)
class Replay:
    target: str
    kernels: tuple[ReplayRow, ...]
    before_s: float
    after_s: float
    run_before_s: float | None
    run_after_s: float | None
    saved: str | None
    left_out: int = 0  # the kernels that were saved as they were, since tuned they would need aligned inputs


def replay(request: Request, terms: Terms, url: str | None, show: Callable[[Report], None]) -> Replay:
    with Connection(url) as connection, contextlib.ExitStack() as stack:
        call = stack.enter_context(_replayer(request))
        device, hardware, moved, listed = call("load", request.path, request.device and str(request.device))
        wanted = _wanted(request, listed, moved)
        origins = {index: origin for index in wanted if (origin := listed[index].origin)}
        store = Store(connection.redis)
        unserved = list(origins) if terms.force else call("choose", _answers(store, hardware, origins))
        if unserved:
            stack.close()  # tuning needs the device to itself
            tally, name = Tally(), request.device or DeviceName.parse(device)
            tally.add(origins[index] for index in unserved)
            if tune(tally.workload(request.path), name, terms, url, show).state == "cancelled":
                raise KeyboardInterrupt
            call = stack.enter_context(_replayer(request))
            call("load", request.path, request.device and str(request.device))
            call("choose", _answers(store, hardware, origins))
        results, whole = call("replay", request.validate, request.run, request.output)
        left_out = call("left_out")
    rows = tuple(_row(index, listed[index], results.get(index)) for index in wanted)
    return Replay(
        target=str(hardware),
        kernels=rows,
        before_s=sum(row.calls * (row.before_s or 0) for row in rows),
        after_s=sum(row.calls * (row.after_s or 0) for row in rows),
        run_before_s=whole[0] if whole else None,
        run_after_s=whole[1] if whole else None,
        saved=None if any(row.valid is False for row in rows) else request.output,
        left_out=left_out,
    )


@contextlib.contextmanager
def _replayer(request: Request) -> Iterator[Callable[..., Any]]:
    child = Child(_new_replayer, {"DEV": request.device.dev} if request.device else {})

    def call(method: str, *args: object) -> Any:
        try:
            return child.call(method, *args, timeout=_LIMIT_S)
        except ChildError as error:
            version.require_supported()
            ours = isinstance(error, Raised) and error.kind == "AutotuneError"
            raise AutotuneError(str(error) if ours else f"replaying {request.path} failed: {error}") from None

    try:
        yield call
    finally:
        child.finish()


def _wanted(request: Request, listed: list[Listed], moved: bool) -> list[int]:
    if request.kernel is not None and request.kernel >= len(listed):
        raise UsageError(f"there is no kernel {request.kernel}: {request.path} has kernels 0 to {len(listed) - 1}")
    wanted = list(range(len(listed))) if request.kernel is None else [request.kernel]
    unknown = sum(each.origin is None for each in listed)
    if (moved and unknown) or not any(listed[index].origin for index in wanted):
        advice = HOW_TO_RECORD + _FIXED_PARTS * moved
        raise AutotuneError(f"{unknown} of {len(listed)} programs in {request.path} are unknown here; {advice}")
    return wanted


def _answers(store: Store, hardware: Target, origins: dict[int, Sighting]) -> dict[int, Answer]:
    answers, kernels = dict.fromkeys(origins, Answer()), [Kernel(each.data).key for each in origins.values()]
    for (index, origin), kernel, stored in zip(origins.items(), kernels, store.records_of(kernels)):
        with contextlib.suppress(FormatError):  # a damaged record counts as none, so its kernel is tuned again
            answers[index] = picking.pick(kernel, hardware.with_flags(origin.flags), stored)[1]
    return answers


def _row(index: int, listed: Listed, result: Replayed | None) -> ReplayRow:
    label, shape = (listed.origin.label, listed.origin.shape) if listed.origin else ("", "")
    named = index, listed.name, label, shape, listed.calls
    if result is None:
        return ReplayRow(*named, "skipped" if listed.origin else "unknown")
    opts = tuple(map(str, result.opts))
    row = ReplayRow(*named, result.state, result.before_s, result.after_s, opts, result.valid)
    return replace(row, kind=result.recipe.kind, recipe=str(result.recipe)) if result.recipe else row


def _new_replayer() -> object:
    """In the child, which alone loads tinygrad."""
    from autotune.local.replayer import Replayer

    return Replayer()
