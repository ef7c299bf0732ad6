"""Results as a report knows them.

These records, not the jobs' dataclasses, fix the stored format, so a job's result can gain a field
while old files keep opening. The rows of attacks and audits, and a certification's figures, are
shared with their jobs: a new field there needs a default.
"""

import math
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from certmark.attacks import results as trials
from certmark.attacks.membership import Audit
from certmark.attacks.results import Log10P, Share
from certmark.rendering.provenance import Provenance
from certmark.smoothing.accuracies import Accuracies, OfClass, Scoring
from certmark.smoothing.adversary import AfterAttack, Flip
from certmark.smoothing.certificates import Certificate
from certmark.smoothing.description import Description
from certmark.smoothing.gate import Requirement
from certmark.stats.intervals import Intervals

Alpha = Annotated[float, Field(gt=0, le=0.5)]
Count = Annotated[int, Field(ge=0)]


class Saved(BaseModel):
    name: str | None = None
    """What the page calls it, if the caller said."""
    sources: dict[str, str] = {}
    """The SHA-256 of each file that it was read from."""
    provenance: Provenance | None = None
    time: AwareDatetime | None = None
    """When it finished, if the result itself says."""
    notes: tuple[str, ...] = ()


class Spread(BaseModel):
    z: tuple[FiniteFloat, ...] = Field(min_length=1)
    chance: tuple[Annotated[FiniteFloat, Field(ge=0)], ...]
    suspect: FiniteFloat

    @model_validator(mode="after")
    def _has_a_chance_for_each_bin(self) -> Self:
        if len(self.z) != len(self.chance):
            raise ValueError("z and chance differ in length")
        return self


class Evidence(BaseModel):
    kind: Literal["weights", "memorised", "learnt", "private", "answers"]
    log10_p: Log10P


class Verification(Saved):
    match: bool
    log10_p: Log10P | None
    evidence: tuple[Evidence, ...] = ()
    """Empty in older results, which rest on answers."""
    alpha: Alpha
    queries: Count
    scheme: str
    coins: Count
    score: float | None
    score_name: str
    used_scores: bool
    suspect_sha256: str | None
    suspect: str | None = None
    key_id: str | None = None
    recipient: str | None = None
    """None too if the owner's own copy matches best."""
    recipients: tuple[str, ...] = ()
    slots: Count = 1
    mapping: tuple[int | None, ...] | None = None
    mapping_by: Literal["procedure", "owner"] = "procedure"
    suspect_classes: tuple[str, ...] = ()
    convention: dict[str, int | str | tuple[FiniteFloat, ...]] = {}
    convention_by: Literal["given", "procedure"] = "given"
    server_crop: Share | None = None
    decoys: Count = 0
    refused: Count = 0
    reserve: bool = False
    stopped_early: bool = False
    spread: Spread | None = None

    @model_validator(mode="after")
    def _accuses_only_on_evidence(self) -> Self:
        if self.match and (self.log10_p is None or self.log10_p > math.log10(self.alpha)):
            raise ValueError("it claims a match, and its p-value does not reach α")
        return self


class Check(BaseModel):
    name: str
    passed: bool
    detail: str


class Judgement(Saved):
    upheld: bool
    reason: str
    checks: tuple[Check, ...] = Field(min_length=1)
    claim_id: str
    owner: str
    stamped: str | None
    registrations: Count
    verdict: Verification | None

    @model_validator(mode="after")
    def _upholds_only_on_evidence(self) -> Self:
        sound = all(check.passed for check in self.checks)
        if self.upheld != (sound and self.verdict is not None and self.verdict.match):
            raise ValueError("its outcome does not follow from its checks and its test")
        if self.verdict:
            self.notes, self.time = self.verdict.notes, self.verdict.time
        return self


