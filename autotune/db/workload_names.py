"""How workloads are named, and which names a `--workload` selects. The whole fleet reads them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from autotune.errors import UsageError
from autotune.model.text import digest
from autotune.system import scripts

MISSES_OF, RETUNE_OF = "misses of ", "retune of "
PRUNED = "(pruned)"  # for a submission that was still open when its workload's name was removed
NAME_VARIABLE = "AUTOTUNE_RUN_NAME"  # how `run --name` reaches its program
_LONGEST = 80
_HASH = re.compile(r" [0-9a-f]{8}$")
# What follows the name of a built-in model, or of an ONNX or GGUF file.
MODEL_SETTINGS = r" \d+(?:x\d+)? b?float\d\d(?: train (?:lamb|lars|sgd))?"
FILE_SETTINGS = r"(?: \S+=\d[\dx,]*)*"
_WITH_SETTINGS = re.compile(rf"(\S+){MODEL_SETTINGS}|(.+\.(?:onnx|gguf)){FILE_SETTINGS}", re.IGNORECASE)


def of_script(script: str, kernels: Iterable[str]) -> str:
    """A program's default name. The hash tells apart runs of one script that have other kernels."""
    return f"{script} {digest(*sorted(set(kernels)))[:8]}"


def checked(given: object) -> str:
    """A name that the user chose."""
    name = " ".join(given.encode(errors="replace").decode().split()) if isinstance(given, str) else ""
    if not 1 <= len(name) <= _LONGEST:
        raise UsageError(f"a workload's name must be text of 1 to {_LONGEST} characters")
    return name


def selected(names: Collection[str], text: str) -> set[str]:
    """The names that are this text, or whose script, model or file it is. If there are none, those that hold it.

    A part of a hash selects nothing, and `app.py` is no part of `webapp.py`.
    """
    if whole := {name for name in names if text in (name, name.removeprefix(RETUNE_OF), _subject(name))}:
        return whole
    if text.endswith(scripts.SCRIPT_SUFFIXES):
        return set()
    return {name for name in names if text in _HASH.sub("", name) or name.endswith(f" {text}")}


def script_in(text: str) -> str:
    """The script of a text such as `python src/app.py` or `src/app.py`. It is "" if arguments follow the script."""
    if not (words := text.split()):
        return ""
    script = scripts.of_command(words)
    return script if script == scripts.file_name(words[-1]) else ""


def _subject(name: str) -> str:
    name = name.removeprefix(RETUNE_OF).removeprefix(MISSES_OF)
    found = _WITH_SETTINGS.fullmatch(name)
    return (found[1] or found[2]) if found else _HASH.sub("", name)
