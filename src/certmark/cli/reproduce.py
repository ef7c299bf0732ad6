"""`certmark reproduce`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import certmark
from certmark.cli.commands import command
from certmark.errors import InputError
from certmark.settings import Option
from certmark.settings.evaluation import ReproduceSettings

if TYPE_CHECKING:
    from certmark.recipes.result import ReproduceResult

_Listing = dict[str, list[dict[str, str]]]


class _Command(ReproduceSettings):
    __doc__ = ReproduceSettings.__doc__
    name: Annotated[str, Option("NAME", "A recipe from --list.", argument=True)] = ""
    listing: Annotated[bool, Option("", "List the recipes.", flag="--list")] = False


def _call(name: str = "", listing: bool = False, **given: Any) -> "ReproduceResult | _Listing":
    if listing:
        from certmark.recipes.catalogue import RECIPES

        return {"recipes": [{"name": each.name, "title": each.title} for each in RECIPES.values()]}
    if not name:
        raise InputError("name a recipe; `certmark reproduce --list` shows them")
    return certmark.reproduce(name, **given)


@command(_Command, call=_call)
def reproduce(result: "ReproduceResult | _Listing") -> Iterator[str]:
    from certmark.recipes.presentation import as_markdown

    if isinstance(result, dict):
        yield from (f"{each['name']:<20}{each['title']}" for each in result["recipes"])
    elif result.files:
        yield as_markdown(result)
        yield f"Wrote {', '.join(map(str, result.files))}."
    else:
        yield f"What is left to do takes roughly {timedelta(seconds=result.estimated_seconds)}."
