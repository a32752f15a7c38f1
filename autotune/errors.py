"""Errors whose message is meant for the user: one line that says what happened and what to do next."""

import sys


class AutotuneError(Exception):
    """Something failed for a reason that the message names."""


class UsageError(AutotuneError, ValueError):
    """An argument or a setting is wrong."""


class FormatError(AutotuneError):
    """Stored or received bytes are not what they claim to be."""


def one_line(error: BaseException) -> str:
    """Another library's exception as a short line, with the causes that a group hides."""
    if isinstance(error, BaseExceptionGroup):
        text = f"{error.message}: {'; '.join(one_line(inner) for inner in error.exceptions)}"
    else:
        text = str(error) or type(error).__name__
    return " ".join(text.split())[:400]


def refuse_windows() -> None:
    """Call it before importing anything that needs POSIX."""
    if sys.platform == "win32":
        raise AutotuneError("Windows is not supported; install WSL with `wsl --install`, and run autotune inside it")
