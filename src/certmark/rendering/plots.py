"""Plots."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from certmark.files import write_atomically
from certmark.rendering.curves import Curve
from certmark.smoothing.certificates import Certificate
from certmark.watermark.verify import VerifyResult


def norm_text(norm: float) -> str:
    return "L∞" if norm == math.inf else f"L{norm:g}"


def save_figure(path: Path, figure: Figure) -> None:
    file = io.BytesIO()
    figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, file.getvalue())


def draw_evidence(axes: Axes, suspects: Mapping[str, VerifyResult]) -> None:
    colours = ["tab:red" if result.match else "tab:gray" for result in suspects.values()]
    lengths = [-(each.log10_p or 0) for each in suspects.values()]
    axes.barh(list(suspects), lengths, color=colours)
    alpha = next(iter(suspects.values())).alpha
    for row, (result, length) in enumerate(zip(suspects.values(), lengths, strict=True)):
        word = "  match" if result.match else "  no evidence"
        axes.text(max(length, -math.log10(alpha)), row, word, verticalalignment="center")
    axes.axvline(-math.log10(alpha), color="black", linestyle="--", label=f"α = {alpha:g}")
    axes.set(title="Is that model mine?", xlabel="evidence, −log10 p")
    axes.margins(x=0.25)
    axes.invert_yaxis()
    axes.legend(loc="lower right")


def draw_certified_accuracy(axes: Axes, runs: Mapping[str, Sequence[Certificate]]) -> None:
    for name, rows in runs.items():
        axes.plot(*Curve.of_rows(rows).corners, label=name)
    axes.set(title="Can this answer be flipped?", xlabel="L2 radius", ylabel="certified accuracy")
    axes.set(xlim=(0, None), ylim=(0, 1))
    axes.legend(loc="upper right")


def save_overview(
    path: Path, suspects: Mapping[str, VerifyResult], runs: Mapping[str, Sequence[Certificate]]
) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    draw_evidence(figure.add_subplot(1, 2, 1), suspects)
    draw_certified_accuracy(figure.add_subplot(1, 2, 2), runs)
    save_figure(path, figure)
