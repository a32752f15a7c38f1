"""Answer what the hook of another process asks through a relay. `client.py` is the other end."""

from __future__ import annotations

from typing import Any

from autotune.db import wire
from autotune.errors import AutotuneError
from autotune.model.target import Target
from autotune.model.workload import Workload
from autotune.serve.offers import Question, Reply, Runs
from autotune.serve.resolver import Resolver


def answer(resolver: Resolver, method: str, *args: Any) -> Any:
    match method:
        case "offers":
            return wire.pack(Reply(tuple(resolver.offers(wire.unpack(Question, *args)))))
        case "report":
            return resolver.report([Runs(*each) for each in args[0]])
        case "problem":
            return resolver.failed(*args)
        case "say":
            return resolver.say(args[0])
        case "stats":
            return resolver.stats()
        case "submit":
            return resolver.submit(wire.unpack(Target, args[0]), wire.unpack(Workload, args[1]))
        case "add_file":
            return _why_not_added(resolver, args[0].decode(errors="surrogateescape"))
    raise ValueError(f"unknown request {method!r}")


def _why_not_added(resolver: Resolver, path: str) -> bytes:
    try:
        resolver.add_file(path)
    except AutotuneError as error:
        return str(error).encode(errors="replace")
    return b""
