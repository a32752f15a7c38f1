"""How far one Redis carries a fleet. The device is simulated; Redis, RQ, the planner and the workers are real.

The search is `random`: all the workers share this machine's cores, and guided's thinking alone would fill them.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from autotune.db import keys, wire
from autotune.db.connection import Connection
from autotune.fleet import presence
from autotune.model.candidate import Candidate, Opt
from autotune.model.record import Record, Verdict, Verified
from autotune.model.submission import Search, Terms
from autotune.model.workload import Entry, Workload
from autotune.producer import enqueue
from autotune.serve.offers import Question
from autotune.serve.resolver import Resolver
from autotune.store import Store
from autotune.system.processes import one_math_thread
from bench.simulated import device

_KERNEL_BYTES, _LOOKUP_KERNELS, _LOOKUP_ROUNDS = 800, 30, 300


@contextlib.contextmanager
def _fresh_redis() -> Iterator[tuple[str, Store]]:
    with tempfile.TemporaryDirectory() as home:
        os.environ["AUTOTUNE_HOME"] = home
        with Connection() as connection:
            yield connection.url, Store(connection.redis)


def _serve(url: str, index: int, busy: Any) -> None:
    from autotune.worker import Worker

    measurer: Any = device.Measurer(index, busy)
    Worker(Store(Connection(url, 30).redis), measurer).serve()


@contextlib.contextmanager
def _fleet(url: str, store: Store, workers: int) -> Iterator[Any]:
    import autotune.worker  # noqa: F401 - once, before the forks

    context = multiprocessing.get_context("fork")
    busy = context.Array("d", workers, lock=False)
    processes = [context.Process(target=_serve, args=(url, index, busy), daemon=True) for index in range(workers)]
    for process in processes:
        process.start()
    while len(presence.workers(store)) < workers:
        time.sleep(0.05)
    try:
        yield busy
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _busy_share(busy: Any, seconds: float) -> float:
    """Over this many seconds, or until a device has finished something if that takes longer."""
    before, start = sum(busy), time.perf_counter()
    time.sleep(seconds)
    while sum(busy) == before:
        time.sleep(0.05)
    return (sum(busy) - before) / (time.perf_counter() - start) / len(busy)


def throughput(workers: int, kernels: int, seconds: float) -> None:
    made = tuple(device.kernel(_KERNEL_BYTES) for _ in range(kernels))
    workload = Workload("simulated", tuple(Entry(kernel.key, 1, "matmul", "") for kernel in made), made)
    with _fresh_redis() as (url, store):
        with _fleet(url, store, workers) as busy:
            before, start = store.redis.info(), time.perf_counter()
            enqueue(store, workload, None, Terms(Search("random"), 1e6))
            click.echo(f"enqueued {kernels} kernels for {workers} live workers in {time.perf_counter() - start:.2f} s")
            many = _busy_share(busy, seconds)
            after, spent = store.redis.info(), time.perf_counter() - start
        with _fleet(url, store, 1) as busy:
            one = _busy_share(busy, seconds / 2)
    click.echo(f"the devices were busy {many:.1%} of the time with {workers} workers, and {one:.1%} with one")
    click.echo(f"{workers} workers keep {many / one:.1%} of linear throughput")

    def rate(*names: str) -> float:
        return sum(after[name] - before[name] for name in names) / spent

    click.echo(
        f"Redis used {rate('used_cpu_sys', 'used_cpu_user'):.1%} of a core for "
        f"{rate('total_commands_processed'):.0f} commands and {rate('total_net_output_bytes') / 1e6:.1f} MB a second"
    )


def _fill(store: Store, count: int) -> None:
    from bench.simulated.device import TARGET

    opts = (Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 8))
    record = Record(
        "",
        TARGET,
        Verdict.TUNED,
        (Verified(Candidate(opts), 1e-3),),
        2e-3,
        label="matmul",
        shape="128x768 / 768",
        host="a-worker",
    )
    for start in range(0, count, 10_000):
        pipeline = store.redis.pipeline(transaction=False)
        for kernel in map(_key, range(start, min(count, start + 10_000))):
            pipeline.hset(keys.records(kernel), TARGET.key, wire.pack(replace(record, kernel=kernel)))
        pipeline.execute()


def _key(number: int) -> str:
    return f"{number:064x}"


def lookup(few: int, many: int) -> None:
    """A new process's first lookup of a model's kernels, on two servers in turn."""
    from bench.simulated.device import TARGET

    with _fresh_redis() as small, _fresh_redis() as large:
        servers, times = {few: small, many: large}, {few: [], many: []}  # type: ignore[var-annotated]
        for count, (_, store) in servers.items():
            store.redis.config_set("appendonly", "no")  # or a rewrite of the log would run beside the timing
            _fill(store, count)
        for number in range(_LOOKUP_ROUNDS):
            for count, (url, _) in servers.items():
                wanted = [_key((number * _LOOKUP_KERNELS + at) * 7919 % count) for at in range(_LOOKUP_KERNELS)]
                start, resolver = time.perf_counter(), Resolver(url)
                assert all(each.offers for each in resolver.offers(Question(TARGET, tuple(wanted))))
                times[count].append(time.perf_counter() - start)
                resolver.close()
        size = large[1].redis.info()["used_memory"] / many
    ratio = statistics.median(b / a for a, b in zip(times[few], times[many]))
    click.echo(
        f"looking up {_LOOKUP_KERNELS} kernels takes {statistics.median(times[few]) * 1e3:.1f} ms among {few} records, "
        f"and {ratio:.2f}x that among {many}; a record takes {size:.0f} bytes"
    )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["throughput", "lookup"]))
@click.option("--workers", default=64, show_default=True)
@click.option("--kernels", default=1000, show_default=True)
@click.option("--seconds", default=60.0, show_default=True, help="From the submission on.")
@click.option("--records", default=1_000_000, show_default=True, help="In the larger store. The other has a hundredth.")
def main(parts: tuple[str, ...], workers: int, kernels: int, seconds: float, records: int) -> None:
    one_math_thread()
    os.environ.pop("AUTOTUNE_REDIS_URL", None)
    click.echo("simulated device:")
    if "throughput" in parts or not parts:
        throughput(workers, kernels, seconds)
    if "lookup" in parts or not parts:
        lookup(records // 100, records)


if __name__ == "__main__":
    main()
