"""The rehearsal of `audit-privacy`."""

from certmark.errors import InputError
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.smoothing import vote
from certmark.estimates.stand_ins import USUAL_CLASSES, StandIn, may_charge, repeated
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.noise import parse_noise, sampler_for
from certmark.settings.evaluation import AuditPrivacySettings
from certmark.smoothing.smoothed import queries_for_checks


def audit_privacy(settings: AuditPrivacySettings, rehearsal: Rehearsal) -> None:
    given = (each for each in (settings.model, settings.substitute) if each is not None)
    plain = [as_classifier(each, settings.device) for each in given]
    hardened = [as_classifier(each, settings.device) for each in settings.hardened]
    source = plain[0].open_data(settings.data)
    members, others = source.load("train", ()), source.load(None, ("test", "val"))
    count = min(settings.limit, len(members), len(others)) // 2 * 4
    rehearsal.hash(repeated(members, count))
    for model in plain:
        rehearsal.ask(model, members.shape, count, settings.queries)
    smoothed = [(each, each.noise_or_own(None)) for each in hardened]
    if settings.noise is not None:
        smoothed += [(each, parse_noise(settings.noise)) for each in plain]
    for model, noise in smoothed:
        if noise is None:
            raise InputError("--hardened takes a model made by `harden`; for others, give --noise")
        client, votes = Client(model), count * settings.draws
        if may_charge(model, settings.queries):
            checks = queries_for_checks(client, members.dimension, count)
            rehearsal.ask(model, members.shape, votes + checks, settings.queries)
            client = Client(StandIn(USUAL_CLASSES).like(model))
        else:
            rehearsal.queries += votes
        vote(client, sampler_for(noise), members, votes, rehearsal)
