"""A report on `verify`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from certmark.rendering.charts import chart, draw_spread
from certmark.rendering.evidence import MEANINGS, SOURCES
from certmark.rendering.numbers import odds_text, p_value_text, score_text
from certmark.rendering.page import Cell, Details, Display, Section, Table, Verdict
from certmark.rendering.results import Verification
from certmark.rendering.sections import distinct, hash_text, listed, scheme_text

METHOD = (
    "To make the watermark, its owner changed the model slightly in many places. At each place a "
    "secret coin toss chose between two changes, and each recipient's copy has its own set of "
    "these coins. The test reads the suspect at the same places. A model that owes nothing to a "
    "marked copy can only guess the coins, so its chance of doing as well as the suspect can be "
    "calculated. That chance is the p-value, and a match is a p-value at or below the threshold α."
)
HONESTY = (
    "A match rests on the owner's honesty. An owner who tried many secret keys against someone "
    "else's model could force one, and this test cannot tell. That is ruled out only if the owner "
    "registered a claim before marking, and a judge checks it."
)


def verification_section(results: Sequence[Verification]) -> Section:
    section = Section("Does the suspect carry the watermark?", method_of(results))
    section.limits += limits_of(results, HONESTY)
    names = distinct(each.name or each.suspect or "The suspect" for each in results)
    for name, result in zip(names, results, strict=True):
        section.verdicts.append(verdict_on(name, result))
        section.displays += evidence_displays(name, result)
        section.details.append(Details(name, result, facts_of(result), _outline(result)))
        section.records.append({"job": "verify", "run": name} | record_of(result))
    return section


def method_of(results: Sequence[Verification]) -> str:
    """The other schemes toss no coins."""
    return METHOD * any(each.log10_p is not None for each in results)


def evidence_displays(name: str, result: Verification) -> Iterator[Display]:
    if len(result.evidence) > 1:
        caption = (
            "Each p-value allows for all of these having been tried, so one match is enough. A "
            f"match needs {result.alpha:g} or less, which is {odds_text(math.log10(result.alpha))}."
        )
        rows = [
            (
                SOURCES[each.kind].capitalize(),
                p_value_text(each.log10_p),
                "Match" if each.log10_p <= math.log10(result.alpha) else "No evidence",
            )
            for each in result.evidence
        ]
        heads = "What was read", "p-value, at most", "Result"
        yield Table(f"{name}: each kind of evidence", caption, heads, rows, range(1, 2))
    if result.spread is not None:
        best = min(result.evidence, key=lambda each: each.log10_p, default=None)
        source = SOURCES[best.kind if best else "answers"]
        caption = (
            "The bars show how well a model made without the mark agrees with the coins by chance. "
            "They are calculated exactly, not sampled from other models. The line is the suspect, "
            f"at {math.floor(result.spread.suspect * 10) / 10:.1f} standard deviations. This is "
            f"the strongest comparison that was made, from {source}."
        )
        draw = partial(draw_spread, spread=result.spread, match=result.match)
        yield chart(f"{name}, against innocent models", caption, draw, 2.1)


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
            f"Its agreement with the mark is too weak to rule out chance: p ≤ {p_value}, "
            f"where a match needs {result.alpha:g} ({needed}) or less.",
        )
    headline = f"{name} carries {_whose(result)}."
    among = f" That allows for {result.slots:,} sets of coins having been tried."
    sources = " and ".join(SOURCES[each] for each in _matching(result))
    text = (
        f"The secret coin tosses that made the mark show in {sources}. The chance that a model "
        f"made without the mark would agree with them so well is at most {chance}, and a match "
        f"needs {needed} or less.{among * (result.slots > 1)} So the suspect depends on those "
        "coins, but the test does not show how that came about."
    )
    if result.slots > 1 and not result.recipients and "weights" not in _matching(result):
        text += (
            " The match names no recipient, and rules none out. Copies that were made from the "
            "owner's marked model all answer alike, so their answers cannot show whose copy it is."
        )
    return Verdict("Match", "alert", headline, text)


def _matching(result: Verification) -> list[str]:
    kinds = [each.kind for each in result.evidence if each.log10_p <= math.log10(result.alpha)]
    return [*kinds] or ["answers"]


def _whose(result: Verification) -> str:
    if not result.recipients:
        return "the owner's watermark" if result.slots > 1 else "the watermark"
    noun = "copy" if len(result.recipients) == 1 else "copies"
    mark = "the watermark" if result.recipient else "the owner's watermark, and that"
    return f"{mark} of the {noun} made for {listed(result.recipients)}"


def limits_of(results: Sequence[Verification], trust: str) -> Iterator[str]:
    """`trust` says whose honesty a match depends on."""
    matches = [each for each in results if each.match]
    if matches:
        yield (
            "A match does not show that the suspect was copied or stolen, who made or leaked it, "
            "or that anyone broke a law or a licence. A new model can match if it was trained on "
            "a marked model's answers, or on data that a marked model only labelled or cleaned."
        )
        kinds = {kind for each in matches for kind in _matching(each)}
        yield from (meaning for kind, meaning in MEANINGS.items() if kind in kinds)
        if any(each.recipients for each in matches):
            yield (
                "A recipient's name says whose copy has the coins, not who passed anything on. "
                "That the copy went to that recipient is the owner's word, and the owner may "
                "have kept the same copy."
            )
        yield trust
        if any(each.mapping and each.mapping_by == "owner" for each in matches):
            yield (
                "The owner chose how the suspect's classes correspond to the marked model's. The "
                "stated chance holds only if that choice was made without regard to the result."
            )
        yield (
            "The stated chance is not the chance that the suspect is innocent. It holds for one "
            "test. If several suspects, keys or settings were tried, multiply it by their number. "
            "Do the same for repeated tests of a suspect that answers at random, unless a note "
            "below says that they are allowed for."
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
        "Hash of the model": hash_text(result.suspect_sha256),
        "Watermark key's ID": result.key_id,
        "Scheme": scheme_text(result.scheme),
        "Sets of coins tested": f"{result.slots:,}: the owner's, and one for each copy allowed"
        if result.slots > 1
        else None,
        "p-value, at most": None if result.log10_p is None else p_value_text(result.log10_p),
        "Threshold, α": f"{result.alpha:g}",
        "Score": f"{score_text(result.score)}, the {result.score_name}"
        + f" (of {result.coins:,})" * (result.coins > 0),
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
    how = "from the options, the model or the defaults"
    if result.convention_by == "procedure":
        how = "found without the coins"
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
