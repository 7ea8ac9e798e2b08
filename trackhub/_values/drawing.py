"""Rich values as pictures, drawn with Pillow alone."""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Sequence
from typing import Any

from trackhub._base.public import public
from trackhub._values.base import Value
from trackhub._values.confusion import ConfusionMatrix
from trackhub._values.curve import Curve
from trackhub._values.histogram import Histogram
from trackhub._values.image import Image
from trackhub._values.table import Table

_INK, _GRID, _BLUE, _DARK_BLUE = "#202428", "#e2e5e9", "#2b6cb8", "#0b3a75"
# Indexes 0 to 254 run from ink to white, so that the edges of letters blend as they would in gray.
_INDEXES = {_INK: 0, _GRID: 224, "white": 254, _BLUE: 255}
_PALETTE = bytes(
    ink + (255 - ink) * index // 254 for index in range(255) for ink in bytes.fromhex(_INK[1:])
) + bytes.fromhex(_BLUE[1:])
# Dashboards show pictures at about half their size, so the font is large.
_FONT_SIZE = 22
_MAX_NUMBERED_CLASSES = 25
_MAX_LABELS = 100
_SHEET_IMAGES, _SHEET_SIDE = 64, 192


@public("trackhub.plugin")
def as_image(value: Value) -> Image:
    """Return an Image as it is, and draw a Histogram, ConfusionMatrix or Curve as a PNG.

    A Table with images becomes a grid of the first 64, each labelled with its column's name and its row's index.

    A matrix of up to 25 classes shows its numbers, and one of up to 100 shows every label. Characters that the
    machine's DejaVu Sans or Arial font lacks appear as boxes.
    """
    if isinstance(value, Image):
        return value
    if isinstance(value, Histogram):
        return _histogram(value).image()
    if isinstance(value, Curve):
        return _curve(value).image()
    if isinstance(value, ConfusionMatrix):
        return _matrix(value).image()
    if isinstance(value, Table) and value.images:
        return _sheet(value).image()
    raise TypeError(f"as_image() cannot draw a value of type {type(value).__name__}.")


