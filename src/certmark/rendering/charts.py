"""The charts of a report, as SVG pictures in two widths."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certmark.attacks.membership import Rate
from certmark.attacks.results import BEARABLE_LOSS, Fate
from certmark.rendering.curves import Curve
from certmark.rendering.page import Chart
from certmark.rendering.results import Spread
from certmark.stats.densities import Reals

_INK, _GREY, _PALE, _RED, _BLUE = "#1c2430", "#5b6675", "#b4c0cf", "#a8231b", "#1f5a96"
_LINES = _BLUE, "#c2570c", "#1d7a55", "#7a3e9d", "#8a6d00", _GREY
_DASHES = "-", "--", "-.", ":"
_MARKERS = {
    "survived": ("o", _BLUE, "mark found"),
    "lost": ("X", _RED, "mark removed"),
    "lost at a cost": ("s", "#b07a00", "removed at a cost"),
    "not judged": ("D", _GREY, "not judged"),
    "innocent": ("^", _GREY, "never marked"),
}
_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "text.color": _INK,
    "svg.fonttype": "none",  # the browser has the glyphs of every script
    "svg.hashsalt": "certmark",
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _INK,
    "axes.labelpad": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6eaef",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
}
_LEADER = {"arrowstyle": "-", "color": _GREY, "lw": 0.5, "shrinkA": 5, "patchA": None, "shrinkB": 3}
_WIDE, _NARROW = 7.6, 3.7
_LONGEST_NAME = 32


def chart(title: str, caption: str, draw: Callable[[Axes], None], height: float) -> Chart:
    pictures = []
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        for width in _WIDE, _NARROW:
            figure, file = Figure((width, height), dpi=72, layout="constrained"), io.BytesIO()
            draw(figure.add_subplot())
            figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
            pictures.append(file.getvalue())
    return Chart(title, caption, *pictures)


def draw_spread(axes: Axes, spread: Spread, match: bool) -> None:
    z, chance = np.array(spread.z), np.array(spread.chance)
    step = np.diff(z).min() if len(z) > 1 else 0.25
    axes.bar(z, chance, step * 0.9, color=_PALE, label="innocent models")
    colour = _RED if match else _INK
    axes.axvline(spread.suspect, color=colour, linewidth=2, label="the suspect")
    low, high = min(-4.5, spread.suspect - 1), max(6.5, spread.suspect * 1.08)
    axes.set(xlim=(low, high), yticks=[], xlabel="agreement with the mark, standard deviations")
    axes.set_ylabel("how often")
    _legend(axes, 2, 2)


def draw_attacks(
    axes: Axes,
    points: Sequence[tuple[int, float, float, Fate | str]],
    alpha: float | None,
    marked_accuracy: float | None,
) -> None:
    """Each point is a row's number, its log10 p, its accuracy and its fate."""
    for fate, (marker, colour, label) in _MARKERS.items():
        if chosen := [(-log10_p, share) for _, log10_p, share, its in points if its == fate]:
            evidence, shares = zip(*chosen, strict=True)
            axes.scatter(evidence, shares, s=42, c=colour, marker=marker, label=label, zorder=3)
    if alpha is not None:
        axes.axvline(
            -math.log10(alpha), color=_INK, linestyle="--", lw=1, label="needed for a match"
        )
    if marked_accuracy is not None:
        floor = marked_accuracy - BEARABLE_LOSS
        axes.axhline(floor, color=_GREY, linestyle=":", lw=1, label="5 points below")
    # Linear as far as the usual threshold, which then stays apart from p = 1.
    axes.set_xscale("symlog", linthresh=6, linscale=0.7)
    reach = max(12.0, *(-point[1] for point in points), -math.log10(alpha or 1)) * 1.4
    ticks = [tick for tick in (0, 6, 20, 100, 500) if tick <= reach]
    axes.set_xticks(ticks, [f"1e-{tick}" if tick else "1" for tick in ticks])
    axes.minorticks_off()
    axes.margins(y=0.12)
    axes.set(xlim=(-0.6, reach), xlabel="p-value: stronger evidence to the right")
    axes.set(ylabel="accuracy of the thief's model", ylim=(None, min(axes.get_ylim()[1], 1.015)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    _legend(axes, 4, 2)
    _number_points(axes, {number: (-log10_p, share) for number, log10_p, share, _ in points})


def draw_curves(
    axes: Axes,
    curves: Mapping[str, Curve],
    attacked: Mapping[str, Curve | None],
    best: Curve | None,
    norm: str,
    measure: str,
) -> None:
    if best is not None:
        axes.fill_between(*best.corners, color="#e9eef5", label=" Best of the runs")
    styles = zip(itertools.cycle(_LINES), itertools.cycle(_DASHES))
    for (name, curve), (colour, dashes) in zip(curves.items(), styles, strict=False):
        # The space keeps a name that starts with an underscore, which a legend would drop.
        axes.plot(*curve.corners, dashes, color=colour, lw=1.8, label=f" {_short(name)}")
        if above := attacked[name]:
            radii, shares = (each[:-1] for each in above.corners)  # it ends, and does not fall
            label = f" {_short(name)}, under attack"
            axes.plot(radii, shares, color=colour, lw=1, marker="v", markevery=[-1], label=label)
    axes.set(xlim=(0, None), ylim=(0, 1.02), xlabel=f"{norm} radius", ylabel=measure)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    _legend(axes, 2 if max(map(len, curves)) > 20 or any(attacked.values()) else 3, 1)


def draw_shares(axes: Axes, shares: Mapping[str, Reals], ticks: Sequence[str], label: str) -> None:
    """A group of bars for each tick, with one bar for each name."""
    places, width = np.arange(len(ticks)), 0.8 / len(shares)
    for at, (name, heights) in enumerate(shares.items()):
        middles, colour = places - 0.4 + (at + 0.5) * width, _LINES[at % len(_LINES)]
        axes.bar(middles, heights, width, color=colour, label=f" {_short(name)}")
    axes.set_xticks(places, ticks, size=8)
    axes.set(xlabel=label, ylabel="share of the images")
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid(axis="y")
    _legend(axes, 2, 1)


def draw_rates(axes: Axes, rates: Sequence[tuple[str, str, Rate]]) -> None:
    for row, (*_, rate) in enumerate(rates):
        colour = _RED if rate.interval[0] > 0.5 else _BLUE
        axes.plot(rate.interval, (row, row), color=colour, lw=2)
        axes.plot(rate.value, row, "o", color=colour)
    axes.axvline(0.5, color=_INK, linestyle="--", lw=1, label="guessing")
    axes.set_yticks(range(len(rates)), [f"{_short(a)}\n{_short(b)}" for a, b, _ in rates])
    axes.set(ylim=(len(rates) - 0.5, -0.5), xlabel="the attacker's right guesses")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
    axes.grid(axis="x")
    _legend(axes, 1, 1)


def _legend(axes: Axes, wide_columns: int, narrow_columns: int) -> None:
    figure = axes.figure
    assert isinstance(figure, Figure)
    columns = wide_columns if figure.get_figwidth() == _WIDE else narrow_columns
    legend = figure.legend(
        loc="outside upper left", ncols=columns, columnspacing=1.2, handletextpad=0.4
    )
    figure.set_figheight(figure.get_figheight() + 0.21 * math.ceil(len(legend.texts) / columns))


def _number_points(axes: Axes, points: Mapping[int, tuple[float, float]]) -> None:
    """Each number goes to the nearest free place, with a line back."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    taken = axes.transData.transform(list(points.values()))
    room = axes.bbox.padded(-6)
    turns = np.exp(2j * np.pi * (9 - np.arange(12)) / 12)  # from below, where there is most room
    offsets = [(each.real, each.imag) for far in range(15, 120, 7) for each in far * turns]
    for (number, point), centre in zip(points.items(), taken.copy(), strict=True):
        free = (
            offset
            for offset in offsets
            if room.contains(*(centre + offset))
            and np.hypot(*(taken - centre - offset).T).min() > 11.5
        )
        offset = next(free, offsets[0])
        taken = np.vstack([taken, centre + offset])
        axes.annotate(
            str(number),
            point,
            offset,
            textcoords="offset points",
            ha="center",
            va="center",
            size=8,
            bbox={"color": "white", "pad": 0},
            zorder=2.5,
            in_layout=False,
            arrowprops=_LEADER,
        )


def _short(name: str) -> str:
    """A control character would make the SVG unreadable."""
    name = "".join(each if each.isprintable() else "�" for each in name)
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
