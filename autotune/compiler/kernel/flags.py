"""The tinygrad settings that change generated code. They are part of a target, and travel with a workload."""

from __future__ import annotations

from typing import Any

from tinygrad.dtype import DTYPES_DICT, DType, to_dtype
from tinygrad.helpers import Context, ContextVar

from autotune.compiler.opts import FLAG_DEFAULTS
from autotune.errors import FormatError
from autotune.model.kernel import Flags

# tinygrad's `to_program_config` at its defaults, without the number of cores, which a target leaves out.
DEFAULTS: dict[str, int | str] = {
    "ALLOW_TF32": 0,
    "DEFAULT_FLOAT": "float32",
    "DEFAULT_INT": "int32",
    "DISABLE_FAST_IDIV": 1,
    "EMULATED_DTYPES": "",
    "IMAGE": 0,
    "NOOPT": 0,
    "TC": 1,
    "TC_OPT": 0,
    "TC_SELECT": -1,
    "TRANSCENDENTAL": 1,
    **FLAG_DEFAULTS,
}
_DTYPE_NAMES: dict[DType, str] = {dtype: name for name, dtype in reversed(DTYPES_DICT.items())}


def current() -> Flags:
    values = ((name, _spelled_once(name, ContextVar._cache[name].value)) for name in sorted(DEFAULTS))
    return tuple((name, value) for name, value in values if value != DEFAULTS[name])


def applied(flags: Flags) -> Context:
    """Compile under exactly these flags, whatever this process's own environment says."""
    for name, value in flags:
        if type(value) is not type(DEFAULTS.get(name)):
            raise FormatError(f"{name}={value!r} is not a codegen flag")
    return Context(**(DEFAULTS | dict(flags)))


def _spelled_once(name: str, value: Any) -> int | str:
    if name in ("DEFAULT_FLOAT", "DEFAULT_INT"):
        return _DTYPE_NAMES[to_dtype(value)]
    return type(DEFAULTS[name])(value)
