"""Model time against tuning time, from bench/speed.py's results."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

_SERIES = (
    (("cold", "long"), "autotune, empty store", "o-", "tab:blue"),
    (("warm",), "autotune, store holds another size", "s-", "tab:green"),
    (("stock",), "stock BEAM=2 (band: within 3%)", "D", "tab:red"),
)


def draw(document: dict[str, Any], path: Path) -> None:
    workloads = list(document["workloads"].values())
    figure = Figure(figsize=(max(7, 3.7 * len(workloads)), 3.7), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(workloads), squeeze=False)[0], workloads):
        untuned, stock = workload["runs"][:2]
        stock_ms = stock["model_s"] * 1e3
        for kinds, label, style, colour in _SERIES:
            points = sorted((r["wall_s"], r["ratio"] * stock_ms) for r in workload["runs"] if r["kind"] in kinds)
            axes.plot([x for x, _ in points], [y for _, y in points], style, color=colour, label=label, markersize=5)
        axes.axhspan(stock_ms, 1.03 * stock_ms, color="tab:red", alpha=0.2, linewidth=0)
        axes.axhline(untuned["ratio"] * stock_ms, color="grey", linestyle="--", label="untuned")
        axes.set(title=workload["title"], xlabel="tuning time, launch to exit (s)", ylabel="model time (ms)")
        axes.set(xscale="log", ylim=(0, 1.1 * untuned["ratio"] * stock_ms))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
