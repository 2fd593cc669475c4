"""The geometry of line charts, and heat maps as images. `templates/parts.html` draws them."""

import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from seqserve.core.arrays import Array, Floats

MOST_POINTS = 600  # a longer line keeps each stretch's lowest and highest point
HEAT = np.array([(245, 248, 255), (147, 184, 250), (37, 99, 235), (15, 23, 72)])


@dataclass(frozen=True)
class Line:
    x: ArrayLike
    y: ArrayLike  # NaN leaves a gap
    style: str  # a CSS class; "band" is filled
    name: str = ""


class Axis:
    def __init__(self, values: Floats, start: int, end: int, *, whole: bool = False) -> None:
        """Maps the values' range onto pixels `start` to `end`."""
        known = values[np.isfinite(values)]
        low, high = (float(known.min()), float(known.max())) if len(known) else (0.0, 1.0)
        flat = high - low <= 1e-9 * abs(high)
        margin = max(abs(high) * 0.05, 0.05) if flat else 0.03 * (high - low)
        self.low, self.high, self.start, self.end = low - margin, high + margin, start, end
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        self.step = max(step, 1) if whole else step

    def __call__(self, values: ArrayLike) -> Floats:
        share = (np.asarray(values, float) - self.low) / (self.high - self.low)
        return np.asarray(np.round(self.start + share * (self.end - self.start), 1))

    def ticks(self) -> list[tuple[Floats, str]]:
        counts = range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)
        return [(self(count * self.step), f"{count * self.step:,.10g}") for count in counts]


class Chart:
    width, top = 440, 8

    def __init__(
        self,
        title: str,
        x_name: str,
        lines: Sequence[Line],
        *,
        mark: tuple[float, str] | None = None,
        counted: bool = False,
        height: int = 220,
    ) -> None:
        """`mark` is a labelled upright line. With `counted`, x is in whole numbers."""
        self.title, self.x_name, self.mark, self.height = title, x_name, mark, height
        self.lines = [line for line in lines if np.size(line.y)]
        self.bottom = height - (38 if x_name else 22)
        self.y = Axis(np.hstack([line.y for line in lines], dtype=float), self.bottom, self.top)
        self.left = 14 + 7 * max((len(text) for _, text in self.y.ticks()), default=1)
        xs = np.hstack([line.x for line in lines], dtype=float)
        self.x = Axis(xs, self.left, self.width - 12, whole=counted)

    def points(self, line: Line) -> Floats:
        points = np.column_stack([self.x(line.x), self.y(line.y)])
        return np.asarray(points[np.isfinite(points[:, 1])])

    def path(self, line: Line) -> str:
        x, y = self.x(line.x), self.y(line.y)
        if len(y) > MOST_POINTS and line.style != "band":
            starts = np.linspace(0, len(y), MOST_POINTS // 2, endpoint=False).astype(int)
            ends = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
            x, y = x[starts].repeat(2), np.column_stack(ends).ravel()
        known = np.isfinite(y)
        fresh = ~np.concatenate([[False], known[:-1]])
        # "h0" with round caps draws a point that has no neighbour.
        steps = zip(x[known], y[known], fresh[known], strict=True)
        return "".join(f"M{a:g} {b:g}h0" if new else f"L{a:g} {b:g}" for a, b, new in steps)


def draw_heat_map(shares: Array) -> str:
    """A `data:` URL of [rows, columns] between 0 and 1, one pixel a cell."""
    image = Image.fromarray((np.nan_to_num(shares).clip(0, 1) * 63).round().astype(np.uint8))
    stops = np.linspace(0, 63, len(HEAT))
    palette = [np.interp(np.arange(64), stops, channel) for channel in HEAT.T]
    image.putpalette(np.column_stack(palette).astype(np.uint8).tobytes())
    image.save(file := BytesIO(), "PNG")
    return "data:image/png;base64," + b64encode(file.getvalue()).decode()
