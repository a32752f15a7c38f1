"""A submission's report as one HTML page, with no script and nothing to fetch. All outside text is escaped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from autotune.cli import report_text, roofline_plot
from autotune.fleet import status
from autotune.fleet.status import KernelReport, TargetReport
from autotune.fleet.submissions import Submissions
from autotune.model.kernel import short_id
from autotune.model.record import Pair
from autotune.model.submission import Submission
from autotune.model.target import Target
from autotune.model.text import show_seconds
from autotune.model.trial import Outcome
from autotune.store import Store

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1280px; margin: 2em auto; padding: 0 1em; color: #1c2430 }
h1, h2, p { overflow-wrap: anywhere } h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 2em }
table { border-collapse: collapse } .wide { overflow-x: auto } .wide table { width: 100% }
th, td { padding: .3em .6em; text-align: left; border-bottom: 1px solid #dde2e8 }
td.number, th.number { text-align: right; white-space: nowrap } code { font-size: .8em }
.bar { height: 7px; min-width: 1px; margin: 2px 0 } .before { background: #a8b2bf } .after { background: #1f6fd0 }
summary { cursor: pointer; padding: .4em .6em } small { color: #4a5565 } .wide td:last-child { overflow-wrap: anywhere }
svg { max-width: 100%; height: auto } svg text { font-size: 12px; fill: #4a5565 }
"""
_COLUMNS = (
    *("id", "#share", "kernel", "#calls", "#before", "#after", "before (grey) and after (blue)"),
    *("#GFLOPS", "#GB/s", "#of its limit", "#refused", "winner"),
)
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 680, 260, 75, 40


