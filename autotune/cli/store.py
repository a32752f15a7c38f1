"""`autotune store`."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from autotune import settings
from autotune.cli import options, output, record_text
from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.db import exports
from autotune.errors import AutotuneError, UsageError
from autotune.maintenance import catalog, copies
from autotune.maintenance.catalog import Filter
from autotune.model.kernel import Kernel
from autotune.model.record import Record, Withdrawal
from autotune.model.text import show_seconds
from autotune.store import Store
from autotune.system.processes import drop_beam_and_debug

if TYPE_CHECKING:
    from autotune.compiler.device.listing import Listing

_target = click.option("--target", metavar="TEXT", help="A device kind, or any part of a target as `ls` prints it.")
_workload = options.stored_workload
_file = click.option("--file", type=Path, metavar="FILE", help="Read an export, and need no Redis.")


@click.group()
def store() -> None:
    """Look at the stored records, check them, move them, or remove them."""
    drop_beam_and_debug()
    gc.disable()  # it would go over a large store's records again and again, and they hold no cycles


@store.command()
@_target
@_workload
@_file
@options.redis
@options.as_json
def ls(target: str | None, workload: str | None, file: Path | None, url: str | None, as_json: bool) -> None:
    """List records."""
    if file is not None:
        _print_records(catalog.select_exported(_read(file, url), Filter(target, workload)), as_json)
        return
    with _connected(url) as records:
        _print_records(_select(records, Filter(target, workload)), as_json)


@store.command()
@click.argument("kernel", required=False)
@_target
@_workload
@click.option("--src", is_flag=True, help="Print the winner's source in place of the trials.")
@_file
@options.redis
@options.as_json
def show(
    kernel: str | None,
    target: str | None,
    workload: str | None,
    src: bool,
    file: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Show records in full, with their trials. KERNEL is an id from a report, or any start of a key."""
    wanted = Filter(target, workload, kernel and kernel.strip().lower())
    if file is not None:
        exported = _read(file, url)
        trials, kernels = {each.record.pair: each.trials for each in exported.items}, exported.kernels
        found = [(each, trials[each.pair]) for each in catalog.select_exported(exported, wanted)]
    else:
        with _connected(url) as records:
            found = [(each, tuple(records.trials(each.pair))) for each in _select(records, wanted)]
            kernels = tuple(records.kernels_or_empty([each.kernel for each, _ in found] if src else []))
    if not found:
        raise AutotuneError("no record matches; `autotune store ls` lists them")
    listings = _listings([record for record, _ in found], kernels) if src else [None] * len(found)
    shown = [record_text.Shown(*each, listing) for each, listing in zip(found, listings)]
    if as_json:
        output.print_json([record_text.full_json(each) for each in shown])
    else:
        for each in shown:
            record_text.print_in_full(each)