@functools.cache
def _font(size: int) -> Any:
    from PIL import ImageFont

    # Pillow's own font has little beyond ASCII.
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        with contextlib.suppress(OSError, ImportError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _shortened(text: str, length: int) -> str:
    text = " ".join(text.split())
    # Keep the end of the text, since that is where long names tend to differ.
    return text if len(text) <= length else f"{text[: length - 11]}...{text[-8:]}"


@functools.lru_cache(maxsize=1024)
def _rendered_text(text: str, anchor: str, size: int) -> tuple[Any, int, int]:
    """Return a text's mask and its offset from the anchor. Cached, since rendering is slow and most texts recur."""
    from PIL import Image as Pillow
    from PIL import ImageChops, ImageDraw

    left, top, right, bottom = map(int, _font(size).getbbox(text, anchor=anchor))
    mask = Pillow.new("L", (right - left + 1, bottom - top + 1))
    ImageDraw.Draw(mask).text((-left, -top), text, fill=255, font=_font(size), anchor=anchor)
    # Thicken the strokes. Some dashboards shrink a picture by dropping pixels, and thin strokes would vanish.
    if size >= _FONT_SIZE - 2:
        moved = ImageChops.screen(ImageChops.offset(mask, 1, 0), ImageChops.offset(mask, 0, 1))
        mask = ImageChops.screen(mask, moved)
    return mask, left, top


@functools.lru_cache(maxsize=1024)
def _length(text: str, size: int = _FONT_SIZE) -> float:
    return float(_font(size).getlength(text))


class _Canvas:
    def __init__(self, width: int, height: int, *, indexed: bool = False) -> None:
        """An indexed canvas takes only the colours in `_INDEXES`, and is several times quicker to encode."""
        from PIL import Image as Pillow
        from PIL import ImageDraw

        self._indexed = indexed
        self.picture = Pillow.new("L" if indexed else "RGB", (width, height), self.color("white"))
        self.draw = ImageDraw.Draw(self.picture)

    def color(self, name: str) -> str | int:
        return _INDEXES[name] if self._indexed else name

    def text(
        self, x: float, y: float, text: str, anchor: str, size: int = _FONT_SIZE, color: str = _INK
    ) -> None:
        mask, left, top = _rendered_text(text, anchor, size)
        self.picture.paste(self.color(color), (round(x) + left, round(y) + top), mask)

    def upright_text(self, x: float, top: float, text: str, size: int = _FONT_SIZE) -> None:
        """Write from bottom to top, centred on `x` and ending at `top`."""
        mask, _, above = _rendered_text(text, "lm", size)
        self.picture.paste(self.color(_INK), (round(x) + above, round(top)), mask.rotate(90, expand=True))

    def image(self) -> Image:
        if self._indexed:
            self.picture.putpalette(_PALETTE)
        return Image(self.picture)


class _Axis:
    """An axis for a range of values. It has ticks at round numbers, and maps each value to a place from 0 to 1."""

    def __init__(self, low: float, high: float) -> None:
        # Clamp the range well inside what a float can hold, so that the arithmetic below cannot overflow.
        low, high = (min(max(each, -1e300), 1e300) for each in (low, high))
        if high - low <= max(abs(low) * 1e-12, 1e-300):
            margin = abs(low) * 0.05 if abs(low) > 1e-290 else 0.5
            low, high = low - margin, high + margin
        self._low, self._span = low, high - low
        power = 10.0 ** math.floor(math.log10(self._span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if self._span / (power * factor) <= 6.5)
        marks = range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
        digits = max(6, 2 + math.ceil(math.log10(max(abs(low), abs(high)) / step)))
        self.ticks = [(mark * step, f"{mark * step:.{digits}g}") for mark in marks]

    def place(self, value: float) -> float:
        return 0.02 + 0.96 * min(max((value - self._low) / self._span, 0), 1)


class _Chart(_Canvas):
    def __init__(self, x: _Axis, y: _Axis, x_label: str, y_label: str, *, indexed: bool = False) -> None:
        super().__init__(800, 560, indexed=indexed)
        self._x, self._y = x, y
        widest_x, widest_y = (max(_length(text) for _, text in each.ticks) for each in (x, y))
        self._left, self._right = max(60 + widest_y, widest_x / 2), 790 - widest_x / 2
        self._top, self._bottom = 16, 480
        every = math.ceil((widest_x + 16) * len(x.ticks) / (self._right - self._left))
        for value, text in x.ticks[::every]:
            across, _ = self.at(value, 0)
            self.draw.line((across, self._top, across, self._bottom), self.color(_GRID), 2)
            self.text(across, self._bottom + 8, text, "ma")
        for value, text in y.ticks:
            _, down = self.at(0, value)
            self.draw.line((self._left, down, self._right, down), self.color(_GRID), 2)
            self.text(self._left - 8, down, text, "rm")
        self.draw.rectangle(
            (self._left, self._top, self._right, self._bottom), outline=self.color(_INK), width=2
        )
        self.text((self._left + self._right) / 2, 536, _shortened(x_label, 48), "mm")
        y_label = _shortened(y_label, 34)
        self.upright_text(22, (self._top + self._bottom - _length(y_label)) / 2, y_label)

    def at(self, x: float, y: float) -> tuple[float, float]:
        return (
            self._left + self._x.place(x) * (self._right - self._left),
            self._bottom - self._y.place(y) * (self._bottom - self._top),
        )

    def line(self, points: Sequence[tuple[float, float]]) -> None:
        from PIL import Image as Pillow
        from PIL import ImageDraw

        # Pillow draws jagged lines, so this one is drawn larger and scaled down.
        scale = 3
        mask = Pillow.new("L", (self.picture.width * scale, self.picture.height * scale))
        draw = ImageDraw.Draw(mask)
        scaled = [(x * scale, y * scale) for x, y in points]
        draw.line(scaled, 255, 3 * scale)
        radius = (5 if len(points) <= 30 else 1.4) * scale
        for x, y in scaled:
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), 255)
        self.picture.paste(_BLUE, (0, 0), mask.reduce(scale))


def _histogram(histogram: Histogram) -> _Canvas:
    edges, counts = histogram.edges, histogram.counts
    chart = _Chart(_Axis(edges[0], edges[-1]), _Axis(0, max(counts) or 1), "value", "count", indexed=True)
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        if count:
            (left, top), (right, bottom) = chart.at(low, count), chart.at(high, 0)
            gap = 2 if right - left > 6 else 0
            chart.draw.rectangle((left, min(top, bottom - 1), right - gap, bottom), chart.color(_BLUE))
    return chart


def _curve(curve: Curve) -> _Canvas:
    x, y = (min(curve.x), max(curve.x)), (min(curve.y), max(curve.y))
    # Fix the y axis of a precision-recall or ROC curve, so that its pictures can be compared from step to step.
    if x == (0, 1) and y[0] >= 0 and y[1] == 1:
        y = (0, 1)
    chart = _Chart(_Axis(*x), _Axis(*y), curve.x_label, curve.y_label)
    chart.line([chart.at(*point) for point in zip(curve.x, curve.y, strict=True)])
    return chart


