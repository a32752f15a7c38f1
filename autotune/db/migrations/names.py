"""Up to 0.2.0, a program's workload was named by its command line. This takes the arguments out of such names.

The line was quoted as for a shell, and cut to 80 characters. `names_in_redis.py` rewrites a whole store.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from autotune.db import workload_names
from autotune.db.workload_names import FILE_SETTINGS, MISSES_OF, MODEL_SETTINGS, RETUNE_OF
from autotune.system import scripts

NAMING_VERSION = 2  # of the rules for names. A checkpoint whose names follow them says so
_CUT_AT, _CUT_MARK = 80, "..."
_NO_COMMAND = (
    rf"(bert|bert-large|resnet50|flux|flux-double|flux-single|llama|dummy){MODEL_SETTINGS}"
    rf"|[^\s?]+\.(?i:onnx|gguf){FILE_SETTINGS}|[^\s?]+\.(pkl|pickle)|{MISSES_OF}.+"
    r"|tensors|other kernels|kernel [0-9a-f]{8}|\d+ kernels from the store"
)
# Programs that run a script which is among their arguments. Any other program's arguments are never looked at.
_LAUNCHERS = (
    r"env|time|timeout|nice|nohup|stdbuf|sudo|taskset|numactl|srun|mpirun|mpiexec|torchrun|accelerate|deepspeed"
    r"|uv|poetry|pdm|pipenv|hatch|pixi|conda|mamba|micromamba|ipython3?|coverage|" + "|".join(scripts.SHELLS)
)


def renamed(old: str, kernels: Collection[str] = ()) -> str:
    """Today's name for it. Without its kernels, a program's name gets no hash."""
    if old.startswith(RETUNE_OF):
        return RETUNE_OF + renamed(old.removeprefix(RETUNE_OF))
    if re.fullmatch(_NO_COMMAND, old):
        return old
    if downloaded := re.fullmatch(rf"(\S+\.(?i:onnx|gguf))\?\S*({FILE_SETTINGS})", old):
        return downloaded[1] + downloaded[2]
    words = _whole_words(old) or ["program"]
    script = scripts.of_command(words) or _launched(words) or scripts.file_name(words[0])
    return workload_names.of_script(script, kernels) if kernels else script


def all_renamed(old: Mapping[str, Collection[str]]) -> dict[str, set[str]]:
    """Each name's kernels. Command lines that ran one script with the same kernels become one workload."""
    new = defaultdict[str, set[str]](set)
    for name, kernels in old.items():
        new[renamed(name, kernels)].update(kernels)
    return dict(new)


def in_checkpoint(data: bytes) -> bytes:
    """A policy's checkpoint lists the workloads that it was trained on, in the JSON header of a safetensors file."""
    end = 8 + int.from_bytes(data[:8], "little")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # its reader says what is wrong
        metadata = (header := json.loads(data[8:end]))["__metadata__"]
        old = json.loads(metadata["training_set"])
        if "naming" not in metadata and (new := [renamed(name) for name in old]) != old:
            metadata |= {"training_set": json.dumps(list(dict.fromkeys(new))), "naming": str(NAMING_VERSION)}
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)
            return len(text).to_bytes(8, "little") + text + data[end:]
    return data


def _whole_words(line: str) -> list[str]:
    """If the line was cut, its last word is left out: half a path has no file name. A shell's script is split too."""
    is_cut = len(line) == _CUT_AT and line.endswith(_CUT_MARK)
    words = _split(line)[: -1 if is_cut else None]
    if words and os.path.basename(words[0]) in scripts.SHELLS and not scripts.of_command(words):
        inner = [part for word in _split(line)[1:] for part in re.split(r"[;&|\s]+", word) if part]
        return [words[0], "-c", *inner[: -1 if is_cut else None]]
    return words


def _split(line: str) -> list[str]:
    for closing_quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            return shlex.split(line + closing_quote)
    return line.split()[:1]


def _launched(words: Sequence[str]) -> str:
    """The script that a launcher was given. Launchers' options differ, so only what looks like a script is taken."""
    if not re.fullmatch(_LAUNCHERS, os.path.basename(words[0])):
        return ""
    for at, word in enumerate(words[1:], 1):
        if scripts.is_python(word) and "=" not in word:
            script = scripts.of_command(words[at:])
            is_module = ("-m", script) in zip(words[at:], words[at + 1 :])
            return script if is_module or script.endswith(".py") else "python"
        if re.fullmatch(r"[\w./][\w./-]*\.(py|sh)", word):
            return scripts.file_name(word)
    return ""
