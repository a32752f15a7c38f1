"""A redis-py client for a checked URL. redis-py has no URL for Sentinel, so that form is taken apart here."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.connection import parse_url

from autotune import settings


def client(url: str, library: Any = redis, **options: Any) -> Any:
    """`library` is redis or redis.asyncio. Raises ValueError or TypeError for an option that it does not know."""
    options["protocol"] = 2
    scheme, _, sentinel = (parts := urlsplit(url)).scheme.partition("+")
    if not sentinel:
        return library.Redis.from_url(url, **options)
    service, _, database = parts.path.strip("/").partition("/")
    credentials = "".join(parts.netloc.rpartition("@")[:2])
    master: dict[str, Any] = {**options, **parse_url(f"{scheme}://{credentials}master/{database}?{parts.query}")}
    del master["host"]
    if master.pop("connection_class", None):
        master["ssl"] = True
    shared = {name: value for name, value in master.items() if name.startswith(("socket_", "ssl", "protocol"))}
    own = {name: master.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinels = library.Sentinel(settings.sentinel_hosts(url), sentinel_kwargs=shared | own)
    return sentinels.master_for(unquote(service), **master)
