"""A report on `verify`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from certmark.rendering.charts import chart, draw_spread
from certmark.rendering.evidence import MEANINGS, SOURCES
from certmark.rendering.numbers import odds_text, p_value_text, score_text
from certmark.rendering.page import Cell, Chart, Details, Section, Verdict
from certmark.rendering.results import Verification
from certmark.rendering.sections import distinct, listed

HONESTY = (
    "It rests on the owner's honesty. An owner who tried many secret keys against someone else's "
    "model could force a match, and this test cannot tell. Only a judge's check of a claim that "
    "was registered before marking guards against that."
)


def verification_section(results: Sequence[Verification]) -> Section:
    section = Section("Does the suspect carry the watermark?")
    section.limits += limits_of(results, HONESTY)
    names = distinct(each.name or each.suspect or "The suspect" for each in results)
    for name, result in zip(names, results, strict=True):
        section.verdicts.append(verdict_on(name, result))
        section.displays += spread_charts(name, result)
        section.details.append(Details(name, result, facts_of(result), _outline(result)))
        section.records.append({"job": "verify", "run": name} | record_of(result))
    return section


def spread_charts(name: str, result: Verification) -> list[Chart]:
    if result.spread is None:
        return []
    caption = (
        "The bars are the agreement that chance alone gives a model made without the mark. They "
        "are calculated exactly, not sampled from other models. The line is the suspect, at "
        f"{math.floor(result.spread.suspect * 10) / 10:.1f} standard deviations. The picture shows "
        "the strongest of the comparisons that were made; the p-value allows for all of them."
    )
    draw = partial(draw_spread, spread=result.spread, match=result.match)
    return [chart(f"{name}, against innocent models", caption, draw, 2.1)]


def record_of(result: Verification) -> dict[str, Cell]:
    figures = result.model_dump(include={"match", "log10_p", "alpha", "queries", "score"})
    return figures | {"recipients": ", ".join(result.recipients)}


def verdict_on(name: str, result: Verification) -> Verdict:
    if result.log10_p is None:
        return Verdict(
            "No verdict",
            "plain",
            f"{name} was tested by a scheme that proves nothing.",
            f"The {result.score_name} is {score_text(result.score)}. The scheme {result.scheme} "
            "has no proved error rate, so an innocent model may score as highly.",
        )
    p_value = p_value_text(result.log10_p)
    chance = f"{odds_text(result.log10_p)} (p ≤ {p_value})"
    needed = odds_text(math.log10(result.alpha))
    if not result.match:
        return Verdict(
            "No evidence",
            "plain",
            f"{name} shows no evidence of the watermark.",
            f"Chance alone is not ruled out: p ≤ {p_value}, where a match needs "
            f"{result.alpha:g} ({needed}) or less.",
        )
    headline = f"{name} carries the watermark{_whose(result)}."
    among = f", with any of the {result.slots:,} sets of coins tested," * (result.slots > 1)
    sources = " and ".join(SOURCES[each] for each in _matching(result))
    text = (
        f"The secret coin tosses that made the mark show in {sources}. "
        "The chance that a model "
        f"made without the mark agrees this well{among} is at most {chance}. A match needs "
        f"{needed} or less. It shows that the suspect depends on those coins, and not how."
    )
    return Verdict("Match", "alert", headline, text)


def _matching(result: Verification) -> list[str]:
    kinds = [each.kind for each in result.evidence if each.log10_p <= math.log10(result.alpha)]
    return [*kinds] or ["answers"]


def _whose(result: Verification) -> str:
    copies = []
    if result.recipient is None and result.slots > 1:
        copies.append("an unnamed copy or the owner's own copy")
    if result.recipients:
        noun = "copy" if len(result.recipients) == 1 else "copies"
        copies.append(f"the {noun} made for {listed(result.recipients)}")
    return " and".join(f" of {each}" for each in copies)


def limits_of(results: Sequence[Verification], trust: str) -> Iterator[str]:
    """`trust` says whose honesty a match depends on."""
    matches = [each for each in results if each.match]
    if matches:
        yield (
            "A match does not show that the suspect was copied or stolen, who made or leaked it, "
            "or that anyone broke a law or a licence. A model can match that was trained afresh on "
            "a marked model's answers, or on data that a marked model only labelled or cleaned."
        )
        kinds = {kind for each in matches for kind in _matching(each)}
        yield from (meaning for kind, meaning in MEANINGS.items() if kind in kinds)
        if any(each.recipients for each in matches):
            yield (
                "A recipient's name says whose copy has the coins, not who passed anything on. "
                "That the copy went to that recipient is the owner's word, and the owner could "
                "have it too."
            )
        yield trust
        if any(each.mapping and each.mapping_by == "owner" for each in matches):
            yield (
                "The owner chose how the suspect's classes correspond to the marked model's. The "
                "stated chance holds only if that choice was made without regard to the result."
            )
        yield (
            "The stated chance is not the chance that the suspect is innocent. It is for one test, "
            "and must be multiplied by the number of suspects, keys or settings that were tried, "
            "and of reruns if the suspect answers at random, unless a note says that it was."
        )
    if len(matches) < len(results):
        yield "Without a match, a suspect is not proved innocent: a mark can be worn away."


def _outline(result: Verification) -> str:
    read_weights = any(each.kind == "weights" for each in result.evidence)
    flags = {
        "--labels-only": not (result.used_scores or read_weights),
        "--queries-only": result.used_scores and not read_weights,
        "--stop-early": result.stopped_early,
        "--reserve": result.reserve,
    }
    given = (flag for flag, is_given in flags.items() if is_given)
    return " ".join(["certmark verify SUSPECT --key KEY --alpha", repr(result.alpha), *given])


def facts_of(result: Verification) -> dict[str, str | None]:
    asked = [each.kind for each in result.evidence] != ["weights"]
    return {
        "Suspect": result.suspect,
        "Hash of what ran": result.suspect_sha256,
        "Key's public hash": result.key_id,
        "Scheme": result.scheme + f", with {result.coins:,} coins" * (result.coins > 0),
        "Sets of coins tested": f"{result.slots:,}, the owner's among them, used or not"
        if result.slots > 1
        else None,
        "p-value, at most": None if result.log10_p is None else p_value_text(result.log10_p),
        **{
            f"From {SOURCES[each.kind]}, at most": p_value_text(each.log10_p)
            for each in result.evidence
        },
        "Threshold, α": f"{result.alpha:g}",
        "Score": f"{score_text(result.score)} ({result.score_name})",
        "Queries": f"{result.queries:,}"
        + f", of which {result.decoys:,} were decoys" * (result.decoys > 0)
        + ", stopping once the evidence sufficed" * result.stopped_early
        + "; the p-value is from the key's reserve" * result.reserve,
        "Answers used": ("labels and scores" if result.used_scores else "labels alone")
        if asked
        else None,
        "Suspect's classes": _mapping(result),
        "Preprocessing": _convention(result) if asked else None,
        "Server's crop": f"{result.server_crop:.1%}, found without the coins; probes were padded"
        if result.server_crop
        else None,
    }


def _convention(result: Verification) -> str | None:
    how = "as given" if result.convention_by == "given" else "found without the coins"
    parts = [f"{name.replace('_', ' ')} {value}" for name, value in result.convention.items()]
    return f"{how}: {'; '.join(parts)}".replace(",)", ")") if parts else None


def _mapping(result: Verification) -> str | None:
    if result.mapping is None:
        return None
    names = dict(enumerate(result.suspect_classes))
    pairs = (
        f"{names.get(its, its)} → {'none' if ours is None else ours}"
        for its, ours in enumerate(result.mapping)
    )
    chooser = "the owner" if result.mapping_by == "owner" else "a procedure blind to the coins"
    return f"paired with the marked model's by {chooser}: {', '.join(pairs)}"
