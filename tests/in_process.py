"""`autotune` commands in the test's own process, for tests that are about what a command does and not how it starts."""

import contextlib
import io
import logging
import signal
import sys

import pytest

from autotune import cli
from tests.support import Commands


class CommandsInProcess(Commands):
    """Signals, and settings that tinygrad reads at import, need the real processes of `Commands`."""

    def _finish(self, args, env):
        if args[0] == "run":  # it takes over its process's signals
            return super()._finish(args, env)
        out, err = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, _as_in_a_new_process(patch), pytest.raises(SystemExit) as ended:
            patch.chdir(self.folder)
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            for name, value in {"argv": ["autotune", *map(str, args)], "stdout": out, "stderr": err}.items():
                patch.setattr(sys, name, value)
            cli.main()
        return ended.value.code, out.getvalue(), err.getvalue()


@contextlib.contextmanager
def _as_in_a_new_process(patch):
    """Logs go to stderr, and what a command changes in the process is put back."""
    for name in (None, "autotune", "autotune.cautions"):
        patch.setattr(logging.getLogger(name), "handlers", [])
    level, on_sigterm = logging.getLogger("autotune").level, signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        logging.getLogger("autotune").setLevel(level)
        logging.captureWarnings(False)
        signal.signal(signal.SIGTERM, on_sigterm)
