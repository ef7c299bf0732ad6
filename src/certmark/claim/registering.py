"""The steps before marking: commit, have it timestamped, and take in the later randomness."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from certmark.claim.beacon import Beacon, beacon_randomness, open_beacon, signature_from
from certmark.claim.fetching import exchange
from certmark.claim.record import Claim, Nonce, Statement, read_record, read_small, secret_hash
from certmark.claim.signing import nonce_randomness, public_hex, read_private, read_public, signed
from certmark.claim.thresholds import fewest_coins, needed_log10_p, usual_registrations
from certmark.claim.timestamps import (
    QUERY_TYPE,
    read_authorities,
    request_for,
    stamp_of,
    trusted_stamp,
)
from certmark.data.images import Shape
from certmark.errors import InputError, RunError, writing
from certmark.files import check_output, locked, write_atomically
from certmark.models.classifier import Classifier
from certmark.models.conversion import to_onnx
from certmark.models.loading import as_classifier
from certmark.models.runtimes import Runtime
from certmark.progress import log
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.claims import CommitSettings, CompleteSettings, StampSettings
from certmark.settings.watermark import USUAL_ALPHA, MarkSettings, NewKey
from certmark.urls import is_url
from certmark.watermark.key import MOST_SLOTS, Key, Registration
from certmark.watermark.key_file import KeyFile
from certmark.watermark.parts import require_answers, without_weight_coins
from certmark.watermark.recipients import slot_record
from certmark.watermark.schemes.unlearning import Unlearning, kinds_of, usual_coins

_SPARE_COINS = 8  # for coins that the model does not follow, and for several statistics


@dataclass(frozen=True)
class Registered:
    """How far a claim has come."""

    claim: Path
    id: str
    original: Path | None = None
    """The unmarked model without its code, which the owner keeps for a dispute."""
    request: Path | None = None
    """The file to send to a timestamp authority, until the claim has a timestamp."""
    stamped: str | None = None
    round: int | None = None
    round_due: str | None = None
    complete: bool = False


@job(CommitSettings)
def commit(settings: CommitSettings) -> Registered:
    """Make a new key, and write a signed claim that fixes its test images, its test and its secret.

    The key's secret bits will also depend on a random value that comes later, from the `judge` or
    the `beacon`. That prevents the false claims of ownership that Liu et al. (2023) describe.
    """
    from certmark.training.trainable import has_weights
    from certmark.training.trainer import Trainer
    from certmark.watermark.preparing import (
        images_given,
        prepare,
        trains,
        untrained_arrays,
        weights_sha256,
    )

    judge, beacon, slots = settings.judge, settings.beacon, 1 + settings.recipients
    if (judge is None) == (beacon is None):
        raise InputError("name where the later randomness comes from: --judge or --beacon")
    if not 1 <= slots <= MOST_SLOTS:
        raise InputError(f"--recipients is from 0 to {MOST_SLOTS - 1:,}, not {slots - 1}")
    signer, chain = read_private(settings.identity), None if beacon is None else open_beacon(beacon)
    judge_key = None if judge is None else read_public(judge)
    file = KeyFile(Path(settings.key), settings.passphrase)
    if file.path.exists():
        raise InputError(f"{file.path} exists, and a key cannot gain a claim later; name another")
    path = check_output(settings.out, inputs=[check_output(file.path)])
    _require_new(path)
    original = as_classifier(settings.model, settings.device)
    model_sha256 = weights_sha256(original, "mark")
    shared = {each.name: getattr(settings, each.name) for each in NewKey.described()}
    marking, shape = MarkSettings(**shared), original.spec.input_shape
    if settings.labels_only and not (trains(marking, original) and has_weights(original)):
        raise InputError("--labels-only needs a mark that is trained: a PyTorch model, and --data")
    if trains(marking, original):
        source = images_given(marking, original)
        assert source is not None
        prepared, _ = prepare(marking, original, source, Trainer(original.runtime.device))
        prepared = replace(prepared, keeps_private=settings.send_private)
        arrays, shape = Unlearning().select(prepared), prepared.images.shape
        if settings.labels_only:  # no judge would read them, so no copy may rest on them
            arrays = without_weight_coins(arrays)
            require_answers(arrays)
    else:
        arrays = untrained_arrays(original, marking)
    made = Key(Unlearning.name, arrays, model_sha256, new_secret("key", None))
    needed = _needed_evidence(made, slots, by_beacon=chain is not None)
    graph = _code_free(original, shape)
    due = datetime.now(UTC) + timedelta(minutes=settings.wait)
    statement = Statement(
        owner=public_hex(signer),
        model_sha256=model_sha256,
        graph_sha256=graph.sha256 if graph else None,
        preprocessing=original.spec,
        probes=made.commitment.hex(),
        secret=secret_hash(made.secret),
        labels_only=settings.labels_only,
        slots=slots,
        judge=judge_key,
        beacon=chain.round_from(due) if chain else None,
    )
    claim = signed(signer, statement)
    registration = Registration(statement=claim.id.hex(), slots=slots, needed_log10_p=needed)
    with writing(slot_record(made)):
        slot_record(made).mkdir(parents=True, exist_ok=True)
    with locked(path, wait=True):
        _require_new(path)
        file.create(replace(made, registration=registration))
        if graph:
            write_atomically(_original_path(path), graph.graph or b"", private=True)
        claim.write(path)
        write_atomically(_request_path(path), request_for(claim))
    return _progress(path, claim, chain)


def _require_new(claim: Path) -> None:
    for each in filter(Path.exists, (claim, _original_path(claim), _request_path(claim))):
        raise InputError(f"{each} exists, and a claim's files are never overwritten")


def _needed_evidence(key: Key, slots: int, *, by_beacon: bool) -> float:
    """From one kind of coin, which shares the usual α with the others and with the reserve."""
    kinds, registrations = kinds_of(key.arrays), usual_registrations(by_beacon=by_beacon)
    needed = needed_log10_p(USUAL_ALPHA, slots, registrations, tests=2 + len(kinds))
    fewest = fewest_coins(needed) + _SPARE_COINS
    if kinds and kinds[0] != "learnt" and usual_coins(key.arrays, kinds[0]) < fewest:
        raise InputError(f"a judge could not uphold so small a mark; give --coins {fewest} or more")
    return needed


def _code_free(model: Classifier, shape: Shape | None) -> Runtime | None:
    """For a dispute, in which no party's code may run. None: the model's own file will serve."""
    if model.card and model.card.architecture:
        return None
    if model.runtime.graph is not None:
        return model.runtime
    if shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    try:
        return to_onnx(model, shape).runtime
    except RunError as error:
        log.warning("In a dispute, the judge will have to build your model: %s", error)
        return None


@job(StampSettings)
def stamp(settings: StampSettings) -> Registered:
    """Add an RFC 3161 timestamp to a claim, and check it just as a judge will."""
    path, source = Path(settings.claim), settings.source
    roots = read_authorities(settings.authority)
    with locked(path):
        held = Claim.read(path)
        if held.timestamp is not None:
            raise InputError(f"{path} has a timestamp, and a later one would only prove less")
        if is_url(str(source)):
            reply = exchange(str(source), request_for(held), QUERY_TYPE)
        else:
            reply = read_small(Path(source), "an RFC 3161 reply")
        stamped = held.model_copy(update={"timestamp": reply.hex()})
        trusted_stamp(stamped, roots)
        stamped.write(path)
    _request_path(path).unlink(missing_ok=True)
    return _progress(path, stamped)


@job(CompleteSettings)
def complete(settings: CompleteSettings) -> Registered:
    """Finish a claim's key with the judge's nonce or the beacon's round, ready for `mark`."""
    path, source, key, chain = Path(settings.claim), settings.source, settings.key, None
    held = Claim.read(path)
    stamped = stamp_of(held)
    if held.terms.judge is not None:
        given = read_record(Path(source), Nonce, "a judge's nonce")
        held = held.model_copy(update={"nonce": given})
        randomness = nonce_randomness(held, held.terms.judge or "")
    else:
        chain = open_beacon(settings.beacon)
        signature = signature_from(source, held, chain, stamped)
        held = held.model_copy(update={"beacon_signature": signature})
        randomness = beacon_randomness(held, chain, stamped)

    def with_coins(waiting: Key) -> Key:
        known = waiting.registration
        if known is None or known.statement != held.id.hex():
            raise InputError(f"{key} is not the key of the claim {path}")
        if known.randomness not in (None, randomness):
            raise InputError(f"{key} has its coins, and they are never redrawn")
        held.write(path)  # first, so that no key has coins that its claim cannot show
        return replace(waiting, registration=known.model_copy(update={"randomness": randomness}))

    KeyFile(Path(key), settings.passphrase).amend(with_coins)
    return _progress(path, held, chain)


def _original_path(claim: Path) -> Path:
    return claim.with_name(f"{claim.name}.original.onnx")


def _request_path(claim: Path) -> Path:
    return claim.with_name(f"{claim.name}.tsq")


def _progress(path: Path, claim: Claim, chain: Beacon | None = None) -> Registered:
    named = claim.terms.beacon
    return Registered(
        claim=path,
        id=claim.id.hex(),
        original=_original_path(path) if claim.terms.graph_sha256 else None,
        request=_request_path(path) if claim.timestamp is None else None,
        stamped=None if claim.timestamp is None else stamp_of(claim).time.isoformat(),
        round=named.number if named else None,
        round_due=chain.time_of(named.number).isoformat() if chain and named else None,
        complete=claim.nonce is not None or claim.beacon_signature is not None,
    )
