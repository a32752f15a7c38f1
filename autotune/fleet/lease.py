"""The right to search one kernel on one target. Every write checks it in the same atomic step."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.db import keys, wire
from autotune.model.candidate import BARE, Candidate
from autotune.model.progress import Progress
from autotune.model.record import Pair
from autotune.model.structure import KernelStructure
from autotune.model.target import Target
from autotune.model.text import digest
from autotune.model.trial import Trial
from autotune.store import ADD_FLOAT, Store

LEASE_S = 15.0
_MOST_SEARCHED = 2000

_CHECK = "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end\n"
_RENEW = _CHECK + "return redis.call('PEXPIRE', KEYS[1], ARGV[2])"
_RELEASE = _CHECK + "return redis.call('DEL', KEYS[1], KEYS[2])"
# After a lost reply the client sends the same call again. It gets the same answer, and nothing is done twice.
_ONCE = (
    _CHECK
    + """
local last = redis.call('HMGET', KEYS[2], 'call', 'reply')
if last[1] == ARGV[2] then return tonumber(last[2]) end
local function run(KEYS, ARGV) %s end
local names, arguments = {}, {}
for at = 3, #KEYS do names[at - 2] = KEYS[at] end
for at = 3, #ARGV do arguments[at - 2] = ARGV[at] end
local reply = run(names, arguments)
redis.call('HSET', KEYS[2], 'call', ARGV[2], 'reply', reply)
redis.call('EXPIRE', KEYS[2], 3600)
return reply
"""
)
_START = "local n = redis.call('HINCRBY', KEYS[1], ARGV[1], 1) redis.call('EXPIRE', KEYS[1], ARGV[2]) return n"
_RETRACT = "if redis.call('HINCRBY', KEYS[1], ARGV[1], -1) < 1 then redis.call('HDEL', KEYS[1], ARGV[1]) end return 0"
_CHARGE = "for at = 1, #KEYS do add_float(KEYS[at], ARGV[1] .. ':spent', ARGV[2]) end return 0"
_SAVE = """
local progress, trials, structure, starts = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local kept, hardware, seconds, running, new_progress, new_structure, mode = unpack(ARGV, 1, 7)
local counted = 0
if new_structure ~= '' then redis.call('SET', structure, new_structure) end
if mode == 'replace' then
  redis.call('DEL', trials)
  for at = 8, #ARGV do redis.call('RPUSH', trials, ARGV[at]) end
elseif ARGV[8] and redis.call('LINDEX', trials, -1) ~= ARGV[8] then
  redis.call('RPUSH', trials, ARGV[8])
  counted = 1
end
redis.call('HDEL', starts, running)
redis.call('SET', progress, new_progress, 'EX', kept)
redis.call('EXPIRE', trials, kept)
redis.call('EXPIRE', structure, kept)
for ledger = 5, #KEYS do
  add_float(KEYS[ledger], hardware .. ':spent', seconds)
  redis.call('HINCRBY', KEYS[ledger], hardware .. ':trials', counted)
end
return KEYS[5] and redis.call('HEXISTS', KEYS[5], 'cancelled') or 0
"""


class LeaseLost(Exception):
    """Another worker may be searching this kernel now, so this one must write nothing more."""


@dataclass
class LeaseHolder:
    """The owner of a slice's leases. They share one token, and one clock so that the slice's time is charged once."""

    token: str = field(default_factory=lambda: secrets.token_hex(8))
    charged_until: float = field(default_factory=time.monotonic)


class Lease:
    def __init__(
        self, store: Store, pair: Pair, hardware: Target, payers: Sequence[str], holder: LeaseHolder | None = None
    ) -> None:
        """Time is charged to every submission in `payers`: the slice's own, then any that want the same work."""
        self._redis: Any = store.redis
        self._pair, self._hardware, self.payers = pair, hardware, payers
        self._holder = holder or LeaseHolder()
        self.token = self._holder.token
        self.cancelled = False
        self._running = ""

    def acquire(self) -> bool:
        taken = self._redis.set(keys.lease(self._pair), self.token, nx=True, px=int(LEASE_S * 1000))
        return bool(taken) or self.renew()  # after a lost reply the SET is sent again, and finds our own lease

    def renew(self) -> bool:
        return bool(self._redis.eval(_RENEW, 1, keys.lease(self._pair), self.token, int(LEASE_S * 1000)))

    def release(self) -> None:
        self._redis.eval(_RELEASE, 2, keys.lease(self._pair), keys.reply(self._pair), self.token)

    def start(self, what: str, candidate: Candidate = BARE) -> int:
        """Mark a run as begun, until the next `save`.

        Returns how often it has now been begun and not finished. More than once means that a worker died in it.
        """
        self._running = digest(what, candidate.recipe or candidate.opts)
        return self._run(_START, [keys.starts(self._pair)], self._running, keys.TRIALS_KEPT_S)

    def retract(self) -> None:
        """Take back the mark that `start` set, for a run that was given up through no fault of the candidate."""
        if running := self._running:
            self._running = ""
            with contextlib.suppress(LeaseLost):
                self._run(_RETRACT, [keys.starts(self._pair)], running)

    def save(self, progress: Progress, trial: Trial | None = None, structure: KernelStructure | None = None) -> None:
        """Append a trial and charge the time since the last call. With a structure, the trial starts a new list."""
        self._save(progress, [trial] if trial else [], "replace" if structure else "append", structure)

    def rewrite(self, progress: Progress, trials: Sequence[Trial]) -> None:
        """Like `save`, but with corrected trials in place of all the stored ones."""
        self._save(progress, trials, "replace")

    def charge(self) -> None:
        """Charge the time since the last call, and store nothing."""
        now, ledgers = time.monotonic(), list(map(keys.ledger, self.payers))
        self._run(_CHARGE, ledgers, self._hardware.key, f"{now - self._holder.charged_until:.6f}")
        self._holder.charged_until = now

    def list_as_searched(self) -> None:
        """Let other kernels' searches find this one's trials."""
        name = keys.searched(self._hardware.device)
        self._redis.pipeline().zadd(name, {str(self._pair): time.time()}).zremrangebyrank(
            name, 0, -_MOST_SEARCHED
        ).execute()

    def _save(
        self, progress: Progress, trials: Sequence[Trial], mode: str, structure: KernelStructure | None = None
    ) -> None:
        now, pair = time.monotonic(), self._pair
        names = [keys.progress(pair), keys.trials(pair), keys.structure(pair), keys.starts(pair)]
        charge = self._hardware.key, f"{now - self._holder.charged_until:.6f}"
        values = wire.pack(progress), wire.pack(structure) if structure else b"", mode, *map(wire.pack, trials)
        ledgers = map(keys.ledger, self.payers)
        self.cancelled = bool(self._run(_SAVE, [*names, *ledgers], keys.TRIALS_KEPT_S, *charge, self._running, *values))
        self._holder.charged_until, self._running = now, ""

    def _run(self, script: str, names: list[str], *args: object) -> int:
        """Run a script once, and only under the lease."""
        names = [keys.lease(self._pair), keys.reply(self._pair), *names]
        script = ADD_FLOAT + _ONCE % script
        result = self._redis.eval(script, len(names), *names, self.token, secrets.token_hex(8), *args)
        if result is None:
            raise LeaseLost(str(self._pair))
        return result
