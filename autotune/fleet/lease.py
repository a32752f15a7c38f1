"""The right to search one kernel on one target. Every write checks it in the same atomic step."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from typing import Any

from autotune import keys, wire
from autotune.store import Store
from autotune.types import Anatomy, Opts, Pair, Progress, Target, Trial, digest

LEASE_S = 15.0
_MOST_SEARCHED = 2000

_CHECK = "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end\n"
_RENEW = _CHECK + "return redis.call('PEXPIRE', KEYS[1], ARGV[2])"
_RELEASE = _CHECK + "return redis.call('DEL', KEYS[1])"
_START = _CHECK + "local n = redis.call('HINCRBY', KEYS[2], ARGV[2], 1) redis.call('EXPIRE', KEYS[2], ARGV[3]) return n"
_RETRACT = _CHECK + "if redis.call('HINCRBY', KEYS[2], ARGV[2], -1) < 1 then redis.call('HDEL', KEYS[2], ARGV[2]) end"
_SAVE = (
    _CHECK
    + """
local progress, trials, anatomy, starts = KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local kept, hardware, seconds, counted = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if ARGV[7] ~= '' then
  redis.call('DEL', trials)
  redis.call('SET', anatomy, ARGV[7])
end
-- After a lost reply the client sends the same trial again.
if ARGV[8] ~= '' and redis.call('LINDEX', trials, -1) ~= ARGV[8] then redis.call('RPUSH', trials, ARGV[8]) end
redis.call('HDEL', starts, ARGV[9])
redis.call('SET', progress, ARGV[6], 'EX', kept)
redis.call('EXPIRE', trials, kept)
redis.call('EXPIRE', anatomy, kept)
for ledger = 6, #KEYS do
  redis.call('HINCRBYFLOAT', KEYS[ledger], hardware .. ':spent', seconds)
  redis.call('HINCRBY', KEYS[ledger], hardware .. ':trials', counted)
end
return KEYS[6] and redis.call('HEXISTS', KEYS[6], 'cancelled') or 0
"""
)


class LeaseLost(Exception):
    """Another worker may be searching this kernel now, so this one must write nothing more."""


class Lease:
    def __init__(self, store: Store, pair: Pair, hardware: Target, payers: Sequence[str]) -> None:
        """Time is charged to every submission in `payers`: the slice's own, then any that want the same work."""
        self._redis: Any = store.redis
        self._pair, self._hardware, self._payers = pair, hardware, payers
        self.token = secrets.token_hex(8)
        self.cancelled = False
        self._charged = time.monotonic()
        self._running = ""

    def acquire(self) -> bool:
        self._redis.set(keys.lease(self._pair), self.token, nx=True, px=int(LEASE_S * 1000))
        return self.renew()  # also right when the SET was sent twice after a lost reply

    def renew(self) -> bool:
        return bool(self._redis.eval(_RENEW, 1, keys.lease(self._pair), self.token, int(LEASE_S * 1000)))

    def release(self) -> None:
        self._redis.eval(_RELEASE, 1, keys.lease(self._pair), self.token)

    def start(self, what: str, opts: Opts = ()) -> int:
        """Mark a run as begun, until the next `save`. Returns how often it was begun and never finished, with this."""
        self._running = digest(what, opts)
        return self._run(_START, [keys.starts(self._pair)], self._running, keys.TRIALS_KEPT_S)

    def retract(self) -> None:
        """Take back the mark of a run that was given up for a reason of the worker's own."""
        if running := self._running:
            self._running = ""
            self._redis.eval(_RETRACT, 2, keys.lease(self._pair), keys.starts(self._pair), self.token, running)

    def save(self, progress: Progress, trial: Trial | None = None, anatomy: Anatomy | None = None) -> None:
        """Append a trial and charge the time since the last call. With an anatomy, the trial starts a new list."""
        now, pair = time.monotonic(), self._pair
        names = [keys.progress(pair), keys.trials(pair), keys.anatomy(pair), keys.starts(pair)]
        charge = self._hardware.key, f"{now - self._charged:.6f}", int(trial is not None and anatomy is None)
        packed = (wire.pack(value) if value else b"" for value in (progress, anatomy, trial))
        ledgers = map(keys.ledger, self._payers)
        self.cancelled = bool(self._run(_SAVE, [*names, *ledgers], keys.TRIALS_KEPT_S, *charge, *packed, self._running))
        self._charged, self._running = now, ""

    def list_as_searched(self) -> None:
        """Let other kernels' searches find this one's trials."""
        name = keys.searched(self._hardware.device)
        self._redis.pipeline().zadd(name, {str(self._pair): time.time()}).zremrangebyrank(
            name, 0, -_MOST_SEARCHED
        ).execute()

    def _run(self, script: str, names: list[str], *args: object) -> int:
        result = self._redis.eval(script, 1 + len(names), keys.lease(self._pair), *names, self.token, *args)
        if result is None:
            raise LeaseLost(str(self._pair))
        return result
