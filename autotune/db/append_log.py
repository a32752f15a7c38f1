"""Repair the embedded Redis's append-only log after a power cut or a full disk has damaged its end.

The log is a list of commands in Redis's protocol. Redis's own repairs cut it at the first damage, however many good
commands follow. Here it is cut only when none does.
"""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from autotune.db import log_layout
from autotune.errors import FormatError

_COMMAND = re.compile(rb"\*([1-9]\d{0,9})\r\n(?=\$\d+\r\n([A-Za-z]+)\r\n)")  # its number of words, and its name
_WORD = re.compile(rb"\$(\d{1,10})\r\n")
_FIRST_COMMAND = b"*2\r\n$6\r\nSELECT\r\n"


@dataclass(frozen=True)
class Repair:
    cut_bytes: int
    copy: Path  # the log as it was


def cut_damaged_tail(folder: Path) -> Repair | None:
    """Cut a damaged end off the log. Returns None if there is no damage.

    Raises FormatError, and changes nothing, if good commands follow the damage.
    """
    if not (files := log_layout.files(folder)):
        return None
    data = (path := files[-1]).read_bytes()
    # A log that has not been converted yet has a snapshot in front of the commands.
    start = data.find(_FIRST_COMMAND) if data.startswith(b"REDIS") else 0
    if start < 0:
        return None
    committed, damage = _read_until_damage(data, start)
    if committed == len(data):
        return None
    if damage == 0 and not data.startswith((b"*", b"\0")):
        raise FormatError(f"{path} does not begin as a Redis log does. Restore it from a backup, or empty it")
    if any(_end_of_command(data, found) for found in _COMMAND.finditer(data, damage)):
        raise FormatError(
            f"{path} is damaged at byte {damage}, and good data follows, so it was left as it is. Restore it from a "
            f"backup; or, to give up the rest, copy it and cut it with `truncate -s {committed}`"
        )
    copy = folder / f"damaged-{time.time_ns()}.aof"
    with copy.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.truncate(path, committed)
    return Repair(len(data) - committed, copy)


def copies(folder: Path) -> list[Path]:
    """The logs as they were before each repair."""
    return list(folder.glob("damaged-*.aof"))


def _read_until_damage(data: bytes, position: int) -> tuple[int, int]:
    """Where the last finished write ends, and where the last whole command does. They differ inside a transaction."""
    committed, in_transaction = position, False
    while (command := _COMMAND.match(data, position)) and (end := _end_of_command(data, command)):
        position, name = end, command[2].upper()
        in_transaction = name == b"MULTI" or (in_transaction and name != b"EXEC")
        if not in_transaction:
            committed = position
    return committed, position


def _end_of_command(data: bytes, command: re.Match[bytes]) -> int | None:
    """Where the command that starts here ends, or None if it is not whole."""
    position = command.end()
    for _ in range(int(command[1])):
        if not (word := _WORD.match(data, position)):
            return None
        position = word.end() + int(word[1]) + 2
        if data[position - 2 : position] != b"\r\n":
            return None
    return position