def render(store: Store, submissions: Submissions, submission_id: str, every: bool = False) -> str:
    report, submission = status.report(store, submissions, submission_id), submissions.get(submission_id)
    hardware = {str(account.target): account.target for account in submissions.ledger(submission_id).accounts.values()}
    parts = [
        f"<h1>{escape(report.workload)}</h1>",
        _paragraph(f"Submission {report.id}, {report.strategy} search: {report.detail or report.state}."),
    ]
    for target in report.targets:
        times = "{} by default and {} tuned".format(*report_text.totals(target))
        failures = _failures(store, submission, hardware[target.target], target)
        parts += [
            f"<h2>{escape(target.target)}</h2>",
            _paragraph(
                f"{target.speedup:.2f}x faster: {times}, after {target.trials} trials in {target.spent_s:.0f} s."
            ),
            "<h3>Time per kernel, over all its calls</h3>",
            _kernels(target, every),
            *map(_paragraph, report_text.notes(target)),
            "<h3>Roofline</h3>",
            *_roofline(target),
            "<h3>Model time against tuning time</h3>",
            _chart(timeline(submissions, submission_id, target)),
            "<h3>Failures by cause</h3>",
            _table(("cause", "#count"), ((escape(cause), count) for cause, count in failures.most_common()))
            if failures
            else _paragraph("None."),
        ]
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>autotune: {escape(report.workload)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def timeline(submissions: Submissions, submission_id: str, target: TargetReport) -> list[tuple[float, float]]:
    """The model's time after each new record, worked back from where it stands now."""
    weights: Counter[str] = Counter()
    for kernel in target.kernels:
        weights[kernel.kernel] += kernel.counted_calls * (kernel.default_s or 0)  # type: ignore[assignment]
    model_s, points = target.tuned_s, [(target.spent_s, target.tuned_s)]
    for event in submissions.events_newest_first(submission_id):
        if event[b"kind"] == b"record" and event[b"target"].decode() == target.target:
            spent_s = float(event.get(b"spent_s", 0))
            points.append((spent_s, model_s))
            model_s += weights[event[b"kernel"].decode()] * float(event.get(b"saved", 0))
            points.append((spent_s, model_s))
    return [(0.0, model_s), *reversed(points)]


def _failures(store: Store, submission: Submission, hardware: Target, target: TargetReport) -> Counter[str]:
    trials = (trial for entry in submission.entries for trial in store.trials(Pair.of(entry, hardware)))
    causes = Counter(f"candidate {trial.outcome}" for trial in trials if trial.outcome is not Outcome.TIMED)
    causes.update(f"kernel skipped: {kernel.reason}" for kernel in target.kernels if kernel.reason)
    causes.update(f"kernel refused: {refusal}" for refusal in submission.refused)
    return causes


def _kernels(target: TargetReport, every: bool) -> str:
    shown, tail = report_text.by_time_left(target, every)
    longest = max((kernel.counted_calls * (kernel.default_s or 0) for kernel in target.kernels), default=0) or 1

    def table(kernels: Sequence[KernelReport]) -> str:
        return f'<div class="wide">{_table(_COLUMNS, (_row(each, longest) for each in kernels))}</div>'

    summary = f"{len(tail)} more, with {sum(kernel.share for kernel in tail):.1%} of the time"
    return table(shown) + (f"<details><summary>{summary}</summary>{table(tail)}</details>" if tail else "")


def _row(kernel: KernelReport, longest_s: float) -> Sequence[object]:
    totals = [None if seconds is None else kernel.calls * seconds for seconds in (kernel.default_s, kernel.tuned_s)]
    bars = "".join(
        f'<div class="bar {name}" style="width:{140 * min(1, (seconds or 0) / longest_s):.0f}px"></div>'
        for name, seconds in zip(("before", "after"), totals)
    )
    return (
        f"<code>{escape(short_id(kernel.kernel))}</code>",
        f"{kernel.share:.1%}",
        f"{escape(kernel.label)} {escape(kernel.shape)}<br><small>{escape(report_text.line_of(kernel))}</small>",
        *(kernel.calls, *report_text.times_of(kernel, kernel.calls), bars),
        *(report_text.rate(kernel.gflops), report_text.rate(kernel.gb_per_s), report_text.limit_of(kernel)),
        *(kernel.refused, escape(report_text.winner_of(kernel))),
    )


def _roofline(target: TargetReport) -> list[str]:
    if not (target.peaks and (plot := roofline_plot.svg(target.peaks, report_text.by_time_left(target, True)[0]))):
        return [_paragraph("No worker has measured both this target's limits and these kernels' work.")]
    reading = (
        "Each circle is a kernel, and its area is its share of the time. One far below its roof has the most to gain"
    )
    cached = "; one whose data stays in a cache may lie above memory's" if target.peaks.caches else ""
    return [_paragraph(f"{report_text.limits(target.peaks)}."), plot, _paragraph(f"{reading}{cached}.")]


def _chart(points: Sequence[tuple[float, float]]) -> str:
    longest, slowest = (max(values) or 1 for values in zip(*points))
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - _MARGIN

    def x(share: float) -> str:
        return f"{_LEFT + share * (right - _LEFT):.1f}"

    def y(share: float) -> str:
        return f"{bottom - share * (bottom - 12):.1f}"

    grid = "".join(
        f'<line x1="{_LEFT}" x2="{right}" y1="{y(share)}" y2="{y(share)}" stroke="#dde2e8"/>'
        f'<text x="{_LEFT - 8}" y="{y(share)}" dy="4" text-anchor="end">{show_seconds(share * slowest)}</text>'
        f'<text x="{x(share)}" y="{bottom + 18}" text-anchor="middle">{share * longest:.3g} s</text>'
        for share in (0, 0.25, 0.5, 0.75, 1)
    )
    line = " ".join(f"{x(spent / longest)},{y(model / slowest)}" for spent, model in points)
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" aria-label="Model time">'
        f'{grid}<polyline points="{line}" fill="none" stroke="#1f6fd0" stroke-width="2"/>'
        f'<text x="{x(0.5)}" y="{_HEIGHT - 3}" text-anchor="middle">worker time</text></svg>'
    )


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells are HTML already. A column that starts with `#` holds numbers."""
    classes = [' class="number"' if column.startswith("#") else "" for column in columns]
    head = "".join(f"<th{kind}>{column.lstrip('#')}</th>" for kind, column in zip(classes, columns))
    body = "".join(f"<tr>{''.join(f'<td{kind}>{cell}</td>' for kind, cell in zip(classes, row))}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"
