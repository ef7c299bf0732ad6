"""`--estimate`."""

from collections.abc import Iterator

from typer import Context

from certmark.estimates import Estimate
from certmark.progress import duration_text


def outputs_optional(context: Context, estimating: bool) -> bool:
    """An estimate writes nothing, so it needs no --out unless the job's function does."""
    for each in context.command.params if estimating else ():
        each.required &= each.name != "out" or context.info_name == "commit"
    return estimating


def describe_estimate(estimate: Estimate) -> Iterator[str]:
    time, memory = duration_text(estimate.seconds), estimate.megabytes
    yield f"Time     about {time}" + ", and the model's own time" * bool(estimate.untimed_queries)
    yield f"Queries  {estimate.queries:,}"
    yield f"Memory   {f'about {memory:,} MB' if memory else 'unknown on this system'}"
    yield from (f"Note: {note}." for note in estimate.notes)
