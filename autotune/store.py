"""The store: kernels, trials and records in Redis. Workers write trials under a lease, through fleet/lease.py."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import msgpack

from autotune.db import keys, wire
from autotune.db.batches import OnProgress, batches, ignore
from autotune.db.migrations import names_in_redis
from autotune.errors import FormatError
from autotune.model.kernel import Kernel
from autotune.model.progress import Progress
from autotune.model.record import Pair, Record, Withdrawal
from autotune.model.structure import KernelStructure
from autotune.model.target import Peaks, Target
from autotune.model.text import digest
from autotune.model.trial import Trial

if TYPE_CHECKING:
    from redis import Redis

T = TypeVar("T")
_PUT = """
local function put(records, totals, layer, target, record, device, kernel, sizes)
  redis.call('HINCRBY', totals, 'records:' .. device, redis.call('HSET', records, target, record))
  if sizes ~= '' then redis.call('HSET', layer, kernel, sizes) end
end
"""
_SWAP = f"""{_PUT}
if (redis.call('HGET', KEYS[1], ARGV[1]) or '') ~= ARGV[6] then return 0 end
if KEYS[4] and redis.call('GET', KEYS[4]) ~= ARGV[7] then return 0 end
put(KEYS[1], KEYS[2], KEYS[3], unpack(ARGV, 1, 5))
return 1
"""
_ADD = f"""{_PUT}
local added = ''
for at, each in ipairs(cmsgpack.unpack(ARGV[1])) do
  local taken = redis.call('HEXISTS', KEYS[3 * at - 2], each[1])
  if taken == 0 then put(KEYS[3 * at - 2], KEYS[3 * at - 1], KEYS[3 * at], unpack(each)) end
  added = added .. (1 - taken)
end
return added
"""
_DELETE = """
if redis.call('HDEL', KEYS[1], ARGV[1]) == 1 then redis.call('HINCRBY', KEYS[2], 'records:' .. ARGV[2], -1) end
return redis.call('EXISTS', KEYS[1])
"""
# In place of HINCRBYFLOAT, which Redis 8 writes to its log as a command that older servers cannot read back.
ADD_FLOAT = """
local function add_float(key, field, amount)
  redis.call('HSET', key, field, string.format('%.9f', (tonumber(redis.call('HGET', key, field)) or 0) + amount))
end
"""
_ADD_ONE_FLOAT = ADD_FLOAT + "add_float(KEYS[1], ARGV[1], ARGV[2])"
_WITHDRAW = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[3] then return 0 end
redis.call('HSET', KEYS[3], ARGV[4], ARGV[5])
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HINCRBY', KEYS[2], 'records:' .. ARGV[2], -1)
redis.call('DEL', KEYS[4], KEYS[5])
return 1
"""
EVERY_TARGET = "*"


@dataclass(frozen=True)
class KernelRecords:
    """What the store holds for one kernel."""

    records: dict[str, bytes]  # by target key
    submitted: bool


def read_record(data: bytes, pair: Pair) -> Record:
    record = wire.unpack(Record, data)
    if record.pair != pair:
        raise FormatError("a stored record is filed under another kernel or target")
    return record


def readable(kind: type[T], data: bytes | None) -> T | None:
    """The stored value, or None if it is missing or damaged. Use it for data that a worker can measure again."""
    with contextlib.suppress(FormatError):
        return wire.unpack(kind, data) if isinstance(data, bytes) else None
    return None


# Every slice and every plan reads the same kernels again, and few of the stored bytes have changed.
_remembered: Any = functools.lru_cache(maxsize=8192)(readable)


