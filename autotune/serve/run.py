"""`autotune run`: start a command, answer its lookups, and say how they went."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune import settings
from autotune.errors import UsageError, one_line
from autotune.serve.options import RELAY_VARIABLE, Options
from autotune.system import tools
from autotune.system.relay import Relay
from autotune.system.user_program import UserProgram

if TYPE_CHECKING:
    from autotune.serve.resolver import Resolver


@dataclass(frozen=True)
class Ending:
    code: int  # negative for a signal
    summary: str | None  # None if the lookup could not start
    stats: dict[str, Any]


def run(
    command: Sequence[str], url: str | None, files: Sequence[str], options: Options, say: Callable[[str], None]
) -> Ending:
    """Raises OSError if the command cannot be started.

    A bad `url` or file was asked for by name, so it stops the command from starting. No other problem does.
    """
    resolver = _resolver(url, files, options.submit_misses, say) if files else None
    url = url and settings.redis_url(url)
    ready = threading.Event()

    def answer(request: list[Any]) -> Any:
        ready.wait()
        return resolver and _answer(resolver, *request)

    def give_up(error: Exception) -> None:
        say(f"running on tinygrad's defaults: {one_line(error)}")

    with contextlib.ExitStack() as stack:
        environment, relay = tools.program_environment(), None
        try:
            url = None if resolver else settings.redis_url(url)
            relay = stack.enter_context(Relay(RELAY_VARIABLE, answer))
            environment |= relay.environment() | options.environment
        except (UsageError, OSError) as error:
            give_up(error)
        program = UserProgram(tools.locate(command, environment), environment)
        try:
            # The rest loads while the command starts, so that it costs the command no time.
            resolver = (resolver or _resolver(url, (), options.submit_misses, say)) if relay else None
        except Exception as error:  # the command is running now, and would die with this process
            give_up(error)
        ready.set()
        code = program.wait()
    if resolver is None:
        from autotune.serve.usage import Usage

        return Ending(code, None, Usage().stats(errors=1))
    resolver.close()
    return Ending(code, resolver.summary(), resolver.stats())


@contextlib.contextmanager
def serving(url: str | None) -> Iterator[dict[str, str]]:
    """What to add to a program's environment, for it to run on the store's records while this is open."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def resolver() -> Resolver:
            return stack.enter_context(contextlib.closing(_resolver(url, (), submit_misses=False)))

        with Relay(RELAY_VARIABLE, lambda request: _answer(resolver(), *request)) as relay:
            yield relay.environment()


def _resolver(
    url: str | None, files: Sequence[str], submit_misses: bool, say: Callable[[str], None] = lambda news: None
) -> Resolver:
    from autotune.serve.resolver import Resolver

    return Resolver(url, files, submit_misses, say=say)


def _answer(resolver: Resolver, *request: Any) -> Any:
    from autotune.serve import requests

    return requests.answer(resolver, *request)
