"""What the user sees while a workload is being captured."""

from __future__ import annotations

import signal
import sys
from dataclasses import dataclass

import click


@dataclass(frozen=True)
class CaptureAudience:
    may_go_on: bool  # whether what ran before a Ctrl-C is worth tuning

    def progress(self, name: str, seconds: float, kernels: int) -> None:
        found = f", {kernels} kernels so far" if kernels else ""
        click.echo(f"capturing {name}: {seconds:.0f} s{found}", err=True)

    def waiting_for_jits(self, name: str, longest_s: float) -> None:
        waiting = f"going on until it has, for at most {longest_s / 60:g} minutes"
        click.echo(f"autotune: a TinyJit of {name} has not reached its steady state; {waiting}", err=True)

    def stopped_too_soon(self, name: str) -> None:
        advice = "its later steps may run other kernels, which a longer --capture-for would tune"
        click.echo(f"autotune: the steady state of a TinyJit of {name} was not seen; {advice}", err=True)

    def interrupted(self, name: str, kernels: int) -> None:
        if self.may_go_on and kernels:
            if sys.stdin is not None and sys.stdin.isatty():
                before = signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's would wait for the answer
                try:
                    if click.confirm(f"\nGo on with the {kernels} kernels that it ran?", default=True, err=True):
                        return
                finally:
                    signal.signal(signal.SIGINT, before)
            click.echo("autotune: to stop a program and tune what it ran, add --capture-for 30s", err=True)
        raise click.Abort
