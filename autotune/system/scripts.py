"""Tell which script or module a user's program is. Its arguments may hold secrets, so none is ever returned."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?")
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
SCRIPT_SUFFIXES = (".py", ".sh")
# Python's short options may be run together. These four take a value: the rest of the word, or else the next word.
_OPTION_WITH_VALUE = re.compile(r"-[A-Za-z]*?([cmWX])(.*)", re.DOTALL)
_SHORTEST_HIDDEN = 6  # a shorter argument, such as `1` or `cpu`, would be found all over a traceback


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def file_name(path: str) -> str:
    """Without its folder, and without the query that a download leaves in a file's name."""
    name = os.path.basename(path.partition("?")[0].rstrip("/"))
    return " ".join(name.encode(errors="replace").decode().split())


def of_command(words: Sequence[str]) -> str:
    """The script or module that a command names. It is "" if only running it can tell, as with `uv run` or `sh -c`."""
    program, *rest = words
    if is_python(program):
        return _given_to_python(rest)
    if os.path.basename(program) in SHELLS and rest and not rest[0].startswith(("-", "+")):
        return file_name(rest[0])
    return file_name(program) if program.endswith(SCRIPT_SUFFIXES) and os.path.basename(program) else ""


def _given_to_python(words: Sequence[str]) -> str:
    remaining = iter(words)
    for word in remaining:
        if option := _OPTION_WITH_VALUE.fullmatch(word):
            value = option[2] or next(remaining, "")
            if option[1] in "cm":
                return file_name(value) if option[1] == "m" else ""
        elif word == "--check-hash-based-pycs":
            next(remaining, "")
        elif word == "-":  # the code comes from stdin, and the rest are its arguments
            return ""
        elif not word.startswith("-"):
            return file_name(word)
    return ""


def of_this_process() -> str:
    """The script or module that this Python runs. It is "" for code that has no file, as with `python -c`."""
    main = sys.modules.get("__main__")
    module, path = getattr(getattr(main, "__spec__", None), "name", "__main__"), getattr(main, "__file__", None)
    if module != "__main__":
        return module.removesuffix(".__main__")
    if path and not path.startswith("<"):
        return file_name(path.removesuffix("/__main__.py"))
    return _given_to_python(sys.orig_argv[1:])  # with `-m`, the module's package is still being imported


def shown_program(word: str) -> str:
    """A command's first word, for an error. By mistake, it may be a whole command line or `KEY=value`."""
    return word if os.path.exists(word) else re.sub(r"(?s)([\s=?]).+", r"\1...", word)


def without_arguments(text: str, words: Sequence[str]) -> str:
    """A program's own output, with `<argument N>` wherever it repeats an argument, or the value of `name=value`."""
    script, numbers = of_command(words), dict[str, int]()
    for number, word in enumerate(words[1:], 1):
        if not (is_python(word) or (script and file_name(word) == script) or re.fullmatch(r"[\w./-]+\.py", word)):
            parts = word.partition("=")[2], "" if word.startswith("--") else word
            numbers |= {part: number for part in parts if len(part) >= _SHORTEST_HIDDEN}
    if not numbers:
        return text
    longest_first = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{longest_first})(?!\w)", lambda found: f"<argument {numbers[found[0]]}>", text)
