"""The roofline as SVG: each kernel's arithmetic rate against its arithmetic per byte, under the device's limits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from autotune.cli import report_text
from autotune.fleet.status import KernelReport
from autotune.model.kernel import short_id
from autotune.model.target import Peaks

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 860, 480, 70, 840, 24, 432
_FORWARD, _BACKWARD = "#1f6fd0", "#d9730d"
_LEAST_SHARE = 0.001  # smaller kernels take little more than a launch, and would only stretch the axes
_MOST_NAMED = 8
_HALO = 'stroke="#fff" stroke-width="3" paint-order="stroke"'
_NAME_WIDTH, _NAME_HEIGHT = 62, 13


class _Dot(NamedTuple):
    kernel: KernelReport
    per_byte: float
    gflops: float


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, over whole powers of ten."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> _Axis:
        return cls(math.floor(math.log10(min(values) / 1.5)), math.ceil(math.log10(max(values) * 1.5)), start, end)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]

    def at(self, value: float) -> float:
        return round(self.start + (math.log10(value) - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def svg(peaks: Peaks, kernels: Sequence[KernelReport]) -> str:
    """The kernels come heaviest first. It is "" if there is nothing to draw."""
    dots = [
        _Dot(each, each.flops_per_byte, each.flops_per_byte * each.gb_per_s)
        for each in kernels
        if each.flops_per_byte and each.gb_per_s and each.share >= _LEAST_SHARE
    ]
    if not (dots and peaks.flops > 0 and peaks.memory > 0):
        return ""
    top = peaks.flops / 1e9
    slopes = {"memory": peaks.memory / 1e9} | {
        f"{size / 2**20:.3g} MB of cache": rate / 1e9 for size, rate in peaks.caches
    }
    x = _Axis.around([*(dot.per_byte for dot in dots), *(top / rate for rate in slopes.values())], _LEFT, _RIGHT)
    y = _Axis.around([*(dot.gflops for dot in dots), top, top / 10], _BOTTOM, _TOP)
    shapes = "".join((*_grid(x, y), *_roofs(x, y, top, slopes), *_circles(x, y, dots)))
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" aria-label="Roofline">{shapes}</svg>'


def _grid(x: _Axis, y: _Axis) -> Iterator[str]:
    for tick in x.ticks:
        yield f'<line x1="{x.at(tick)}" x2="{x.at(tick)}" y1="{_TOP}" y2="{_BOTTOM}" stroke="#dde2e8"/>'
        yield f'<text x="{x.at(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:g}</text>'
    for tick in y.ticks:
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y.at(tick)}" y2="{y.at(tick)}" stroke="#dde2e8"/>'
        yield f'<text x="{_LEFT - 8}" y="{y.at(tick)}" dy="4" text-anchor="end">{tick:g}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 8}" text-anchor="middle">operations per byte</text>'
    yield f'<text transform="translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)" text-anchor="middle">GFLOPS</text>'


def _roofs(x: _Axis, y: _Axis, top: float, slopes: dict[str, float]) -> Iterator[str]:
    corner = x.at(top / max(slopes.values()))
    yield f'<line x1="{corner}" x2="{_RIGHT}" y1="{y.at(top)}" y2="{y.at(top)}" stroke="#1c2430" stroke-width="2"/>'
    yield f'<text x="{_RIGHT - 4}" y="{y.at(top) - 7}" text-anchor="end">float32: {top:.0f} GFLOPS</text>'
    named_at: list[float] = []
    for name, rate in slopes.items():
        first = max(x.ticks[0], y.ticks[0] / rate)
        x1, y1, x2, y2 = x.at(first), y.at(first * rate), x.at(top / rate), y.at(top)
        style = 'stroke-width="2"' if name == "memory" else 'stroke-dasharray="4 4"'
        yield f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="#1c2430" {style}/>'
        if all(abs(x2 - other) > 2 * _NAME_HEIGHT for other in named_at):  # or two names would overlap
            named_at.append(x2)
            place = f"translate({x1} {y1}) rotate({math.degrees(math.atan2(y2 - y1, x2 - x1)):.1f})"
            yield f'<text transform="{place}" x="10" y="-4">{name}: {rate:.0f} GB/s</text>'


def _circles(x: _Axis, y: _Axis, dots: Sequence[_Dot]) -> Iterator[str]:
    names: dict[tuple[float, float], str] = {}
    for kernel, per_byte, gflops in dots:
        across, down, radius = x.at(per_byte), y.at(gflops), max(2.5, 28 * math.sqrt(kernel.share))
        its_id, colour = escape(short_id(kernel.kernel)), _BACKWARD if kernel.backward else _FORWARD
        about = f"{kernel.label} {kernel.shape} {report_text.line_of(kernel)}".strip()
        title = f"{its_id} {escape(about)}: {kernel.share:.1%} of the time, {report_text.limit_of(kernel)}"
        yield (
            f'<circle cx="{across}" cy="{down}" r="{radius:.1f}" fill="{colour}" fill-opacity=".55" stroke="{colour}">'
            f"<title>{title}</title></circle>"
        )
        left = min(across + radius + 3, _WIDTH - _NAME_WIDTH)
        is_free = all(abs(left - a) > _NAME_WIDTH or abs(down - d) > _NAME_HEIGHT for a, d in names)
        if is_free and len(names) < _MOST_NAMED:
            names[left, down] = its_id
    for (left, down), its_id in names.items():  # last, so that no circle hides one
        yield f'<text x="{left:.1f}" y="{down}" dy="4" {_HALO}>{its_id}</text>'
    if any(dot.kernel.backward for dot in dots):
        for name, colour, down in (("forward", _FORWARD, _BOTTOM - 34), ("backward", _BACKWARD, _BOTTOM - 16)):
            yield f'<rect x="{_RIGHT - 90}" y="{down - 9}" width="10" height="10" fill="{colour}"/>'
            yield f'<text x="{_RIGHT - 74}" y="{down}">{name}</text>'
