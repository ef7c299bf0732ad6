"""`certmark reproduce`."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.errors import InputError

if TYPE_CHECKING:
    from certmark.recipes.result import ReproduceResult

_Listing = dict[str, list[dict[str, str]]]


def reproduce(
    name: Annotated[str | None, Argument(metavar="NAME", help="A recipe from --list.")] = None,
    scale: Annotated[
        str, Option(metavar="cpu|paper", help="`paper` has the papers' sizes, and needs a GPU.")
    ] = "cpu",
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Holds the standard sets under their names, as cifar10/ or cifar10.npz. "
            "Default: download them.",
        ),
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="For the results, and the models that recipes share.")
    ] = Path("certmark-papers"),
    trial: Annotated[
        bool, Option("--trial", help="Take a few steps of everything, only to see that it runs.")
    ] = False,
    estimate: Annotated[bool, Option("--estimate", help="Only estimate the time.")] = False,
    listing: Annotated[bool, Option("--list", help="List the recipes.")] = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Reproduce a table or figure of the two papers."""
    if listing:
        run(_recipes, _describe_recipes, as_json)
    elif name is None:
        raise InputError("name a recipe; `certmark reproduce --list` shows them")
    else:
        run(
            lambda: certmark.reproduce(
                name, scale=scale, data=data, out=out, trial=trial, estimate=estimate, device=device
            ),
            _describe,
            as_json,
        )


def _recipes() -> _Listing:
    from certmark.recipes.catalogue import RECIPES

    return {"recipes": [{"name": each.name, "title": each.title} for each in RECIPES.values()]}


def _describe_recipes(listing: _Listing) -> Iterator[str]:
    return (f"{each['name']:<20}{each['title']}" for each in listing["recipes"])


def _describe(result: "ReproduceResult") -> Iterator[str]:
    from certmark.recipes.presentation import as_markdown

    if result.files:
        yield as_markdown(result)
        yield f"Wrote {', '.join(map(str, result.files))}."
    else:
        yield f"What is left to do takes roughly {timedelta(seconds=result.estimated_seconds)}."