@store.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@_target
@_workload
@click.option("--trials", is_flag=True, help="Also the trials, so that a search can go on from them.")
@click.option("--tinygrad-cache", is_flag=True, help="Fill tinygrad's beam cache (CACHEDB) for this machine's device.")
@click.option("--device", metavar="D", help="With --tinygrad-cache. Default: tinygrad's default device.")
@click.option("--beam", type=click.IntRange(1), default=2, metavar="N", help="With --tinygrad-cache: your BEAM value.")
@options.redis
@options.as_json
def export(
    file: Path | None,
    target: str | None,
    workload: str | None,
    trials: bool,
    tinygrad_cache: bool,
    device: str | None,
    beam: int,
    url: str | None,
    as_json: bool,
) -> None:
    """Write records to FILE, or into tinygrad's own cache."""
    if file is None and not tinygrad_cache:
        raise UsageError("name a FILE, or give --tinygrad-cache")
    name = DeviceName.chosen(device) if tinygrad_cache else None
    with _connected(url) as records:
        found = _select(records, Filter(target, workload))
        with output.counting("exporting") as count:
            exported = catalog.export(records, found, trials, count, workload)
        if not exported.items:
            raise AutotuneError("no record matches, so nothing was written; `autotune store ls` lists them")
        written = {}
        if tinygrad_cache:
            path, written_rows, refused, unsafe = catalog.fill_tinygrad_cache(exported, name, beam)
            written[path] = written_rows
            _say_refused(refused, "left out")
            for reason, records_left in unsafe.items():
                said = f"left out {records_left} records whose opts {reason}; those kernels get the default"
                click.echo(f"autotune: {said}", err=True)
            if with_recipes := sum(bool(item.record.best.recipe) for item in exported.items):
                advice = "`autotune tune --opts-only` searches those further"
                click.echo(
                    f"autotune: stock tinygrad gets only the opts of {with_recipes} records with recipes; {advice}",
                    err=True,
                )
            _say_removed(copies.remove_wrong(records, [item.record for item in exported.items]))
    if file is not None:
        exports.write(file, exported)
        written[str(file)] = len(exported.items)
    if as_json:
        output.print_json([{"file": path, "records": count} for path, count in written.items()])
    else:
        click.echo("\n".join(f"wrote {count} records to {path}" for path, count in written.items()))


@store.command("import")
@click.argument("file", type=Path)
@options.redis
@options.as_json
def import_(file: Path, url: str | None, as_json: bool) -> None:
    """Merge an exported file. The better record stays, and one that is known to be wrong is refused."""
    from autotune.maintenance import merge

    exported = exports.read(file)
    with _connected(url) as records, output.counting("importing") as count:
        merged = merge.merge(records, exported, count)
    _say_refused(merged.refused, "refused")
    if merged.failed_trials:
        click.echo(f"autotune: marked {merged.failed_trials} trials as wrong: their opts miscompile", err=True)
    counts = merged.counts
    if as_json:
        output.print_json(counts)
    else:
        click.echo(", ".join(f"{outcome} {count}" for outcome, count in counts.items()))


@store.command()
@_target
@_workload
@options.local_device
@options.redis
@options.as_json
def verify(target: str | None, workload: str | None, device: str | None, url: str | None, as_json: bool) -> None:
    """Check older records again on this machine's device, and withdraw those that fail."""
    from autotune.maintenance.verify import Finding, State, verify_records

    name = DeviceName.chosen(device)
    findings: list[Finding] = []
    with _connected(url) as records:
        found = _select(records, Filter(target, workload))
        try:
            with output.live_line() as show_line:
                for finding in verify_records(records, found, name):
                    findings.append(finding)
                    show_line(f"verifying: {len(findings)} of {len(found)} records", len(findings) / len(found))
        finally:  # also when the device fails or the user interrupts: what was withdrawn stays withdrawn
            _say_removed(copies.remove_wrong(records, found))
    if as_json:
        output.print_json(
            [record_text.as_json(each.record) | {"state": each.state, "reason": each.reason} for each in findings]
        )
        return
    for each in (each for each in findings if each.state is State.WITHDRAWN):
        click.echo(f"withdrew {_describe(each.record)}: {each.reason}")
    for reason, count in Counter(each.reason for each in findings if each.state is State.UNCHECKED).items():
        click.echo(f"could not check {count} records: {reason}")
    counts = Counter(each.state for each in findings)
    click.echo(", ".join(f"{state} {counts[state]}" for state in State))
    if counts[State.WITHDRAWN]:
        click.echo("Their kernels run on tinygrad's defaults until you tune their workloads again.")


