"""Running an exhibit's test again, on its transcript in place of the suspect."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from certmark.claim.chain import Chain
from certmark.claim.judging import committed_test, judges_plans
from certmark.data.loading import DataLike
from certmark.errors import InputError
from certmark.exhibits.manifest import Conditions, Manifest, images_hash
from certmark.models.classifier import Classifier
from certmark.models.runtimes import Runtime
from certmark.rendering.results import Verification
from certmark.settings.watermark import VerifySettings
from certmark.watermark.key import Key
from certmark.watermark.parts import has_weight_coins
from certmark.watermark.reruns import Reruns
from certmark.watermark.scheme import Scheme
from certmark.watermark.transcript import Diverged, Replayed, Turn
from certmark.watermark.verify import VerifyResult, plans_of, verdict


class _Silent(Runtime):
    """It shows the weights of the suspect's file, or none, and cannot be asked."""

    name = "an exhibit's transcript"

    def __init__(self, conditions: Conditions, file: Classifier | None) -> None:
        self.address = conditions.address
        self.obstacle = InputError(conditions.obstacle) if conditions.obstacle else None
        self.module = file.runtime.module if file else None
        self.graph = file.runtime.graph if file else b""

    def ask(self, *_: object, **__: object) -> None:
        raise Diverged("the scheme goes round `suspect.ask`, so its answers are not on record")


def key_as_it_was(key: Key, conditions: Conditions, path: Path) -> Key:
    if not set(conditions.holders) <= key.holders.keys():
        raise InputError(
            f"the key has fewer recipients than when {path} was made; give a later copy"
        )
    return replace(key, recipients=tuple(key.holders[slot] for slot in conditions.holders))


def replay(
    manifest: Manifest,
    stated: Verification,
    turns: Sequence[Turn],
    method: Scheme,
    key: Key,
    chain: Chain | None,
    file: Classifier | None,
    images: "DataLike | None",
) -> VerifyResult:
    """Of the `stated` result, only α and what describes the suspect are used."""
    given = manifest.conditions
    if given.reads_weights and not has_weight_coins(key.arrays):
        raise Diverged("the key has no coins in the weights, and the exhibit says they were read")
    suspect = Replayed(
        Classifier(_Silent(given, file), files=file.files if file else ()),
        given.labels_only,
        given.mapping,
        given.send_private,
        queries=given.room,
        decoys_sent=stated.decoys,
        reads_weights=given.reads_weights,
        adapts=True,
        convention=given.adapted,
        server_crop=stated.server_crop,
        untried=given.untried,
        reruns=Reruns(*given.earlier_tests),
        secret=key.secret,
        turns=deque(turns),
        named=manifest.class_names,
    )
    suspect.client.reused = given.reused
    settings = VerifySettings(
        suspect.model,
        key,
        alpha=stated.alpha,
        images=images,
        check=given.check,
        stop_early=given.stop_early,
        reserve=given.reserve,
    )
    if manifest.claim and chain:
        plans = judges_plans(settings, manifest.claim, chain, suspect)
    else:
        plans = plans_of(settings, method, key, suspect)
    try:
        if manifest.claim and chain:
            found = committed_test(manifest.claim, chain, suspect, stated.alpha, plans)
        else:
            found = verdict(method, key, suspect, plans, key.slots, stated.alpha)
    except Diverged:
        # Their hash alone does not refuse them, since another library may decode them otherwise.
        if any(each.images and images_hash(each.images, key) != given.images for each in plans):
            raise InputError("--images are not those that the examiner used, in order") from None
        raise
    if suspect.turns:
        raise Diverged("the transcript answers more than the key's test asks")
    described = {"suspect", "suspect_sha256", "queries", "convention"}
    time = stated.time.isoformat() if stated.time else None
    return replace(found, time=time, **stated.model_dump(include=described))
