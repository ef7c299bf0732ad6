"""`certmark train`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.training.train import TrainResult


def train(
    arch: Annotated[
        str,
        Option(
            metavar="NAME",
            help="For a CPU: mlp, lenet, small-cnn, cnn, resnet8 or resnet20. For a GPU: resnet18, "
            "resnet34, resnet50, densenet121 or wide-resnet34.",
        ),
    ],
    data: options.Data,
    out: options.ModelOut,
    split: options.Split = None,
    input_shape: options.InputShape = None,
    noise: Annotated[
        str | None, Option("--noise", metavar="NOISE", help="Train under this noise.")
    ] = None,
    epochs: options.Epochs = None,
    rate: options.Rate = None,
    mirror: options.Mirror = False,
    consistency: options.Consistency = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train a classifier on labelled images."""
    run(
        lambda: certmark.train(
            arch,
            data,
            out=out,
            split=split,
            input_shape=options.shape(input_shape),
            noise=noise,
            epochs=epochs,
            rate=rate,
            mirror=mirror,
            consistency=consistency,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        shared=True,
    )


def _describe(result: "TrainResult") -> Iterator[str]:
    yield f"Wrote {result.out}."
    yield f"Accuracy {result.accuracy:.2%} on {result.images:,} images: {result.measured_on}."
