"""A plot of KL divergence against size."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

FORMATS = "png", "svg", "pdf"

_LEAST = 1e-7  # a logarithmic axis has no position for 0
UNROUNDED = 15  # bits per weight. Such a file would squeeze all others into a corner.
_INK = "#1f5fa8"
_FAINT = "#8a94a0"
_NO_DATES = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
# In points, by preference: the corner of a label that lies nearest its dot, and how far from it.
_SPOTS = [(x * gap, y * gap) for gap in (4, 14, 26) for x, y in ((1, 1), (-1, -1), (1, -1), (-1, 1))]


@dataclass(frozen=True)
class Point:
    label: str
    size: int
    kld: float
    bpw: float


def _frontier(points: Sequence[Point]) -> list[Point]:
    """The Pareto frontier: the points for which no other is both smaller and closer."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.size, point.kld)):
        if not best or point.kld < best[-1].kld:
            best.append(point)
    return best


def _label(axes: Any, positions: Sequence[tuple[float, float]], labels: Sequence[str]) -> None:
    """Puts each label in the first spot where it covers no dot or other label, and is inside the frame."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([axes.transData.transform(position)] * 2).padded(4) for position in positions]
    for position, label in zip(positions, labels, strict=True):
        for x, y in [*_SPOTS, _SPOTS[0]]:
            annotation = axes.annotate(
                label,
                position,
                (x, y),
                textcoords="offset points",
                ha="left" if x > 0 else "right",
                va="bottom" if y > 0 else "top",
                fontsize=9,
                parse_math=False,
            )
            box = annotation.get_window_extent()
            if axes.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                break
            annotation.remove()
        else:
            axes.add_artist(annotation)
        if abs(x) > _SPOTS[0][0]:
            line = {"arrowstyle": "-", "color": _FAINT, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 3}
            axes.annotate("", position, (x, y), textcoords="offset points", arrowprops=line)
        taken.append(box)


def plot(title: str, points: Sequence[Point], format: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    exact = [point for point in points if point.bpw >= UNROUNDED]
    if shown := [point for point in points if point not in exact]:
        points = shown
    unit, name = (1e9, "GB") if max(point.size for point in points) >= 2e9 else (1e6, "MB")
    positions = {point: (point.size / unit, max(point.kld, _LEAST)) for point in points}
    figure = Figure((8, 5), dpi=150)
    FigureCanvasAgg(figure)
    axes = figure.add_axes((0.12, 0.11, 0.85, 0.81), yscale="log", axisbelow=True)
    axes.plot(*zip(*map(positions.__getitem__, _frontier(points)), strict=True), color=_FAINT, linewidth=1)
    axes.plot(*zip(*positions.values(), strict=True), "o", markersize=5.5, color=_INK)
    lowest = min(y for _, y in positions.values())
    highest = max(y for _, y in positions.values())
    axes.set_xmargin(0.12)
    axes.set(
        xlabel=f"size ({name})", ylabel="KL divergence (lower is closer)", ylim=(lowest / 2, highest * 2)
    )
    axes.set_xlim(axes.get_xlim())
    axes.set_title(title, parse_math=False)
    if shown and exact:
        lines = (
            f"{each.label} is off the plot: {each.size / unit:.4g} {name}, {each.kld:.6f}" for each in exact
        )
        axes.text(0.02, 0.02, "\n".join(lines), transform=axes.transAxes, fontsize=9, parse_math=False)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if highest < 1000 * lowest else (1,)))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.7f}".rstrip("0").rstrip("."))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings(), rc_context({"svg.hashsalt": "ggufsmith"}), io.BytesIO() as out:
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        _label(axes, [*positions.values()], [point.label for point in positions])
        figure.savefig(out, format=format, metadata=_NO_DATES[format])
        return out.getvalue()
