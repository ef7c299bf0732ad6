"""Rehearsals of `verify` and `claim judge`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import certmark
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.stand_ins import USUAL_CLASSES, StandIn
from certmark.models.loading import as_classifier
from certmark.settings.claims import JudgeSettings
from certmark.settings.watermark import VerifySettings
from certmark.watermark.key_file import open_key
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.tracing import trace_weights
from certmark.watermark.verify import open_suspect

Test = TypeVar("Test", VerifySettings, JudgeSettings)


def verify(settings: VerifySettings, rehearsal: Rehearsal) -> None:
    key = open_key(settings.key, settings.passphrase)
    if scheme_of_key(key.scheme, settings.scheme).white_box:
        as_classifier(settings.model, settings.device)
        return
    classes = len(settings.mapping or ())
    _test(replace(settings, key=key), certmark.verify, classes, rehearsal, settings.asks_only)
    if settings.stop_early:
        rehearsal.note("this is the most that the test sends; a match may end it sooner")


def judge(settings: JudgeSettings, rehearsal: Rehearsal) -> None:
    _test(settings, certmark.claim.judge, 0, rehearsal)


def _test(
    settings: Test,
    test: Callable[..., Any],
    classes: int,
    rehearsal: Rehearsal,
    asks_only: bool = False,
) -> None:
    """The whole test, of a stand-in. It shows how many probes and decoys are sent."""
    key, asking = open_key(settings.key, settings.passphrase), replace(settings, send_private=True)
    suspect = open_suspect(asking, False, key=key, queries_only=asks_only)
    if suspect.reads_weights:
        trace_weights(replace(key, registration=None), suspect.model, [0])
    if not suspect.can_be_asked(key.arrays):
        return
    model = suspect.model
    stand_in = StandIn(classes or model.classes or USUAL_CLASSES)
    result = test(
        **vars(replace(settings, model=stand_in.like(model), ledger=None, estimate=False))
    )
    if stand_in.shape is None:
        rehearsal.note(f"the suspect would not be asked, because {result.reason}")
        return
    rehearsal.ask(model, stand_in.shape, stand_in.answered, settings.queries)
    if model.runtime.address and settings.queries is None:
        rehearsal.note("finding how the suspect takes its images may add a few hundred queries")
    if model.runtime.address and not settings.send_private:
        rehearsal.note("the test needs --send-private, since the probes are training images")
