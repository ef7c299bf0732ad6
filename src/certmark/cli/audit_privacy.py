"""`certmark audit-privacy`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import share_with_interval
from certmark.settings.evaluation import AuditPrivacySettings

if TYPE_CHECKING:
    from certmark.attacks.membership import AuditPrivacyResult, Rate


def _rate(rate: "Rate") -> str:
    return share_with_interval(rate.value, rate.interval)


@command(AuditPrivacySettings, report=True)
def audit_privacy(result: "AuditPrivacyResult") -> Iterator[str]:
    heads = f"{'Success':<25}{'True positives':<23}False positives"
    yield f"{'Model':<22}{'Accuracy':<10}{'Attack':<13}{heads}"
    for model in result.models:
        for attack in model.attacks:
            rates = f"{_rate(attack.success):<25}{_rate(attack.true_positives):<23}"
            rates += _rate(attack.false_positives)
            yield f"{model.name:<22}{model.accuracy:<10.1%}{attack.signal:<13}{rates}"
    yield f"Judged on {result.images // 2:,} members and as many others, with 95% intervals."
    if result.queries is not None:
        yield f"Sent {result.queries:,} queries."
    yield "Chance is 50% success, and as many true positives as false, which were aimed at 1%."
