"""What the user sets: the home folder, the Redis URL, budgets and threads."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from autotune.errors import UsageError

DEFAULT_BUDGET_S = 120.0
THREADS_VARIABLE, MOST_THREADS = "AUTOTUNE_THREADS", 1024
_SENTINEL_PORT = 26379
_DAY_S = 86400
_UNIT_NAMES = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    _DAY_S: "d day days",
    7 * _DAY_S: "w wk wks week weeks",
    30 * _DAY_S: "mo mos month months",
    365 * _DAY_S: "y yr yrs year years",
}
_UNITS = {name: length for length, names in _UNIT_NAMES.items() for name in names.split()}
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_TIME_PART = re.compile(rf"{_NUMBER}\s*([A-Za-z]+)\s*")


def home() -> Path:
    if chosen := os.environ.get("AUTOTUNE_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "autotune"


def redis_url(given: str | None = None) -> str | None:
    """The checked URL of the fleet's Redis, or None for the embedded one."""
    url = (given or os.environ.get("AUTOTUNE_REDIS_URL") or "").strip()
    if not url:
        return None
    try:
        valid = _is_valid(url)
    except ValueError:
        valid = False
    if not valid:
        forms = "redis://[:PASSWORD@]HOST[:PORT][/DB], rediss://..., unix:///PATH or redis+sentinel://HOST,HOST/SERVICE"
        raise UsageError(f"malformed Redis URL {without_password(url)!r}; write {forms}")
    return url


def sentinel_hosts(url: str) -> list[tuple[str, int]]:
    hosts = [urlsplit(f"//{each}") for each in urlsplit(url).netloc.rpartition("@")[2].split(",")]
    return [(each.hostname or "", _SENTINEL_PORT if each.port is None else each.port) for each in hosts]


def without_password(url: str) -> str:
    """It takes malformed URLs too, where what follows a colon may be a password whose host was left out."""
    if "@" not in url:
        url = re.sub(r":(?!//|\d+(?:[/?,]|$))[^/?]+", ":***", url) if "[" not in url else url
    return re.sub(r"(?i)(password=)[^&]*", r"\1***", re.sub(r"^([\w+]+://)?.*@", r"\1***@", url))


def without_passwords(text: str) -> str:
    """Every URL in some text."""
    return re.sub(r"[\w+]+://\S*(?:@|password=)\S*", lambda found: without_password(found[0]), text)


def _is_valid(url: str) -> bool:
    parts = urlsplit(url)
    if parts.scheme in ("redis+sentinel", "rediss+sentinel"):
        return all(map(all, sentinel_hosts(url))) and bool(re.fullmatch(r"/[^/@]+(/\d*)?", parts.path))
    if parts.scheme in ("redis", "rediss"):
        return bool(parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path))
    return parts.scheme == "unix" and bool(parts.path)


def seconds(time: str | float, what: str = "budget") -> float:
    """`90s`, `10 min`, `1h30m`, `2w` or `6mo`. All but an age may also be a bare number of seconds.

    An age decides what `prune` removes for good, so nothing in it is guessed: neither a missing unit nor `M`.
    """
    text = str(time).strip()
    if re.fullmatch(_NUMBER, text) and what != "age":
        text += "s"
    parts = _TIME_PART.findall(text)
    if what == "age" and (amount := next((amount for amount, unit in parts if unit == "M"), None)):
        raise UsageError(f"ambiguous age {time!r}; write {amount}mo for months or {amount}min for minutes")
    total = sum(float(amount) * _UNITS.get(unit.lower(), math.nan) for amount, unit in parts)
    if _TIME_PART.sub("", text) or not 0 < total < math.inf:
        raise UsageError(f"malformed {what} {time!r}; write a positive time such as 90s, 10m, 1h30m, 30d, 2w or 6mo")
    return total


def share(text: str) -> float:
    """`90%`, `90` or `0.9`, as a number from 0 to 1."""
    found = re.fullmatch(rf"{_NUMBER}\s*(%?)", text.strip())
    if not found or float(found[1]) > 100:
        raise UsageError(f"malformed share {text!r}; write a percentage from 0% to 100%, such as 90% or 99.5%")
    amount = float(found[1])
    if amount == 1 and not found[2]:
        raise UsageError(f"ambiguous share {text!r}; write 1% or 100%")
    return round(amount / 100, 9) if found[2] or amount > 1 else amount


def threads(given: int | str | None = None) -> int | None:
    """The number of threads that is given, or else set in the environment. None stands for every usable core."""
    name, text = ("threads", given) if given is not None else (THREADS_VARIABLE, os.environ.get(THREADS_VARIABLE, ""))
    if not (text := str(text).strip()) and given is None:
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not 1 <= int(text) <= MOST_THREADS:
        raise UsageError(f"{name} must be a whole number from 1 to {MOST_THREADS}, not {text[:40]!r}")
    return int(text)
