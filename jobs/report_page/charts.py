"""The report's charts, as SVG whose text stays text."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ...pipeline.scaling import Law, Scores, interval, seed_noise
from ...pipeline.trust import t_quantile
from ..console import printable

BLUE, ORANGE, GREY = "#2563c9", "#d97706", "#5b6675"
MOST_POINTS = 100
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c5ccd6",
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=[BLUE, ORANGE, "#0f9d76", "#9333ea"]),  # type: ignore
    "grid.color": "#edf0f4",
    "legend.frameon": False,
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), GREY),
}

Series = Mapping[str, tuple[Any, Any]]  # x and y by name


def _chart(draw: Callable[..., None]) -> Callable[..., str]:
    @wraps(draw)
    def svg(title: str, *arguments: Any, **options: Any) -> str:
        # Its warnings are of letters that matplotlib's font lacks, and the browser uses its own.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure, sink = Figure((5.4, 3.1), layout="constrained"), io.StringIO()
            draw(figure.add_subplot(title=title), *arguments, **options)
            figure.savefig(sink, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return sink.getvalue()[sink.getvalue().index("<svg") :]

    return svg


@_chart
def lines(axes: Axes, series: Series, x_label: str, colours: Sequence[str] = (), **limits: Any) -> None:
    """Long series are averaged down."""
    for number, (x, y) in enumerate(series.values()):
        parts = min(len(x), MOST_POINTS)
        x, y = ([part.mean() for part in np.array_split(np.asarray(values, float), parts)] for values in (x, y))
        axes.plot(x, y, marker="o" if parts < 25 else "", markersize=4, color=colours[number] if colours else None)
    if len(series) > 1:
        names = [printable(name)[:24] for name in series]
        axes.legend(axes.get_lines(), names, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel=x_label, **limits)
    axes.yaxis.set_major_formatter("{x:g}")  # a log axis would write mathematics
    axes.yaxis.set_minor_locator(NullLocator())


@_chart
def reliability(axes: Axes, curves: Mapping[str, list[dict[str, Any]]], colours: Sequence[str]) -> None:
    for rows, colour in zip(curves.values(), colours, strict=True):
        rows = [row for row in rows if row["count"] >= max(5, sum(row["count"] for row in rows) / 200)]
        axes.plot([row["confidence"] for row in rows], [row["accuracy"] for row in rows], ".-", color=colour)
    if len(curves) > 1:
        names = [printable(name)[:24] for name in curves]
        axes.legend(axes.get_lines(), names, loc="upper left", bbox_to_anchor=(1, 1))
    axes.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    axes.set(xlabel="Confidence (%)", ylabel="Right (%)", xlim=(0, 101), ylim=(0, 101))


@_chart
def scaling(axes: Axes, scores: Scores, reach: int | None, score: str) -> None:
    """The fitted law is drawn only where it supports a forecast, up to `reach`."""
    sizes, alone = [size for size in scores if size], float(np.mean(scores[0]))
    axes.axhspan(min(scores[0]), max(scores[0]), color=GREY, alpha=0.12, linewidth=0)
    axes.axhline(alone, color=GREY, linestyle="--", linewidth=1, label="Labels alone, and its seeds")
    if reach:
        law, grid = Law.fit(scores), np.geomspace(sizes[0], reach, 40)
        middle, low, high = np.array([interval(law.start + law.gain(size)) for size in grid]).T
        axes.fill_between(grid, low, high, color=BLUE, alpha=0.15, linewidth=0, label="90% band")
        axes.plot(grid, middle, color=BLUE, label="Power law")
    else:
        means, (noise, freedom) = [np.mean(scores[size]) for size in sizes], seed_noise(scores)
        if freedom:
            half = t_quantile(freedom) * noise / np.sqrt([len(scores[size]) for size in sizes])
            axes.fill_between(sizes, means - half, means + half, color=BLUE, alpha=0.15, linewidth=0, label="90% band")
        axes.plot(sizes, means, color=BLUE, label="Mean")
    axes.plot(
        *zip(*((size, y) for size in sizes for y in scores[size]), strict=True),
        "o",
        color=ORANGE,
        markersize=4,
        label="One run",
    )
    axes.set(xscale="log", xlabel="Unlabelled images", ylabel=f"Validation {score}")
    ticks = sizes + ([reach] if reach else [])
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.figure.set_figwidth(7.6)  # type: ignore
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
