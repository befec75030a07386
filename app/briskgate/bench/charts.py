"""The two kinds of chart that reports have, as PNG. A plotting library would add 80 MB."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

ACCENT = "#0b6bcb"
PLAIN = "#6b7280"
FAINT = "#e5e7eb"
FONT = ImageFont.load_default(28)
LINE = 48  # pixels, of a drawing that is then halved to smooth its edges
PLOT_WIDTH = 1200
PLOT_HEIGHT = 640
MOST_TICKS = 8


class Bar(NamedTuple):
    label: str
    length: float
    value: str
    is_accented: bool


class Point(NamedTuple):
    x: float
    y: float
    label: str
    is_accented: bool


class Canvas:
    def __init__(self, title: str, width: float, height: float) -> None:
        width = max(width, _width([title]) + 2 * LINE)
        self._image = Image.new("RGB", (int(width), int(height)), "white")
        self.draw = ImageDraw.Draw(self._image)
        self.write(LINE, LINE, title, color=ACCENT)

    def write(self, x: float, y: float, text: str, align: str = "l", color: str = "black") -> None:
        """`y` is the text's middle, and `x` its left, middle or right: l, m or r."""
        self.draw.text((x, y), _one_line(text), color, FONT, anchor=f"{align}m")

    def to_png(self) -> bytes:
        self._image.reduce(2).save(file := io.BytesIO(), "png")
        return file.getvalue()


def bar_chart(title: str, panels: Mapping[str, Sequence[Bar]]) -> bytes:
    """Each panel has a heading and a scale of its own."""
    all_bars = [bar for bars in panels.values() for bar in bars]
    left = 2 * LINE + _width([bar.label for bar in all_bars])
    width = left + PLOT_WIDTH + _width([bar.value for bar in all_bars]) + LINE
    canvas = Canvas(title, width, LINE * (2 + 1.5 * len(panels) + len(all_bars)))
    y = float(LINE)
    for heading, bars in panels.items():
        y += 1.5 * LINE
        canvas.write(left, y, heading)
        longest = max(bar.length for bar in bars) or 1
        for bar in bars:
            y += LINE
            right = left + PLOT_WIDTH * bar.length / longest
            corners = (left, y - 0.4 * LINE, right, y + 0.4 * LINE)
            canvas.draw.rectangle(corners, ACCENT if bar.is_accented else PLAIN)
            canvas.write(left - LINE / 4, y, bar.label, "r")
            canvas.write(right + LINE / 4, y, bar.value)
    return canvas.to_png()


def scatter_chart(
    title: str,
    x_title: str,
    y_title: str,
    points: Sequence[Point],
    y_limit: float,
    legend: Sequence[str] = (),
) -> bytes:
    """A line marks `y_limit`, and the legend's lines go beside the plot."""
    left = 3 * LINE
    right = left + PLOT_WIDTH
    top = 3.5 * LINE
    bottom = top + PLOT_HEIGHT
    height = max(bottom, top + LINE * len(legend)) + 2.5 * LINE
    canvas = Canvas(title, right + 2 * LINE + _width(legend), height)
    x_ticks = _ticks([point.x for point in points])
    y_ticks = _ticks([y_limit, *(point.y for point in points)])

    def to_x(value: float) -> float:
        return left + PLOT_WIDTH * (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])

    def to_y(value: float) -> float:
        return bottom - PLOT_HEIGHT * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])

    for tick in x_ticks:
        canvas.draw.line((to_x(tick), top, to_x(tick), bottom), FAINT, 2)
        canvas.write(to_x(tick), bottom + LINE * 0.7, f"{tick:g}", "m")
    for tick in y_ticks:
        canvas.draw.line((left, to_y(tick), right, to_y(tick)), FAINT, 2)
        canvas.write(left - LINE / 2, to_y(tick), f"{tick:g}", "r")
    canvas.write((left + right) / 2, bottom + 1.7 * LINE, x_title, "m")
    canvas.write(LINE, top - 1.3 * LINE, y_title)
    canvas.draw.line((left, to_y(y_limit), right, to_y(y_limit)), ACCENT, 2)
    canvas.write(left + LINE / 4, to_y(y_limit) - LINE / 2, f"Limit, {y_limit:g}", color=ACCENT)
    for x, y, label, is_accented in points:
        canvas.draw.circle((to_x(x), to_y(y)), LINE / 5, ACCENT if is_accented else PLAIN)
        canvas.write(to_x(x), to_y(y) - LINE * 0.6, label, "m")
    for index, line in enumerate(legend):
        canvas.write(right + LINE, top + LINE * index, line)
    return canvas.to_png()


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values and 0."""
    low = min(0, *values)
    high = max(0, *values)
    least_step = (high - low or 1) / MOST_TICKS
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= least_step)
    return [step * n for n in range(math.floor(low / step), math.floor(high / step) + 2)]


def _width(texts: Sequence[str]) -> float:
    return max((FONT.getlength(_one_line(text)) for text in texts), default=0)


def _one_line(text: str) -> str:
    """The font has only ASCII, so the rest is escaped, which still tells names apart."""
    return " ".join(text.split()).encode("ascii", "backslashreplace").decode()