@store.command()
@_target
@_workload
@click.option("--older-than", metavar="TIME", help="As in 12h or 30d.")
@click.option("--tinygrad", metavar="BUILD", help="A version or a build; `other` is all but the installed one.")
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@options.redis
@options.as_json
def prune(
    target: str | None,
    workload: str | None,
    older_than: str | None,
    tinygrad: str | None,
    dry_run: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Remove the records that match every filter given, with their trials.

    With --workload, its name goes too, and the records that another workload uses stay.
    """
    from autotune.db.connection import Connection
    from autotune.maintenance import pruning

    given = [value for value in (target, workload, older_than, tinygrad) if value is not None]
    if not given or not all(value.strip() for value in given):
        raise UsageError("say what to prune, with a value for --target, --workload, --older-than or --tinygrad")
    age_s = None if older_than is None else settings.seconds(older_than, "age")
    with Connection(url) as connection:
        records = Store(connection.redis)
        cutoff = None if age_s is None else max(0.0, records.now() - age_s)
        wanted = Filter(target, workload, None, cutoff, tinygrad)
        plan = pruning.plan(records, wanted, _select(records, wanted))
        if not dry_run and (names := pruning.carry_out(records, plan)) and not connection.erase_from_disk(names):
            advice = "the removed names stay there until its administrator runs BGREWRITEAOF"
            click.echo(f"autotune: could not rewrite the log of {connection.name}; {advice}", err=True)
    _print_records(list(plan.records), as_json)
    if cutoff is not None:
        click.echo(f"cut-off: records made before {record_text.date(cutoff)}", err=as_json)
    removed, kept = ("would remove", "would keep") if dry_run else ("removed", "kept")
    if plan.names and not as_json:
        click.echo(f"{removed} {len(plan.names)} workload names and {len(plan.submissions)} submissions")
    shared = f"{kept} {len(plan.kept)} that other workloads use"
    if not as_json:
        click.echo(f"{removed} {len(plan.records)} records" + (f"; {shared}" if plan.kept else ""))
    elif plan.kept:
        click.echo(f"autotune: of the matching records, {shared}", err=True)


@contextlib.contextmanager
def _connected(url: str | None) -> Iterator[Store]:
    from autotune.db.connection import Connection

    with Connection(url) as connection:
        yield Store(connection.redis)


def _read(file: Path, url: str | None) -> exports.Export:
    if url is not None:
        raise UsageError("--file takes the place of --redis; give only one of them")
    return exports.read(file)


def _listings(records: Sequence[Record], kernels: Sequence[Kernel]) -> Sequence[Listing | None]:
    version.require_supported()
    gc.enable()  # tinygrad's graphs hold cycles
    from autotune.compiler.device import listing

    by_key = {kernel.key: kernel for kernel in kernels}
    return [listing.of_record(record, by_key.get(record.kernel, Kernel(b""))) for record in records]


def _select(records: Store, wanted: Filter) -> list[Record]:
    with output.counting("reading") as count:
        found, unreadable = catalog.select(records, wanted, count)
    if unreadable:
        click.echo(f"autotune: left out {len(unreadable)} records; {unreadable[0]}", err=True)
    return found


def _say_refused(refused: list[Withdrawal], verb: str) -> None:
    for each in refused:
        click.echo(f"autotune: {verb} {_describe(each.record)}: {each.reason}", err=True)


def _say_removed(rows: int) -> None:
    if rows:
        click.echo(f"autotune: removed {rows} wrong rows from tinygrad's cache", err=True)


def _describe(record: Record) -> str:
    return f"{record.kernel[:12]} ({record.label} {record.shape} on {record.target.device}, {record.best})"


def _print_records(records: list[Record], as_json: bool) -> None:
    if as_json:
        output.print_json([record_text.as_json(record) for record in records])
        return
    if not records:
        click.echo("no records")
    for target, its in groupby(records, lambda record: record.target):
        click.echo(target)
        output.print_table(">kernel,label,shape,>default,>tuned,verdict,opts", map(_as_row, its))


def _as_row(record: Record) -> tuple[str, ...]:
    times = map(show_seconds, (record.default_s or None, record.tuned_s or None))
    return record.kernel[:12], record.label, record.shape, *times, record.verdict.value, str(record.best)
