"""Answer what the hook of another process asks through a relay. `client.py` is the other end."""

from __future__ import annotations

from typing import Any

from autotune.compiler.serving.offers import Reply, Runs
from autotune.db import wire
from autotune.errors import AutotuneError
from autotune.lookup import older_hooks
from autotune.lookup.resolver import Resolver
from autotune.types import Target, Workload


def answer(resolver: Resolver, method: str, *args: Any) -> Any:
    match method:
        case "offers":
            return wire.pack(Reply(tuple(resolver.offers(older_hooks.read_question(*args)))))
        case "report":
            return resolver.report([Runs(*each) for each in args[0]])
        case "problem":
            return resolver.failed(*args)
        case "say":
            return resolver.say(args[-1])
        case "stats":
            return resolver.stats()
        case "submit":
            return resolver.submit(wire.unpack(Target, args[0]), wire.unpack(Workload, args[1]))
        case "add_file":
            return _why_not_added(resolver, args[-1].decode(errors="surrogateescape"))
    return older_hooks.answer(resolver, method, *args)


def _why_not_added(resolver: Resolver, path: str) -> bytes:
    try:
        resolver.add_file(path)
    except AutotuneError as error:
        return str(error).encode(errors="replace")
    return b""
