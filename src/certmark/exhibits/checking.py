"""`check-exhibit`: is it as its examiner signed it, and does its verdict follow from it?"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from certmark.claim.chain import Chain, Check, Trust, follow
from certmark.claim.record import Claim
from certmark.claim.signing import holds, read_public
from certmark.claim.thresholds import usual_registrations
from certmark.errors import CertmarkError, InputError, one_line, require_known_version
from certmark.exhibits import bundle
from certmark.exhibits.manifest import FORMAT, VERSION, Manifest, load_turns, weights_hash
from certmark.exhibits.replaying import key_as_it_was, replay
from certmark.models.classifier import Classifier
from certmark.models.loading import load_model
from certmark.models.weight_tensors import shows_weights
from certmark.rendering import saving
from certmark.rendering.evidence import SOURCES
from certmark.rendering.numbers import counted, p_value_text, score_text
from certmark.rendering.provenance import Provenance, all_printable, as_line, printable
from certmark.rendering.results import Judgement, Verification
from certmark.settings import files_named, job
from certmark.settings.claims import CheckExhibitSettings, Trusting
from certmark.urls import is_url
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.transcript import Diverged, Turn
from certmark.watermark.verify import VerifyResult, with_any_weights

# Another processor may round a coin's weight to the next level. This is a generous allowance: on
# the sample key, other BLAS kernels and 0.1% of noise in the features moved no p-value at all.
_SLACK, _RELATIVE_SLACK = 0.1, 0.02  # of log10 p
_SCORE_SLACK = 0.02  # a coin that the answers leave open can be guessed the other way
# The rest of a verdict that follows from the record. Notes do too, but their wording may change.
_DETAILS = (
    *("recipient", "scheme", "coins", "used_scores", "refused", "reserve", "stopped_early"),
    *("mapping", "mapping_by", "suspect_classes", "convention_by"),
)
_DRAW_PROBES = "certmark", "numpy", "pillow"


@dataclass(frozen=True)
class CheckExhibitResult:
    outcome: Literal["confirmed", "incomplete", "failed"]
    """Confirmed if all of the verdict was recomputed and agrees, whether or not it is a match."""
    reason: str
    checks: tuple[Check, ...]
    missing: tuple[str, ...]
    """What else a whole check needs."""
    signer: str
    sha256: str
    """Of the exhibit's file."""
    case: str | None = None
    """This and the next four are the signer's word. They are None if the signature fails."""
    owner: str | None = None
    examiner: str | None = None
    suspect: str | None = None
    tested: str | None = None
    claim_id: str | None = None
    verdict: VerifyResult | None = None
    """As it was recomputed. None unless it is confirmed."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Contents:
    manifest: Manifest
    stated: Verification
    judged: Judgement | None
    turns: list[Turn]


@job(CheckExhibitSettings)
def check_exhibit(settings: CheckExhibitSettings) -> CheckExhibitResult:
    """Check an exhibit's signature, and recompute its verdict from its transcript, offline.

    That shows that nothing was changed since `signer` signed it, and that the verdict follows from
    the answers on record. That the suspect gave those answers is the signer's word, and so is the
    page inside the exhibit.
    """
    path, signer = Path(settings.exhibit), read_public(settings.signer)
    content = bundle.read_bundle(path)
    parts, work = bundle.unpack(content, path), _Work(settings)
    about: dict[str, Any] = {}
    # Nothing is parsed until the signature holds, so a stranger's file reaches no other reader.
    if work.signature(parts, signer) and work.parts(parts, manifest := _manifest(parts, path)):
        contents = _contents(parts, manifest, path)
        if manifest.signer != signer:
            raise InputError(f"{path} names another signer than the one who signed it")
        work.recompute(contents)
        stated = contents.stated
        if work.outcome()[0] == "failed":
            work.notes += _other_software(stated)
        about = manifest.model_dump(include={"case", "owner", "examiner"}) | {
            "suspect": stated.suspect,
            "tested": stated.time and stated.time.isoformat(),
            "claim_id": manifest.claim and manifest.claim.id.hex(),
        }
    outcome, reason = work.outcome()
    return CheckExhibitResult(
        outcome,
        reason,
        tuple(work.checks),
        tuple(work.missing),
        signer,
        hashlib.sha256(content).hexdigest(),
        verdict=work.verdict if outcome == "confirmed" else None,
        notes=tuple(work.notes),
        **about,
    )


class _Work:
    def __init__(self, settings: CheckExhibitSettings) -> None:
        self.settings, self.checks = settings, list[Check]()
        self.missing, self.notes = list[str](), list[str]()
        self.verdict: VerifyResult | None = None

    def outcome(self) -> tuple[Literal["confirmed", "incomplete", "failed"], str]:
        if failed := [each.detail for each in self.checks if not each.passed]:
            return "failed", failed[0]
        if self.missing:
            return "incomplete", f"it is unchanged, and a whole check needs {self.missing[0]}"
        return "confirmed", "it is unchanged, and its verdict follows from what it records"

    def _check(self, name: str, passed: bool, shows: str, fault: str | None = None) -> bool:
        self.checks.append(Check(name, passed, as_line(shows if passed else fault or shows)))
        return passed

    def signature(self, parts: dict[str, bytes], signer: str) -> bool:
        return self._check(
            "signature",
            holds(signer, parts[bundle.SIGNATURE].hex(), parts[bundle.MANIFEST]),
            "the manifest is signed by the key that you named",
            "the manifest was changed, or was not signed by the key that you named",
        )

    def parts(self, parts: dict[str, bytes], manifest: Manifest) -> bool:
        hashes = {name: hashlib.sha256(parts[name]).hexdigest() for name in bundle.HASHED}
        changed = [name for name, each in hashes.items() if each != manifest.sha256.get(name)]
        return self._check(
            "parts",
            not changed,
            "the report, the result and the transcript are as they were signed",
            f"{' and '.join(changed)} changed after the exhibit was signed",
        )

    def recompute(self, contents: _Contents) -> None:
        settings, manifest, stated = self.settings, contents.manifest, contents.stated
        given, claim = manifest.conditions, manifest.claim
        needs = {
            "the watermark's key, as --key": settings.key is None,
            "the images that were asked about, as --images": given.images
            and settings.images is None,
            "whom you trust for its claim, as --authority and --judge or --beacon": claim
            and settings.authority is None,
        }
        self.missing += [what for what, lacks in needs.items() if lacks]
        stops, file = bool(self.missing), self._file(manifest, stated)
        if unread := bool(given.weights and file is None):
            self.missing.append("the suspect's file, as --suspect, for the evidence in its weights")
        if settings.key is None or stops:
            return
        whole = open_key(settings.key, settings.passphrase)
        if whole.id != stated.key_id:
            raise InputError(f"the exhibit is for the key {stated.key_id}, and this is {whole.id}")
        key = key_as_it_was(whole, given, Path(settings.exhibit))
        method = scheme_of_key(key.scheme, settings.scheme)
        if file:
            self._require_tested(file, manifest, stated, white_box=method.white_box)
        # Outside a claim a key only ever appends. One who is left out would not be tested.
        if whole.registration is None and key.recipients != whole.recipients[: len(given.holders)]:
            self._check("recipients", False, "the test left out one of the key's recipients")
            return
        chain = self._chain(claim, whole, contents.judged) if claim and contents.judged else None
        if (chain and chain.key is None) or (unread and method.white_box):
            return
        if chain and chain.key:
            key = replace(chain.key, recipients=key.recipients)
            chain = replace(chain, key=key)
        elif later := len(whole.slots) - len(key.slots):
            self.notes.append(
                f"the key has {counted(later, 'more recipient')} than were tested; that they "
                "came later is the examiner's word, and with all of them p would be up to "
                f"{len(whole.slots) / len(key.slots):.3g} times as large"
            )
        images = settings.images if given.images else None
        try:
            found = replay(manifest, stated, contents.turns, method, key, chain, file, images)
        except Diverged as fault:
            self._check("transcript", False, str(fault))
            return
        except CertmarkError as error:  # a test goes on after a failure only if something matches
            if all(error is not each.error for each in contents.turns):
                raise
            if not unread:
                self._check("verdict", False, f"the test ends with no verdict: {error}")
            return
        if probes := sum(len(each.checksums) for each in contents.turns):
            self._check("transcript", True, f"it answers the {probes:,} probes of the key's test")
        self._compare(stated, found, unread)
        self.verdict = replace(found, suspect_sha256=file.runtime.sha256) if file else found

    def _file(self, manifest: Manifest, stated: Verification) -> Classifier | None:
        suspect, weights = self.settings.suspect, self.settings.weights
        if suspect is None:
            return None
        ours = Provenance.of_files(map(Path, files_named(weights or suspect))).files
        theirs = stated.provenance.files if stated.provenance else {}
        if compared := bool(ours and theirs):
            if not set(ours.values()) <= set(theirs.values()):
                raise InputError(f"--suspect is not the file that was tested as {stated.suspect}")
            self._check("suspect", True, "its file has the hash that the exhibit states")
        if manifest.conditions.weights is None:
            if not compared:
                self.notes.append("--suspect was not used, since the test read no weights")
            return None
        if not (isinstance(suspect, str) and is_url(suspect)):
            model = load_model(suspect, weights=weights) if weights else suspect
            if shows_weights(file := with_any_weights(model, "cpu")[0]):
                return file
        raise InputError("--suspect must be a file or a module, since only its weights are read")

    def _require_tested(
        self, file: Classifier, manifest: Manifest, stated: Verification, *, white_box: bool
    ) -> None:
        same = file.runtime.sha256 == stated.suspect_sha256
        if weights_hash(file, white_box=white_box) != manifest.conditions.weights or (
            file.runtime.graph is not None and not same
        ):
            raise InputError(
                f"--suspect is not the model whose weights were read as {stated.suspect}; give "
                "that model in the form in which it was tested"
            )
        if not same:  # a module's hash also covers its code, and how PyTorch prints it
            self.notes.append(
                "--suspect has the weights that were read, but not the model's hash that the "
                "exhibit states; its code or the version of PyTorch may differ"
            )

    def _chain(self, claim: Claim, key: Key, judged: Judgement) -> Chain:
        given, registrations = self.settings, judged.registrations
        trust = Trusting(authority=given.authority or "", judge=given.judge, beacon=given.beacon)
        chain = follow(claim, key, Trust.of(trust))
        for each in chain.checks:
            self._check(f"claim's {each.name}", each.passed, each.detail)
        if chain.key:
            self._check(
                "judgement",
                (judged.owner, judged.stamped) == (claim.terms.owner, chain.stamped)
                and all(each.passed for each in judged.checks),
                "it states the claim's owner, time and checks as they are",
                "the exhibit misstates its claim's owner, time or checks",
            )
        self.notes.append(
            f"the claim was stamped {chain.stamped or 'at no trusted time'}, and p allows for "
            f"{registrations:,} registrations, which is the examiner's choice"
            + " and fewer than usual"
            * (registrations < usual_registrations(by_beacon=claim.terms.judge is None))
        )
        return replace(chain, registrations=registrations)

    def _compare(self, stated: Verification, found: VerifyResult, unread: bool) -> None:
        theirs, ours = ({e.kind: e.log10_p for e in each.evidence} for each in (stated, found))
        for kind in theirs | ours:
            if not (unread and kind == "weights"):
                self._check(kind, *_compared(SOURCES[kind], theirs.get(kind), ours.get(kind)))
        if len(theirs) < len(stated.evidence):
            self._check("evidence", False, "the exhibit states two p-values of one kind")
        if unread:  # the weights may be what matched, or what named the recipient
            return
        names = sorted(map(printable, found.recipients))
        same = (found.match, names, found.slots) == (
            stated.match,
            sorted(stated.recipients),
            stated.slots,
        )
        self._check(
            "verdict",
            same and _close(stated.log10_p, found.log10_p),
            "it is the one that the exhibit states",
            f"the exhibit states {summary(stated)}, and its record gives {summary(found)}",
        )
        scores, slack = (found.score, stated.score), _SCORE_SLACK * (found.log10_p is not None)
        score, said = np.array(scores, float)  # None becomes NaN
        self._check(
            "score",
            np.allclose(score, said, 1e-3, slack, equal_nan=True),
            "it is {}, and the exhibit states {}".format(*map(score_text, scores)),
        )
        again = Verification.model_validate(saving.as_saved(found, None))
        wrong = [name for name in _DETAILS if getattr(again, name) != getattr(stated, name)]
        self._check(
            "details",
            not wrong,
            "the result describes the test that is on record",
            f"the result misstates {', '.join(wrong)}",
        )


def _other_software(stated: Verification) -> list[str]:
    theirs, ours = (
        stated.provenance.versions if stated.provenance else {},
        Provenance.now().versions,
    )
    other = [f"{e} {theirs[e]}" for e in _DRAW_PROBES if theirs.get(e, ours[e]) != ours[e]]
    note = f"the exhibit names {', '.join(other)}; check it with the same, which may test otherwise"
    return [as_line(note)] * bool(other)


def _close(stated: float | None, found: float | None) -> bool:
    if stated is None or found is None:
        return stated == found
    return abs(stated - found) <= _SLACK + _RELATIVE_SLACK * abs(found)


def _p_text(log10_p: float | None) -> str:
    return "no p-value" if log10_p is None else f"p ≤ {p_value_text(log10_p)}"


def _compared(source: str, stated: float | None, found: float | None) -> tuple[bool, str]:
    ours, theirs = _p_text(found), _p_text(stated)
    ending = "as stated" if ours == theirs else f"and the exhibit states {theirs}"
    whose = source.replace("its", "the suspect's", 1)
    return _close(stated, found), f"{whose} give {ours}, {ending}"


def summary(result: Verification | VerifyResult) -> str:
    whose = f" for {', '.join(result.recipients)}" * bool(result.recipients)
    among = f" among {result.slots:,} sets of coins" * (result.slots > 1)
    return f"{'a' if result.match else 'no'} match{whose}{among} at {_p_text(result.log10_p)}"


@contextmanager
def _unsound(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        fault = as_line(one_line(error))
        raise InputError(f"{path} is signed, and is no sound exhibit: {fault}") from None


def _manifest(parts: dict[str, bytes], path: Path) -> Manifest:
    with _unsound(path):
        fields = json.loads(parts[bundle.MANIFEST])
        if fields["format"] != FORMAT:
            raise ValueError(f"it lacks the format {FORMAT!r}")
        require_known_version(path, fields["version"], VERSION)
        return Manifest.model_validate(fields)


def _contents(parts: dict[str, bytes], manifest: Manifest, path: Path) -> _Contents:
    with _unsound(path):
        saved, judged, claim = json.loads(parts[bundle.RESULT]), None, manifest.claim
        # Or `report` would read the same file as another result than the one that is checked.
        if (saved["format"], saved["job"]) != (saving.FORMAT, "claim judge" if claim else "verify"):
            raise ValueError("its result is of another job")
        saved = all_printable(saved)
        if claim:
            judged = Judgement.model_validate(saved)
            saved = judged.verdict
            if not (judged.registrations and judged.claim_id == claim.id.hex()):
                raise ValueError("its result is not about its claim")
        stated = Verification.model_validate(saved)
        stated.suspect, stated.key_id = (e and as_line(e) for e in (stated.suspect, stated.key_id))
        turns = [*load_turns(manifest, parts[bundle.TRANSCRIPT])]
        return _Contents(manifest, stated, judged, turns)
