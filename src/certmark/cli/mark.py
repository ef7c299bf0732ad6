"""`certmark mark`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.cli.passphrases import passphrase_for
from certmark.rendering.numbers import p_value_text, score_text

if TYPE_CHECKING:
    from certmark.watermark.mark import MarkResult


@options.takes_model
def mark(
    model: options.OpenModel,
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE", help="The marked weights: .safetensors or .pt.")],
    key: options.Key,
    recipient: Annotated[
        str | None, Option(metavar="NAME", help="Make a copy that can be traced to this holder.")
    ] = None,
    val_data: options.ValData = None,
    split: options.Split = None,
    scheme: Annotated[
        str,
        Option(
            metavar="NAME",
            help="unlearning; for comparison published, adi, zhang-content, zhang-noise, "
            "zhang-unrelated, uchida or ptynet; or your own module:Class.",
        ),
    ] = "unlearning",
    max_loss: Annotated[
        float | None,
        Option(
            metavar="L", help="Accuracy to give up; more is stronger. Default: 0.01, one point."
        ),
    ] = None,
    tilt: Annotated[
        float,
        Option(metavar="SHARE", help="Of the broad coins' usual strength, if they cost too much."),
    ] = 1.0,
    coins: options.Coins = None,
    reserve: options.Reserve = None,
    encrypt: options.Encrypt = False,
    steps: Annotated[
        int | None, Option(metavar="N", help="Training steps. Default: by the coins.")
    ] = None,
    rate: options.Rate = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Hide a keyed watermark in a PyTorch model."""
    run(
        lambda: certmark.mark(
            model(),
            data,
            key=key,
            out=out,
            recipient=recipient,
            val_data=val_data,
            split=split,
            scheme=scheme,
            max_loss=max_loss,
            tilt=tilt,
            coins=coins,
            reserve=reserve,
            passphrase=passphrase_for(key, encrypt=encrypt),
            steps=steps,
            rate=rate,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        shared=True,
    )


def _describe(result: "MarkResult") -> Iterator[str]:
    before, after = result.accuracy_before, result.accuracy_after
    if result.log10_p is None:
        scores = f"{score_text(result.score)}, and was {score_text(result.score_before)} unmarked"
        yield f"Wrote {result.out}. Its {result.score_name} is {scores}."
    else:
        yield f"Wrote {result.out}: {result.coins} coins, p ≤ {p_value_text(result.log10_p)}."
    yield f"Accuracy {before:.2%} before and {after:.2%} after, on {result.images:,} images."
    yield f"Tuned on {result.tuned_on}; reported on {result.reported_on}."
    if result.recipient is not None:
        yield f"This copy is for {result.recipient}, in slot {result.slot} of the key."
    verb = ("Updated" if result.recipient else "Reused") if result.reused_key else "Wrote"
    yield f"{verb} the key {result.key}. Keep it secret, and back it up."