def _matrix(matrix: ConfusionMatrix) -> _Canvas:
    cells, size = matrix.cells, len(matrix.labels)
    cell = max(480 // size, 44) if size <= _MAX_NUMBERED_CLASSES else max(1400 // size, 1)
    side = cell * size
    every = 1 if size <= _MAX_LABELS else math.ceil(size / 50)
    font_size = min(_FONT_SIZE, cell * every - 2)
    labels = {index: _shortened(matrix.labels[index], 24) for index in range(0, size, every)}
    widest = math.ceil(max(_length(label, font_size) for label in labels.values()))
    upright = widest > cell * every - 8
    left, top = 60 + widest, 20
    bottom = top + side + 8 + (widest if upright else font_size + 4)
    peak = 1 if matrix.normalize else max(map(max, cells)) or 1
    scale = [_number(peak * share, matrix.normalize) for share in (1, 0)]

    canvas = _Canvas(left + side + 70 + int(_length(scale[0])), bottom + 52)
    canvas.picture.paste(_shades(cells, peak, side, side), (left, top))
    canvas.draw.rectangle((left - 2, top - 2, left + side + 1, top + side + 1), outline=_INK, width=2)
    for index, label in labels.items():
        middle = (index + 0.5) * cell
        canvas.text(left - 8, top + middle, label, "rm", font_size)
        if upright:
            canvas.upright_text(left + middle, top + side + 8, label, font_size)
        else:
            canvas.text(left + middle, top + side + 8, label, "ma", font_size)
    canvas.text(left + side / 2, bottom + 24, "predicted", "mm")
    canvas.upright_text(22, top + side / 2 - 32, "actual")
    legend = [[peak * level / 255] for level in range(255, -1, -1)]
    canvas.picture.paste(_shades(legend, peak, 20, side), (left + side + 24, top))
    canvas.text(left + side + 52, top, scale[0], "lt")
    canvas.text(left + side + 52, top + side, scale[1], "ls")
    if size <= _MAX_NUMBERED_CLASSES:
        texts = [[_number(value, matrix.normalize) for value in row] for row in cells]
        longest = max(_length(text) for row in texts for text in row)
        number_size = max(6, min(_FONT_SIZE + 4, int(_FONT_SIZE * (cell - 6) / longest)))
        for down, row in enumerate(cells):
            for across, value in enumerate(row):
                color = "white" if value > peak * 0.4 else _INK if value else "#aab0b8"
                x, y = left + (across + 0.5) * cell, top + (down + 0.5) * cell
                canvas.text(x, y, texts[down][across], "mm", number_size, color)
    return canvas


def _sheet(table: Table) -> _Canvas:
    from PIL import Image as Pillow

    shown = list(table.images.items())[:_SHEET_IMAGES]
    # Keep the images of one table row on one line of the sheet.
    per_row = min(len({column for (_, column), _ in shown}), 8)
    across = per_row * math.ceil(math.sqrt(len(shown)) / per_row)
    width, height = _SHEET_SIDE + 8, _SHEET_SIDE + 32
    canvas = _Canvas(across * width, math.ceil(len(shown) / across) * height)
    for index, ((row, column), image) in enumerate(shown):
        left, top = index % across * width + 4, index // across * height + 4
        with Pillow.open(io.BytesIO(image.data)) as opened:
            scale = _SHEET_SIDE / max(opened.size)
            size = max(1, round(opened.width * scale)), max(1, round(opened.height * scale))
            resampling = Pillow.Resampling.NEAREST if scale >= 2 else Pillow.Resampling.BICUBIC
            picture = opened.convert("RGBA").resize(size, resampling)
        canvas.picture.paste(
            picture, (left + (_SHEET_SIDE - size[0]) // 2, top + _SHEET_SIDE - size[1]), picture
        )
        label = f"{_shortened(table.columns[column], 16)} {row}"
        canvas.text(left + _SHEET_SIDE / 2, top + _SHEET_SIDE + 4, label, "ma", 16)
    return canvas


def _shades(cells: list[list[float]], peak: float, width: int, height: int) -> Any:
    from PIL import Image as Pillow
    from PIL import ImageOps

    # The exponent and the minimum shade keep rare mistakes visible beside a strong diagonal.
    levels = bytes(int(20 + 235 * (value / peak) ** 0.7) if value else 0 for row in cells for value in row)
    gray = Pillow.frombytes("L", (len(cells[0]), len(cells)), levels)
    colored = ImageOps.colorize(gray, black="white", mid="#5b9bd8", white=_DARK_BLUE)
    return colored.resize((width, height), Pillow.Resampling.NEAREST)


def _number(value: float, share: bool) -> str:
    if not value:
        return "0"
    if share:
        return f"{value:.2f}"
    return str(value) if isinstance(value, int) and value < 10**7 else f"{value:.3g}"
