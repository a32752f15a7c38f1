"""What is attached to tinygrad in this process: one source of records, and the hook that asks it."""

from __future__ import annotations

import atexit
import contextlib
import os
from typing import TYPE_CHECKING, Any

from autotune import settings
from autotune.compiler import llm_app, version
from autotune.errors import AutotuneError, UsageError
from autotune.serve.client import Client
from autotune.serve.options import CAPTURE_VARIABLE, RELAY_VARIABLE, Options
from autotune.system.cores import usable_cores

if TYPE_CHECKING:
    from autotune.serve.resolver import Resolver
    from autotune.serve.steps import Steps


def tell(message: object) -> None:
    """As a warning, since that is all that a program with no logging set up shows."""
    import logging

    logging.getLogger("autotune").warning("autotune: %s", message)


class Attachment:
    def __init__(self) -> None:
        self.source: Client | Resolver | None = None  # it stays after `close`, for its stats
        self.options = Options()
        self.files: dict[str, Options] = {}  # the paths that `enable` was given, each with the switches of its call
        self.threads: int | None = None  # the last number that `enable` was given
        self._steps: Steps | None = None
        self._undo = contextlib.ExitStack()

    @property
    def is_on(self) -> bool:
        return self._steps is not None

    def use_redis(self, url: str | None, options: Options) -> None:
        """It takes the place of an earlier Redis, and of that call's switches."""
        from autotune.serve.resolver import Resolver

        if url is None and RELAY_VARIABLE in os.environ:
            self.use(Client(os.environ[RELAY_VARIABLE]), options.joined(Options.of(os.environ)))
        else:
            self.use(Resolver(url, submit_misses=options.submit_misses, warn=tell, say=tell), options)

    def use(self, source: Client | Resolver, options: Options) -> None:
        """Change to another source, which is given the files too."""
        for path in self.files:
            try:
                source.add_file(path)
            except AutotuneError as error:
                tell(error)
        self._detach()
        self._hook(source, options.joined(*self.files.values(), Options(exact=Options.of(os.environ).exact)))

    def add_file(self, path: str, options: Options) -> None:
        """Raises FormatError for a bad file, and then changes nothing."""
        if self.source and self.is_on and self.source.add_file(path):
            self.files[path] = options
            if self.options.joined(options) != self.options:
                self._hook(self.source, self.options.joined(options))
            elif self._steps:
                self._steps.ask_again()
            return
        from autotune.serve.resolver import Resolver

        self.use(Resolver(None, [path], warn=tell, say=tell), options)
        self.files[path] = options

    def use_threads(self, threads: int | None) -> None:
        """It holds until `close`. None stands for AUTOTUNE_THREADS, or else every core."""
        from autotune.compiler.device.thread_pool import POOL

        assert self.source is not None
        POOL.warn, self.threads = self.source.failed, threads
        try:
            POOL.use(settings.threads(threads) or usable_cores())
        except UsageError as error:
            self.source.failed(f"{error}; kernels run on every core")
            self.threads = usable_cores()
            POOL.use(self.threads)

    def stats(self) -> dict[str, Any] | None:
        if self._steps:
            self._steps.report(wait=True)
        return self.source.stats() if self.source else None

    def close(self) -> None:
        self._detach()
        self.files, self.threads = {}, None

    def _detach(self) -> None:
        was_on, self._steps = self.is_on, None
        self._undo.close()
        if self.source and was_on:
            self.source.close()

    def _hook(self, source: Client | Resolver, options: Options) -> None:
        from autotune.compiler.device.thread_pool import POOL
        from autotune.compiler.runtime import onnx_constants, origins, start_up, symbolic_sizes
        from autotune.serve.offers import RecordSource
        from autotune.serve.steps import Steps

        self._undo.close()
        self.source, self.options = source, options
        self.use_threads(self.threads)
        POOL.bind_what_tinygrad_loads(self._undo)
        llm_app.make_importable()
        start_up.keep_the_cpu_s_own_programs(self._undo)
        symbolic_sizes.remember(self._undo)
        onnx_constants.read_directly(self._undo)
        if CAPTURE_VARIABLE not in os.environ:  # a capture follows each operation through the scheduler, to its line
            start_up.keep_schedules(self._undo)
        self._undo.callback(origins.stop_recording)
        origins.start_recording()
        asked: RecordSource = source
        if options.submit_misses:
            from autotune.serve.misses import Misses

            asked = self._undo.enter_context(contextlib.closing(Misses(source)))
        self._steps = Steps(asked, options)
        self._undo.callback(self._steps.close)


current = Attachment()
atexit.register(current.close)


def start(address: str, options: Options | None = None) -> None:
    """Attach the hook, which then asks the process that listens at this address."""
    try:
        version.require_supported()
    except AutotuneError as error:
        Client(address).failed(str(error))
        return
    current.use(Client(address), options or Options.of(os.environ))