class Dispute(Saved):
    favours: Literal["first", "second"] | None
    reason: str
    first: Judgement
    second: Judgement

    @model_validator(mode="after")
    def _favours_the_one_claim_upheld(self) -> Self:
        winners = {(True, False): "first", (False, True): "second"}
        if self.favours != winners.get((self.first.upheld, self.second.upheld)):
            raise ValueError("its outcome does not follow from its two tests")
        self.notes = tuple(dict.fromkeys(self.first.notes + self.second.notes))
        return self


class ExhibitCheck(Saved):
    outcome: Literal["confirmed", "incomplete", "failed"]
    reason: str
    checks: tuple[Check, ...] = Field(min_length=1)
    missing: tuple[str, ...]
    signer: str
    sha256: str
    case: str | None
    owner: str | None
    examiner: str | None
    suspect: str | None
    tested: AwareDatetime | None
    claim_id: str | None
    verdict: Verification | None

    @model_validator(mode="after")
    def _confirms_only_what_passed(self) -> Self:
        whole = all(check.passed for check in self.checks) and not self.missing
        if not (self.outcome == "confirmed") == whole == (self.verdict is not None):
            raise ValueError("its outcome does not follow from its checks")
        self.notes += self.verdict.notes if self.verdict else ()
        return self


class Attacks(Saved):
    """All but `attacks` is None for a job in a file of trials, which does not record it."""

    attacks: tuple[trials.Outcome, ...] = Field(min_length=1)
    innocent: tuple[trials.Outcome, ...] = ()
    accuracy: Share | None = None
    alpha: Alpha | None = None
    scheme: str | None = None
    score_name: str | None = None
    used_scores: bool | None = None
    images: Count | None = None


class Point(BaseModel):
    radius: Annotated[FiniteFloat, Field(ge=0)]
    accuracy: Share | None
    certified: Share


class AttackOnCertificates(BaseModel):
    method: Literal["gradients", "queries"]
    flips: tuple[Flip, ...]


class Settings(BaseModel):
    """From the first line of a certificate file, whose secret is left behind."""

    radii: tuple[FiniteFloat, ...] | None
    most_draws: int
    zeta: float
    iota: float
    started: str | None = None


class Certification(Saved):
    model_config = ConfigDict(allow_inf_nan=False)

    certified_accuracy: tuple[Point, ...] = ()
    images: Annotated[int, Field(gt=0)]
    abstained: Count
    draws: Count
    norm: Annotated[float, Field(ge=1, allow_inf_nan=True)]
    alpha: Annotated[float, Field(ge=0, le=0.5)]
    classifier: Description
    clean_accuracy: Share | None = None
    figures: Accuracies | None = None
    """With their intervals. Older results and certificate files have none."""
    per_class: tuple[OfClass, ...] = ()
    attack: AttackOnCertificates | None = None
    attacked_accuracy: tuple[AfterAttack, ...] | None = None
    requirements: tuple[Requirement, ...] = ()
    uncounted: Count = 0
    unfinished: Count = 0
    queries: Count | None = None
    out: str | None = None
    certificates_sha256: str
    indices: frozenset[int] | None = None
    """The images' places in the data. None: they were the first ones."""
    rows: tuple[Certificate, ...] = ()
    """Empty if the certificate file of a saved result is out of reach."""
    settings: Settings | None = None

    @model_validator(mode="after")
    def _has_figures(self) -> Self:
        if not (self.rows or self.certified_accuracy):
            raise ValueError("it has no certified_accuracy")
        if any(each.met != (each.low >= each.share) for each in self.requirements):
            raise ValueError("a requirement's outcome does not follow from its interval")
        return self

    @model_validator(mode="before")
    @staticmethod
    def _gathers_figures(saved: dict[str, object]) -> dict[str, object]:
        return saved | {"figures": saved if "smoothed_accuracy" in saved else None}

    @property
    def flips(self) -> tuple[Flip, ...]:
        return self.attack.flips if self.attack else ()

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.alpha, Intervals(bool(self.requirements), early=self.uncounted > 0))


class PrivacyAudit(Saved):
    models: tuple[Audit, ...] = Field(min_length=1)
    images: Count
    queries: Count | None = None
