"""The `autotune` command. Commands import what they need when they run, so that `autotune run` starts quickly."""

from __future__ import annotations

import sys
from types import ModuleType

import click

from autotune.cli import terminal
from autotune.errors import AutotuneError, UsageError, one_line, refuse_windows
from autotune.system import tools
from autotune.system.packages import is_left_out, missing_package

_COMMANDS = (
    *("tune", "submit", "retune", "worker", "workers", "run", "status", "cancel", "report", "compare", "replay"),
    *("policy", "ranker", "models", "store", "exporter", "doctor"),
)
INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        try:
            return getattr(_module_of(cmd_name), cmd_name)
        except ModuleNotFoundError as error:
            if not is_left_out(error):
                raise
            return _unavailable(cmd_name, error)


def _module_of(command: str) -> ModuleType:
    module: ModuleType
    match command:
        case "tune" | "submit" | "retune":
            import autotune.cli.tuning as module
        case "workers" | "status" | "cancel" | "report":
            import autotune.cli.submissions as module
        case "worker" | "exporter":
            import autotune.cli.worker as module
        case "run":
            import autotune.cli.run as module
        case "compare":
            import autotune.cli.compare as module
        case "replay":
            import autotune.cli.replay as module
        case "policy":
            import autotune.cli.policy as module
        case "ranker":
            import autotune.cli.ranker as module
        case "models":
            import autotune.cli.models as module
        case "store":
            import autotune.cli.store as module
        case _:
            import autotune.cli.doctor as module
    return module


def _unavailable(name: str, error: ModuleNotFoundError) -> click.Command:
    """Stands in for a command whose packages are not installed, so that `--help` still lists the others."""

    def refuse() -> None:
        raise error

    takes_anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, takes_anything, refuse, help="Needs the full install.", add_help_option=False)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tinygrad-autotune")
def autotune() -> None:
    """Tune tinygrad's kernels once, and let every program compile with the result."""


def main() -> None:
    tools.extend_path()
    terminal.escape_all_output()
    try:
        refuse_windows()
        code = autotune.main(prog_name="autotune", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = 2
    except click.ClickException as error:
        code = _fail(error.format_message(), error.exit_code)
    except AutotuneError as error:
        code = _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except ModuleNotFoundError as error:
        if not is_left_out(error):
            raise
        code = _fail(missing_package(str(error.name)), 1)
    except (click.Abort, KeyboardInterrupt):
        code = _fail("interrupted", INTERRUPTED)
    except OSError as error:
        code = _fail(f"{error.filename}: {error.strerror}" if error.filename else one_line(error), 1)
    sys.exit(code or 0)


def _fail(message: str, code: int) -> int:
    click.echo(f"autotune: {' '.join(message.split())}", err=True)
    return code
