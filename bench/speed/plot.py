"""Model time against tuning time, from bench/speed/'s results."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

_SERIES = (
    (("default",), "autotune, default command", "o", "tab:blue"),
    (("budget",), "autotune, other budgets", "+", "tab:blue"),
    (("opts-only",), "--opts-only", "s", "tab:orange"),
    (("stock",), "stock BEAM=2", "D", "tab:red"),
)
_LEVELS = {"untuned": ("untuned", "grey"), "pytorch": ("PyTorch", "tab:green")}


def draw(document: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(max(7, 3.3 * len(document)), 4.0), layout="constrained")
    for axes, (title, workload) in zip(figure.subplots(1, len(document), squeeze=False)[0], document.items()):
        stock = (runs := workload["runs"])[1]
        stock_ms = stock["model_s"] * 1e3
        for kinds, label, style, colour in _SERIES:
            if points := [(run["wall_s"], run["ratio"] * stock_ms) for run in runs if run["kind"] in kinds]:
                axes.plot(*zip(*points), style, color=colour, label=label, markersize=6)
        for run in (run for run in runs if run["kind"] in _LEVELS):
            label, colour = _LEVELS[run["kind"]]
            axes.axhline(run["ratio"] * stock_ms, color=colour, linestyle="--", label=label)
        axes.set(title=title, xlabel="tuning time, launch to exit (s)", ylabel="model time (ms)")
        axes.title.set_fontsize(10)
        axes.set(xscale="log", ylim=(0, 1.1 * max(run["ratio"] for run in runs) * stock_ms))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
