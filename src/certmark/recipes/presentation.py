"""A recipe's result as a Markdown page and as a plot."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from certmark.recipes.recipe import Measured, Plot, Table
from certmark.recipes.result import ReproduceResult
from certmark.rendering.numbers import p_value_text, radius_text
from certmark.rendering.plots import save_figure

_TRIAL = "A trial of a few steps. Its figures mean nothing."
_PLAIN_NUMBERS = "t", "t unmarked", "robust score", "searched"


def as_markdown(result: ReproduceResult) -> str:
    parts = [f"# {result.name}: {result.title}", *[f"**{_TRIAL}**"] * result.trial, result.measures]
    if result.shrunk:
        parts.append(f"Rows carry the paper's names. At {result.scale} scale, this run used:")
        parts.append("\n".join(f"- {each}" for each in result.shrunk))
    parts.append(_table(_cells(result)))
    if result.claims:
        verdicts = [(c.claim, c.paper, c.ours, c.verdict, c.rule) for c in result.claims]
        parts.append(_table([("Claim", "Paper", "Ours", "Verdict", "Holds if"), *verdicts]))
    return "\n\n".join(parts) + "\n"


def _cells(result: ReproduceResult) -> Iterator[Sequence[str]]:
    rows = result.rows
    quoted = list(dict.fromkeys(name for row in rows for name in row.paper))
    noted = any(row.note for row in rows)
    yield *rows[0].labels, *result.columns, *(f"paper: {q}" for q in quoted), *["note"] * noted
    for row in rows:
        ours = (_number(name, row.ours.get(name)) for name in result.columns)
        theirs = (row.paper.get(name, "") for name in quoted)
        labels = ("" if each is None else str(each) for each in row.labels.values())
        yield *labels, *ours, *theirs, *[row.note or ""] * noted


def _number(column: str, value: float | None) -> str:
    if value is None:
        return ""
    if column == "log10_p":
        return f"p ≤ {p_value_text(value)}"
    if column == "certified":
        return radius_text(value)
    return f"{value:.4g}" if column in _PLAIN_NUMBERS else f"{value:.1%}"


def _table(rows: Iterable[Sequence[str]]) -> str:
    head, *body = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    widths = [min(24, max(map(len, column))) for column in zip(head, *body, strict=True)]
    lines = (map(str.ljust, row, widths) for row in (head, ["-" * w for w in widths], *body))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _groups(rows: Sequence[Measured], label: str | None) -> dict[Any, list[Measured]]:
    groups: dict[Any, list[Measured]] = {}
    for row in rows:
        groups.setdefault(label and row.labels[label], []).append(row)
    return groups


def save_plot(path: Path, result: ReproduceResult, plot: Plot) -> None:
    measured = Table(result.rows).where()
    panels = _groups(measured, plot.panels) or {None: []}
    colours = {name: f"C{number}" for number, name in enumerate(_groups(measured, plot.lines))}
    figure = Figure(figsize=(1 + 4 * len(panels), 0.4 + 3 * len(plot.y)), layout="constrained")
    scale = f"\nat {result.scale} scale, under the paper's names" * bool(result.shrunk)
    figure.suptitle(_TRIAL if result.trial else result.title + scale)
    grid = figure.subplots(len(plot.y), len(panels), squeeze=False)
    for y, row_of_axes in zip(plot.y, grid, strict=True):
        for axes, (title, rows) in zip(row_of_axes, panels.items(), strict=True):
            drawn = [row for row in rows if None not in (row.ours[y], row.labels[plot.x])]
            for name, line in _groups(drawn, plot.lines).items():
                points = [row.labels[plot.x] for row in line], [row.ours[y] for row in line]
                axes.plot(*points, "o-", label=name, color=colours[name])
            axes.set(title=title, xlabel=plot.x, ylabel=y)
            if drawn:
                axes.legend(fontsize="small")
    save_figure(path, figure)
