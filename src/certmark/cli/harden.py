"""`certmark harden`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.distil import describe_training
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.smoothing.harden import HardenResult


@options.takes_model
def harden(
    model: options.OpenModel,
    noise: options.Noise,
    out: options.ModelOut,
    via: Annotated[
        str,
        Option(
            metavar="ROUTE",
            help="substitute: copy the model by queries. denoiser: clean its input. weights: train "
            "it on --data.",
        ),
    ] = "substitute",
    queries: options.Queries = None,
    images: options.Unlabelled = None,
    data: options.MaybeData = None,
    split: options.Split = None,
    method: options.Method = "default",
    arch: options.Student = None,
    epochs: options.Epochs = None,
    rate: options.Rate = None,
    mirror: options.Mirror = False,
    consistency: options.Consistency = None,
    zeta: Annotated[
        float | None, Option(metavar="Z", help="The threshold in the published training rule.")
    ] = None,
    ledger: options.Ledger = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Make a model that can be certified under a noise."""
    run(
        lambda: certmark.harden(
            model(),
            noise,
            out=out,
            via=via,
            queries=queries,
            images=images,
            data=data,
            split=split,
            method=method,
            arch=arch,
            epochs=epochs,
            rate=rate,
            mirror=mirror,
            consistency=consistency,
            zeta=zeta,
            ledger=ledger,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        shared=True,
    )


def _describe(result: "HardenResult") -> Iterator[str]:
    yield from describe_training(result, "noisy held-out")
    behind = ", with the black box as --base" * (result.via == "denoiser")
    yield f"It is trained for {result.noise}, which `certmark certify` will use{behind}."