class Store:
    def __init__(self, redis: Redis) -> None:
        self.redis: Any = redis

    def now(self) -> float:
        """The server's clock, the only one that every machine shares."""
        seconds, microseconds = self.redis.time()
        return seconds + microseconds / 1e6

    def put_kernels(self, kernels: Iterable[Kernel]) -> None:
        for batch in batches(list(kernels)):
            self.redis.mset({keys.kernel(kernel.key): kernel.data for kernel in batch})

    def name_workload(self, name: str, kernels: Iterable[str]) -> None:
        """Remember a workload's kernels, so that records can be chosen by name after its submission expires."""
        self.redis.pipeline().sadd(keys.WORKLOADS, name).sadd(keys.workload(name), *kernels).execute()

    def workloads(self) -> dict[str, set[str]]:
        """Each workload's kernels, by its name."""
        found = names_in_redis.not_yet_rewritten(self.redis)
        for name in map(bytes.decode, self.redis.smembers(keys.WORKLOADS)):
            found.setdefault(name, set()).update(map(bytes.decode, self.redis.smembers(keys.workload(name))))
        return found

    def forget_workload(self, name: str) -> None:
        self.redis.pipeline().srem(keys.WORKLOADS, name).delete(keys.workload(name)).execute()

    def delete_kernel(self, key: str) -> None:
        self.redis.delete(keys.kernel(key))

    def kernel_or_empty(self, key: str) -> Kernel:
        """The kernel, or an empty one if it is missing or damaged. An empty one raises FormatError when decoded."""
        return self.kernels_or_empty([key])[0]

    def kernels_or_empty(self, wanted: Sequence[str]) -> list[Kernel]:
        found = (Kernel(data or b"") for data in (self.redis.mget(map(keys.kernel, wanted)) if wanted else ()))
        return [kernel if kernel.key == key else Kernel(b"") for key, kernel in zip(wanted, found)]

    def kernel(self, key: str) -> Kernel:
        kernel = self.kernel_or_empty(key)
        if not kernel.data:
            raise FormatError("refused by the decoder: its stored bytes are missing or do not match its key")
        return kernel

    def trials(self, pair: Pair) -> list[Trial]:
        return [trial for data in self.redis.lrange(keys.trials(pair), 0, -1) if (trial := _remembered(Trial, data))]

    def structure(self, pair: Pair) -> KernelStructure | None:
        return _remembered(KernelStructure, self.redis.get(keys.structure(pair)))

    def structures(self, pairs: Sequence[Pair]) -> list[KernelStructure | None]:
        return (
            [_remembered(KernelStructure, data) for data in self.redis.mget(map(keys.structure, pairs))]
            if pairs
            else []
        )

    def progress(self, pairs: Sequence[Pair]) -> list[Progress | None]:
        return [_remembered(Progress, data) for data in self.redis.mget(map(keys.progress, pairs))] if pairs else []

    def start_history(
        self, record: Record, trials: Sequence[Trial], structure: KernelStructure, progress: Progress
    ) -> None:
        """Store the trials of a kernel that `has_history` found to have none."""
        pair, pipeline = record.pair, self.redis.pipeline()
        pipeline.rpush(keys.trials(pair), *map(wire.pack, trials)).expire(keys.trials(pair), keys.TRIALS_KEPT_S)
        pipeline.set(keys.structure(pair), wire.pack(structure), ex=keys.TRIALS_KEPT_S)
        pipeline.set(keys.progress(pair), wire.pack(progress), ex=keys.TRIALS_KEPT_S)
        pipeline.zadd(keys.searched(record.target.device), {str(pair): record.created}).execute()

    def has_history(self, pair: Pair) -> bool:
        """Whether it has trials, or a worker is about to give it some."""
        return bool(self.redis.exists(keys.trials(pair), keys.lease(pair)))

    def delete_history(self, record: Record) -> None:
        """Delete all that is known of its search."""
        names = (keys.trials, keys.structure, keys.progress, keys.settled, keys.asked)
        pipeline = self.redis.pipeline().delete(*(name(record.pair) for name in names))
        pipeline.zrem(keys.searched(record.target.device), str(record.pair)).execute()

    def settled(self, pair: Pair) -> dict[str, float]:
        """The seconds of each search that a kernel has had. fleet/kernel_states.py explains the names."""
        return self.all_settled([pair])[0]

    def all_settled(self, pairs: Sequence[Pair]) -> list[dict[str, float]]:
        found = self._hashes([keys.settled(pair) for pair in pairs])
        return [{name.decode(): float(seconds) for name, seconds in each.items()} for each in found]

    def settle(self, marks: Iterable[tuple[Pair, str, float]], overwrite: bool = True) -> None:
        pipeline = self.redis.pipeline()
        for pair, name, seconds in marks:
            (pipeline.hset if overwrite else pipeline.hsetnx)(keys.settled(pair), name, seconds)
        pipeline.execute()

    def unsettle(self, pair: Pair) -> None:
        self.redis.delete(keys.settled(pair))

    def recently_searched(self, device: str, count: int) -> list[Pair]:
        return [Pair(*name.decode().split(":")) for name in self.redis.zrevrange(keys.searched(device), 0, count - 1)]

    def searched_devices(self) -> list[str]:
        """The kinds of device that have trials."""
        names = set(self.redis.scan_iter(keys.searched("*"), count=1000))
        return sorted(name.decode(errors="replace").rpartition(":")[2] for name in names)

    def learned(self, hardware: Target, kind: str) -> bytes:
        """A target's own "ranker" or "policy". Empty if it has none."""
        return self.redis.hget(keys.learned(hardware.key), kind) or b""

    def learned_ids(self, hardware: Target, kinds: Sequence[str]) -> list[bytes]:
        """A short id of each kind's stored data, which changes whenever the data does."""
        return [each or b"" for each in self.redis.hmget(keys.learned(hardware.key), [f"{kind}:id" for kind in kinds])]

    def put_learned(self, hardware: Target, kind: str, data: bytes) -> None:
        self.redis.hset(keys.learned(hardware.key), mapping={kind: data, f"{kind}:id": digest(data)})

    def peaks(self, hardware: Target) -> dict[int, Peaks]:
        """A target's measured limits, by the number of cores that the worker had."""
        found = (readable(Peaks, data) for data in self.redis.hvals(keys.peaks(hardware.key)))
        return {each.cores: each for each in found if each}

    def put_peaks(self, hardware: Target, peaks: Peaks) -> None:
        self.redis.hset(keys.peaks(hardware.key), peaks.cores, wire.pack(peaks))

    def records(self, pairs: Sequence[Pair]) -> list[tuple[Record | None, bytes]]:
        """Each pair's record, or None if it has no readable one, with the bytes that `replace_record` expects."""
        pipeline = self.redis.pipeline(transaction=False)
        for pair in pairs:
            pipeline.hget(keys.records(pair.kernel), pair.target)
        found: list[tuple[Record | None, bytes]] = []
        for pair, data in zip(pairs, pipeline.execute(raise_on_error=False)):
            data = data if isinstance(data, bytes) else b""
            record = _remembered(Record, data)
            found.append((record if record and record.pair == pair else None, data))
        return found

    def records_of(self, kernels: Sequence[str]) -> list[KernelRecords]:
        """For the lookup: each kernel's records on every target, in one round trip."""
        pipeline = self.redis.pipeline(transaction=False)
        for kernel in kernels:
            pipeline.hgetall(keys.records(kernel)).exists(keys.kernel(kernel))
        replies = pipeline.execute(raise_on_error=False)
        if refusal := next((reply for reply in replies[1::2] if isinstance(reply, Exception)), None):
            raise refusal
        return [
            KernelRecords({name.decode(errors="replace"): data for name, data in found.items()}, bool(exists))
            if isinstance(found, dict)
            else KernelRecords({EVERY_TARGET: b""}, True)  # the key holds another type
            for found, exists in zip(replies[::2], replies[1::2])
        ]

    def has_any_record(self, kernels: Iterable[str]) -> bool:
        return bool(self.redis.exists(*map(keys.records, kernels)))

    def replace_record(self, record: Record, expected: bytes, lease_token: str | None = None) -> bool:
        """Store the record if the stored bytes are still `expected`.

        With a token, it must also still hold the lease.
        """
        if wire.is_newer(Record, expected):
            return False  # a later release wrote it, and can read it
        names = [*_record_keys(record), *([keys.lease(record.pair)] if lease_token else [])]
        arguments = *_record_arguments(record), expected, lease_token or ""
        return bool(self.redis.eval(_SWAP, len(names), *names, *arguments))

    def add_records(self, records: Sequence[Record]) -> list[bool]:
        """Store each record whose place is empty, in one step. Returns whether each was stored."""
        names = [name for record in records for name in _record_keys(record)]
        arguments = msgpack.packb([_record_arguments(record) for record in records], use_bin_type=False)
        return [mark == ord("1") for mark in self.redis.eval(_ADD, len(names), *names, arguments)]

    def sizes(self, target: Target, layers: Sequence[str]) -> list[dict[str, tuple[int, ...]]]:
        """For each layer, the sizes of its kernels that have been searched on this target, by any tinygrad build."""
        return [
            {
                kernel.decode(errors="replace"): tuple(map(int, re.findall(rb"\d{1,18}", text)))
                for kernel, text in each.items()
            }
            for each in self._hashes([keys.sizes(layer, target.family) for layer in layers])
        ]

    def delete_record(self, record: Record) -> bool:
        """Delete it, and return whether its kernel still has a record for another target."""
        names, target = (keys.records(record.kernel), keys.TOTALS), record.target
        has_others = bool(self.redis.eval(_DELETE, 2, *names, target.key, target.device))
        if not has_others:
            self.redis.hdel(keys.sizes(record.layer, target.family), record.kernel)
        return has_others

    def withdraw_record(self, withdrawal: Withdrawal, expected: bytes) -> bool:
        """Delete the record if the stored bytes are still `expected`.

        Its kernel may then be searched and submitted again.
        """
        record, pair = withdrawal.record, withdrawal.record.pair
        names = keys.records(pair.kernel), keys.TOTALS, keys.WITHDRAWN, keys.settled(pair), keys.asked(pair)
        arguments = (
            pair.target,
            record.target.device,
            expected,
            digest(pair, record.best.recipe or record.opts),
            wire.pack(withdrawal),
        )
        return bool(self.redis.eval(_WITHDRAW, len(names), *names, *arguments))

    def withdrawals(self) -> list[Withdrawal]:
        return [each for data in self.redis.hvals(keys.WITHDRAWN) if (each := readable(Withdrawal, data))]

    def count_saved(self, device: str, seconds: float) -> None:
        self.redis.eval(_ADD_ONE_FLOAT, 1, keys.TOTALS, f"saved:{device}", f"{max(seconds, 0):.9f}")

    def count_lookups(self, counts: Mapping[str, int]) -> None:
        """Each name is `hit:` or `miss:`, and a device kind."""
        pipeline = self.redis.pipeline(transaction=False)
        for name, count in counts.items():
            pipeline.hincrby(keys.LOOKUPS, name, count)
        pipeline.execute()

    def totals(self) -> Iterator[tuple[str, str, bytes]]:
        """What was counted (records, saved, hit or miss), on which kind of device, and how much."""
        for key, names in ((keys.TOTALS, ("records", "saved")), (keys.LOOKUPS, ("hit", "miss"))):
            for counted, value in self.redis.hgetall(key).items():
                name, _, device = counted.decode(errors="replace").partition(":")
                if name in names:
                    yield name, device, value

    def all_records(self, start: str = "", on_progress: OnProgress = ignore) -> Iterator[Record | FormatError]:
        """Those whose kernel's key has this start."""
        if not re.fullmatch("[0-9a-f]*", start):
            return
        names = list(set(self.redis.scan_iter(keys.records(f"{start}*"), count=20_000, _type="hash")))
        for batch in batches(names, on_progress):
            for name, by_target in zip(batch, self._hashes(batch)):
                kernel = name.decode(errors="replace").rpartition(":")[2]
                for target, data in by_target.items():
                    try:
                        yield read_record(data, Pair(kernel, target.decode(errors="replace")))
                    except FormatError as error:
                        yield error

    def _hashes(self, names: Sequence[str | bytes]) -> list[dict[bytes, bytes]]:
        pipeline = self.redis.pipeline(transaction=False)
        for name in names:
            pipeline.hgetall(name)
        return pipeline.execute()


def _record_keys(record: Record) -> tuple[str, str, str]:
    return keys.records(record.kernel), keys.TOTALS, keys.sizes(record.layer, record.target.family)


def _record_arguments(record: Record) -> tuple[str | bytes, ...]:
    sizes = " ".join(map(str, record.sizes)) if record.is_lent else ""
    return record.target.key, wire.pack(record), record.target.device, record.kernel, sizes
