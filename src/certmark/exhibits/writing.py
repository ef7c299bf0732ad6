"""Writing the exhibit of a test that has just been run."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from certmark.claim.judging import JudgeResult
from certmark.claim.record import Claim
from certmark.claim.signing import public_hex, read_private
from certmark.errors import RunError, one_line
from certmark.exhibits import bundle
from certmark.exhibits.checking import summary
from certmark.exhibits.manifest import Conditions, Manifest, images_hash, store_turns, weights_hash
from certmark.files import write_atomically
from certmark.models.weight_tensors import shows_weights
from certmark.rendering.provenance import Provenance, as_line
from certmark.rendering.report import exhibit_page
from certmark.rendering.saving import as_saved
from certmark.settings.claims import JudgeSettings
from certmark.settings.watermark import VerifySettings
from certmark.watermark.key import Key
from certmark.watermark.scheme import Plan
from certmark.watermark.suspect import Suspect
from certmark.watermark.transcript import Recorded
from certmark.watermark.verify import VerifyResult


@dataclass(frozen=True)
class Examiner:
    """Is made before any query is paid for, so that a bad signing key costs nothing."""

    settings: VerifySettings | JudgeSettings
    identity: Ed25519PrivateKey

    @staticmethod
    def of(settings: VerifySettings | JudgeSettings) -> "Examiner":
        return Examiner(settings, read_private(settings.identity or ""))

    def write(
        self,
        result: VerifyResult | JudgeResult,
        key: Key,
        suspect: Suspect,
        plans: Sequence[Plan],
        *,
        claim: Claim | None = None,
        white_box: bool = False,
    ) -> Path:
        """If that fails, the error gives the verdict, which may have been paid for."""
        found = result.verdict if isinstance(result, JudgeResult) else result
        assert found is not None and isinstance(suspect, Recorded)
        path = Path(self.settings.exhibit or "")
        try:
            conditions = self._conditions(key, suspect, plans, white_box)
            write_atomically(path, self._signed(result, suspect, conditions, claim))
        except Exception as error:
            kept = "; the answers are kept for the next run" * (suspect.client.ledger is not None)
            raise RunError(
                f"the test found {summary(found)}, but {path} could not be written: "
                f"{one_line(error)}{kept}"
            ) from error
        return path

    def _signed(
        self, result: object, suspect: Recorded, conditions: Conditions, claim: Claim | None
    ) -> bytes:
        given, signer, decoder = self.settings, public_hex(self.identity), suspect.client.decoder
        owner, examiner, case = (
            as_line(each or "") for each in (given.owner_name, given.examiner, given.case)
        )
        # Neither the command nor any folder is named: a path can say more than its owner meant to.
        saved = as_saved(result, Provenance.of_files(suspect.model.files))
        turns, transcript = store_turns(suspect.turns)
        parts = {
            bundle.REPORT: exhibit_page(saved, case, owner, examiner, signer),
            bundle.RESULT: json.dumps(saved).encode(),
            bundle.TRANSCRIPT: transcript,
        }
        manifest = Manifest(
            owner=owner,
            examiner=examiner,
            case=case,
            signer=signer,
            claim=claim,
            conditions=conditions,
            class_names=(decoder.names or ()) if decoder.learnt else (),
            turns=turns,
            sha256={name: hashlib.sha256(part).hexdigest() for name, part in parts.items()},
        )
        # In ASCII, since a suspect may name its classes by what is no Unicode text.
        text = json.dumps(manifest.model_dump(), indent=1, default=lambda time: time.isoformat())
        parts |= {
            bundle.MANIFEST: text.encode(),
            bundle.SIGNATURE: self.identity.sign(text.encode()),
        }
        if len(content := bundle.pack(parts)) > bundle.LARGEST:
            raise RunError("it would pass 1 GB; give fewer --queries, or --labels-only")
        return content

    def _conditions(
        self, key: Key, suspect: Suspect, plans: Sequence[Plan], white_box: bool
    ) -> Conditions:
        given, model = self.settings, suspect.model
        images = next((each.images for each in plans if each.images is not None), None)
        read = suspect.reads_weights or (white_box and shows_weights(model))
        return Conditions(
            holders=tuple(key.holders),
            room=suspect.room,
            check=given.check,
            stop_early=any(each.stop_early for each in plans),
            reserve=isinstance(given, VerifySettings) and given.reserve,
            labels_only=suspect.labels_only,
            send_private=suspect.send_private,
            mapping=suspect.mapping,
            earlier_tests=(suspect.reruns.known, suspect.reruns.counted),
            reads_weights=suspect.reads_weights,
            weights=weights_hash(model, white_box=white_box) if read else None,
            images=None if images is None else images_hash(images, key),
            address=model.runtime.address,
            obstacle=str(model.runtime.obstacle) if model.runtime.obstacle else None,
            reused=suspect.client.reused,
            adapted=suspect.convention,
            untried=suspect.untried,
        )
