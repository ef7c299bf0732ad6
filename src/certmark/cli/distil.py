"""`certmark distil`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.rendering.numbers import share_with_interval

if TYPE_CHECKING:
    from certmark.distillation.distil import DistilResult
    from certmark.smoothing.harden import HardenResult


@options.takes_model
def distil(
    model: options.OpenModel,
    out: options.ModelOut,
    queries: options.Queries = None,
    images: options.Unlabelled = None,
    data: options.MaybeData = None,
    split: options.Split = None,
    method: options.Method = "default",
    arch: options.Student = None,
    epochs: options.Epochs = None,
    rate: options.Rate = None,
    mirror: options.Mirror = False,
    ledger: options.Ledger = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Learn a substitute for a black box from its answers."""
    run(
        lambda: certmark.distil(
            model(),
            queries=queries,
            out=out,
            images=images,
            data=data,
            split=split,
            method=method,
            arch=arch,
            epochs=epochs,
            rate=rate,
            mirror=mirror,
            ledger=ledger,
            seed=seed,
            device=device,
        ),
        describe_training,
        as_json,
        shared=True,
    )


def describe_training(
    result: "DistilResult | HardenResult", kind: str = "held-out"
) -> Iterator[str]:
    yield f"Wrote {result.out}."
    if result.ledger is not None:
        yield f"Sent {result.queries:,} queries; reused {result.reused:,} from {result.ledger}."
    if result.agreement is not None and result.agreement_interval is not None:
        share = share_with_interval(result.agreement, result.agreement_interval)
        images = f"{result.agreement_images:,} {kind} {result.agreement_on} images"
        yield f"It agrees with the black box on {share} of {images}."
    if result.accuracy is not None:
        yield f"Accuracy {result.accuracy:.2%} on {kind} images."
