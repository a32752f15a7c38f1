"""What an offer came to at an earlier start: its candidate, its program, and what the check made of that.

A pass is also noted in tinygrad's compile cache, beside the binary. A program that is shipped with that cache then
stays tuned on a machine that can neither compile nor check.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from autotune.compiler.device import notes
from autotune.compiler.runtime import disk_cache, start_up
from autotune.compiler.runtime.builder import Builder, Code
from autotune.db import wire
from autotune.model.candidate import Candidate
from autotune.model.record import CHECK_VERSION
from autotune.model.text import digest
from autotune.serve.offers import Offer
from autotune.store import readable

_PASSED = "passed"


@dataclass(frozen=True)
class _Entry:
    FORMAT: ClassVar[int] = 1

    candidate: Candidate | None = None  # None where the offer gives none for this kernel
    checked: str = ""  # the hash of the program that was checked
    wrong: str = ""  # why, or "" if it was right
    program: bytes = b""
    compile_cache: str = ""  # the id of the one that the program was compiled through


class Kept:
    """One offer's entry in the disk cache."""

    def __init__(self, builder: Builder, offer: Offer) -> None:
        self._builder = builder
        self._name = builder.entry_name(offer.is_guess, offer.candidate, offer.other_size, CHECK_VERSION)
        self._entry = readable(_Entry, disk_cache.read(self._name))
        self.exists, self.candidate = self._entry is not None, self._entry.candidate if self._entry else None

    def program(self) -> Code | None:
        entry = self._entry
        is_usable = entry and entry.compile_cache and entry.compile_cache == start_up.compile_cache_id()
        return self._builder.loads(entry.candidate, entry.program) if is_usable and entry and entry.candidate else None

    def why_wrong(self, what_runs: str) -> str | None:
        """It is "" if the program is right, and None if it has not been checked on this machine."""
        if self._entry and self._entry.checked == what_runs:
            return self._entry.wrong
        return "" if notes.read(self._note(what_runs)) == _PASSED else None

    def keep_no_candidate(self) -> None:
        if not self.exists:
            disk_cache.write(self._name, wire.pack(_Entry()))

    def keep(self, candidate: Candidate, program: Code, what_runs: str, wrong: str) -> None:
        """A wrong program is compiled again at each start, since the fault may have been the compiler's."""
        entry = _Entry(candidate, what_runs, wrong, compile_cache="" if wrong else start_up.compile_cache_id())
        if self._entry and replace(self._entry, program=b"") == entry:
            return
        if not wrong:
            notes.write(self._note(what_runs), _PASSED)
        data = self._builder.dumps(program) if entry.compile_cache else b""
        disk_cache.write(self._name, wire.pack(replace(entry, program=data)))

    def _note(self, what_runs: str) -> str:
        kernel, target = self._builder.kernel, self._builder.target
        names_its_instructions = target.device == "CPU" and "native" not in target.arch.split(",")
        hardware = target.arch if names_its_instructions else target.instructions or target.model
        driver = self._builder.place.driver
        return digest(kernel.key, target.device, hardware, target.flags, driver, what_runs, CHECK_VERSION)
