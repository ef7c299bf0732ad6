"""A report on `audit_privacy`."""

from collections.abc import Iterator, Sequence
from functools import partial

from certmark.attacks.membership import Attack, Audit, Rate
from certmark.rendering.charts import chart, draw_rates
from certmark.rendering.numbers import interval_text, share_text
from certmark.rendering.page import Details, Display, Section, Table, Verdict
from certmark.rendering.results import PrivacyAudit
from certmark.rendering.sections import distinct

_OUTLINE = "certmark audit-privacy MODEL --data DATA --limit {} OPTIONS"
_LIMITS = [
    "Finding no leak does not prove a model private, or compliant with any law. The figures are "
    "averages, and an unusual image may be easier to recognise.",
    "A leak means that an attacker who already has an image can guess whether it was trained on. "
    "It does not mean that images can be recovered. Training and test images that differ in kind "
    "look like a leak too.",
    "Each interval holds with 95% confidence by itself, so among many, one may mislead by chance.",
]


def privacy_section(results: Sequence[PrivacyAudit]) -> Section:
    section = Section("Do the answers reveal which images were trained on?", limits=_LIMITS)
    names = distinct(each.name or "Privacy audit" for each in results)
    for name, result in zip(names, results, strict=True):
        about = f"{name}: " * (len(results) > 1)
        models = dict(
            zip(distinct(each.name for each in result.models), result.models, strict=True)
        )
        attacks = [(model, attack) for model, audit in models.items() for attack in audit.attacks]
        section.verdicts += [_verdict(about, *each) for each in models.items()]
        section.displays += _displays(about, attacks)
        facts = {
            "Images": f"{result.images:,} that were trained on, and as many others",
            "Queries": None if result.queries is None else f"{result.queries:,}",
        }
        for model, audit in models.items():
            seen, new = share_text(audit.member_accuracy), share_text(audit.accuracy)
            noise = f", under {audit.noise}" if audit.noise else ""
            facts[f"Accuracy, {model}"] = f"{seen} on training images, {new} on others{noise}"
        section.details.append(Details(name, result, facts, _OUTLINE.format(result.images)))
        section.records += [
            {"job": "audit-privacy", "run": name, "model": model, "attack": attack.signal}
            | dict(_figures(attack))
            for model, attack in attacks
        ]
    return section


def _verdict(about: str, name: str, audit: Audit) -> Verdict:
    best = max(audit.attacks, key=lambda attack: attack.success.value)
    success, interval = _cell(best.success)
    text = (
        "Asked whether an image was trained on, the best attack was right "
        f"{success} of the time (95% interval: {interval}). Guessing gives 50%."
    )
    telling = [
        each
        for each in audit.attacks
        if each.true_positives.interval[0] > each.false_positives.interval[1]
    ]
    if telling:
        text += (
            f" A cautious attack picked out {telling[0].true_positives.value:.1%} of the training "
            f"images, and only {telling[0].false_positives.value:.1%} of the others."
        )
    if telling or best.success.interval[0] > 0.5:
        headline = f"{about}The {name} model reveals something of which images were trained on."
        return Verdict("Leak found", "alert", headline, text)
    headline = f"{about}On the {name} model, no attack did clearly better than guessing."
    return Verdict("No leak found", "plain", headline, text)


def _displays(about: str, attacks: Sequence[tuple[str, Attack]]) -> list[Display]:
    rates = [(model, attack.signal, attack.success) for model, attack in attacks]
    return [
        chart(
            f"{about}How often the attacker is right",
            "Each line is a 95% interval. One that lies wholly to the right of guessing is a leak.",
            partial(draw_rates, rates=rates),
            0.8 + 0.42 * len(rates),
        ),
        Table(
            f"{about}Each attack",
            "Thresholds were chosen on half of the images, and judged on the rest. The last two "
            "columns are for a cautious attacker, who aims to name only 1% of the other images.",
            ("Model and attack", "Right guesses", "Training images named", "Others named"),
            [
                ((model, f"by {attack.signal}"), *map(_cell, _rates(attack).values()))
                for model, attack in attacks
            ],
        ),
    ]


def _rates(attack: Attack) -> dict[str, Rate]:
    return {name: each for name, each in vars(attack).items() if isinstance(each, Rate)}


def _figures(attack: Attack) -> Iterator[tuple[str, float]]:
    for kind, rate in _rates(attack).items():
        yield from zip(
            (kind, f"{kind}_low", f"{kind}_high"), (rate.value, *rate.interval), strict=True
        )


def _cell(rate: Rate) -> tuple[str, str]:
    return f"{rate.value:.1%}", interval_text(rate.interval)
