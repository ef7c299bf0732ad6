"""An honest claim, each way to cheat, and a dispute."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from asn1crypto import cms, tsp
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import Counting, task
from py_arkworks_bls12381 import G1Point
from servers import Server
from services import Authority, LocalBeacon, on_loopback

import certmark
from certmark import InputError, RunError, claim
from certmark.claim import registering
from certmark.claim.beacon import QUICKNET
from certmark.claim.record import Broken, Claim, Nonce, secret_hash, statement_id
from certmark.claim.signing import read_private
from certmark.randomness import digest
from certmark.settings.watermark import Querying
from certmark.watermark import verify
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import Recipient, toss
from certmark.watermark.key_file import KeyFile, open_key
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.verify import open_suspect


@pytest.fixture(scope="module")
def court(tmp_path_factory):
    """Signing keys and secrets are fixed, so that the coins are too."""
    folder = tmp_path_factory.mktemp("court")
    for name in "judge", "owner", "thief":
        key = Ed25519PrivateKey.from_private_bytes(digest(name))
        private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        (folder / name).write_bytes(private)
        (folder / f"{name}.pub").write_bytes(
            key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
        )
    authority = Authority(folder / "authority")
    trust = {"authority": authority.root, "judge": folder / "judge.pub"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registering, "new_secret", lambda purpose, _: digest(purpose))
        yield SimpleNamespace(folder=folder, authority=authority, trust=trust)


def commit(court, model, data, name, signer="owner", **options):
    files = SimpleNamespace(claim=court.folder / f"{name}.claim", key=court.folder / f"{name}.key")
    options = options if "beacon" in options else options | {"judge": court.trust["judge"]}
    options = {"send_private": True} | options
    files.state = claim.commit(
        model, data, key=files.key, out=files.claim, identity=court.folder / signer, **options
    )
    return files


def stamp(court, files):
    restamp(court, files.claim, files.state.request.read_bytes())


def restamp(court, path, request=None):
    reply = court.authority.reply(request or registering.request_for(Claim.read(path)))
    claim.stamp(path, reply, authority=court.authority.root)


def register(court, model, data, name, signer="owner", **options):
    files = commit(court, model, data, name, signer, **options)
    stamp(court, files)
    files.nonce = court.folder / f"{name}.nonce"
    claim.nonce(files.claim, identity=court.folder / "judge", out=files.nonce)
    assert claim.complete(files.claim, files.nonce, key=files.key).complete
    return files


@pytest.fixture(scope="module")
def honest(court, owner, data):
    files = register(court, owner.module, data, "honest", recipients=2, coins=64, reserve=32)
    files.marked = certmark.mark(
        certmark.load_model(owner.code, weights=owner.weights),
        data,
        key=files.key,
        out=court.folder / "copy.safetensors",
        recipient="Acme",
        max_loss=0.05,
        seed=0,
    )
    return files


@pytest.fixture(scope="module")
def victim(user_model):
    return user_model(seed=1).module


def named(*names, **how):
    return tuple(Recipient(name=name, slot=slot, **how) for slot, name in enumerate(names, 1))


def judged(court, files, model, **changes):
    options = {"claim": files.claim, "key": files.key} | court.trust | changes
    return claim.judge(model, **options)


def edited(source, target, **changes):
    Claim.read(source).model_copy(update=changes).write(target)
    return target


def failed_at(result):
    assert (
        not result.upheld and result.verdict is None and result.reason == result.checks[-1].detail
    )
    assert all(check.passed for check in result.checks[:-1]) and not result.checks[-1].passed
    return result.checks[-1].name


def test_a_claim_and_its_judging_can_be_estimated(court, honest, owner, data):
    later = commit(court, owner.module, data, "later", estimate=True)
    assert later.state.seconds > 0 and not later.claim.exists() and not later.key.exists()
    asked = judged(court, honest, owner.module).verdict.queries
    assert judged(court, honest, owner.module, estimate=True).queries == pytest.approx(asked, 0.5)


def test_an_honest_claim_is_upheld_against_the_copy_alone(court, honest, owner, victim, cli):
    run = ["claim", "judge", owner.code, "--claim", honest.claim, "--key", honest.key]
    run += ["--authority", court.authority.root, "--judge", court.trust["judge"]]
    result = cli(
        *run, "--weights", honest.marked.out, "--owner", court.folder / "owner.pub", "--json"
    )
    assert result.status == 0 and result.json["verdict"]["recipient"] == "Acme"
    assert [check["passed"] for check in result.json["checks"]] == [True] * 6
    innocent = cli(*run, "--weights", owner.weights)
    assert innocent.status == 1 and innocent.out.startswith("Not upheld: the suspect shows no")
    assert not judged(court, honest, victim).upheld
    assert not any("honesty" in note for note in honest.marked.notes)
    assert open_key(honest.key).secret.hex() not in honest.claim.read_text()


def test_a_judge_is_told_what_a_match_leaves_open_and_shown_no_image(court, honest, data, tmp_path):
    result = judged(court, honest, honest.marked.model, decoys=data)
    page = certmark.report(result, out=tmp_path / "page.html").out.read_text("utf-8")
    for words in "supplied, chose or cleaned", "decoys and --images did not come from the owner":
        assert words in str(result.verdict.notes) and words in page
    assert "data:image/png" not in page and "data:image/jpeg" not in page
    probe = open_key(honest.key).arrays["images"][0].tobytes()
    assert probe.hex() not in honest.claim.read_text() and honest.claim.stat().st_size < 20_000


def test_a_restored_backup_of_a_claims_key_names_no_wrong_holder(court, owner, data, tmp_path):
    files = register(court, owner.module, data, "restored", recipients=2, coins=72, reserve=0)
    backup, run = shutil.copy(files.key, tmp_path / "backup"), {"max_loss": 0.05, "seed": 0}
    certmark.mark(owner.module, data, key=files.key, recipient="Bolt", **run)
    cora = certmark.mark(owner.module, data, key=backup, recipient="Cora", **run)
    assert cora.slot == 2 and not certmark.verify(cora.model, files.key).match
    assert judged(court, files, cora.model, key=backup).verdict.recipients == ("Cora",)
    unnamed = judged(court, files, cora.model).verdict
    assert unnamed.match and not unnamed.recipients and "slot 2 matches" in str(unnamed.notes)


def test_no_step_replaces_a_file_unasked(court, honest, owner, data):
    for name in "kept.claim", "kept.claim.original.onnx", "kept.claim.tsq":
        (path := court.folder / name).write_text("precious")
        with pytest.raises(InputError, match="never overwritten"):
            commit(court, owner.module, data, "kept")
        with pytest.raises(InputError, match="--overwrite"):
            claim.nonce(honest.claim, identity=court.folder / "judge", out=path)
        assert path.read_text() == "precious" and not (court.folder / "kept.key").exists()
        path.unlink()


@pytest.fixture
def served(honest):
    """The copy without its weights, which would be tested too."""
    return Counting(honest.marked.model.module)


def test_a_source_has_half_of_alpha_whether_or_not_the_other_is_named(court, honest, served):
    one = judged(court, honest, served, registrations=1)
    two = judged(court, honest, served, registrations=1, beacon="quicknet")
    assert one.registrations == two.registrations == 1
    assert one.verdict.log10_p == two.verdict.log10_p
    plain = certmark.verify(served, honest.key)  # two slots, and one look
    assert one.verdict.log10_p == pytest.approx(plain.log10_p + np.log10(3 * 2))


def test_a_reserve_is_shown_only_if_it_can_reach_its_share_from_scores(court, honest, served):
    """32 coins give 2^-32, which is shared by 2 statistics, 2 tests, 2 sources and 3 slots."""
    most = int(1e-6 * 2**32 / 24)
    kept, dropped = (
        judged(court, honest, served, registrations=each).verdict.queries
        for each in (most, most + 1)
    )
    assert kept - dropped == 32 + len(open_key(honest.key).arrays["reserve_controls"])


def test_the_threshold_allows_for_registrations_and_committed_slots(court, honest, served):
    once = judged(court, honest, served, registrations=1).verdict
    usual = judged(court, honest, served)
    ten = judged(court, honest, served, registrations=10).verdict
    assert usual.registrations == 10**6 and ten.log10_p == pytest.approx(once.log10_p + 1)
    # 32 reserve coins cannot bear a million registrations, so they are not shown, and take no α.
    assert usual.verdict.queries < once.queries
    assert usual.verdict.log10_p == pytest.approx(once.log10_p + 6 - np.log10(2))
    assert once.slots == 3
    # 64 coins give 2^-64, which is shared by 2 statistics, 2 sources and 3 slots.
    most = int(1e-6 * 2**64 / 12)
    assert judged(court, honest, served, registrations=most * 99 // 100).upheld
    with pytest.raises(InputError, match="need 65 coins"):
        judged(court, honest, served, registrations=most * 101 // 100)


def test_a_changed_probe_or_secret_fails_before_any_query(court, honest):
    key, suspect = open_key(honest.key), Counting(honest.marked.model.module)
    for name in key.arrays:
        changed = key.arrays[name].copy()
        changed.reshape(-1).view("u1")[0] ^= 1
        forged = replace(key, arrays={**key.arrays, name: changed})
        assert failed_at(judged(court, honest, suspect, key=forged)) == "probes"
    assert failed_at(judged(court, honest, suspect, key=replace(key, secret=b"x"))) == "secret"
    crowded = replace(key, recipients=named("Acme", "B", "C"))
    assert failed_at(judged(court, honest, suspect, key=crowded)) == "slots"
    assert suspect.sent == 0


def test_only_what_the_judge_trusts_counts(court, honest, victim, tmp_path):
    stranger = Authority(tmp_path / "other")
    untrusted = judged(court, honest, victim, authority=stranger.root)
    assert failed_at(untrusted) == "timestamp" and "not from an authority" in untrusted.reason
    for given in {"judge": None, "beacon": "quicknet"}, {"judge": court.folder / "thief.pub"}:
        assert failed_at(judged(court, honest, victim, **given)) == "randomness"
    assert failed_at(judged(court, honest, victim, owner=court.folder / "thief.pub")) == "signature"


def test_a_backdated_or_missing_timestamp_fails(court, honest, victim, tmp_path):
    reply, year = Claim.read(honest.claim).timestamp, datetime.now(UTC).year
    earlier = reply.replace(str(year).encode().hex(), str(year - 1).encode().hex(), 1)
    assert earlier != reply
    for timestamp in earlier, None, "00":
        forged = edited(honest.claim, tmp_path / "forged", timestamp=timestamp)
        assert failed_at(judged(court, honest, victim, claim=forged)) == "timestamp"


def test_a_signature_on_plain_data_is_no_timestamp(court, honest, victim, tmp_path):
    reply = tsp.TimeStampResp.load(bytes.fromhex(Claim.read(honest.claim).timestamp))
    signed = reply["time_stamp_token"]["content"]
    plain = court.authority.sign_as_data(bytes(signed["encap_content_info"]["content"]))
    signed["signer_infos"] = cms.ContentInfo.load(plain)["content"]["signer_infos"]
    forged = edited(honest.claim, tmp_path / "forged", timestamp=reply.dump().hex())
    assert "not made as a timestamp" in judged(court, honest, victim, claim=forged).reason


def test_what_a_judge_could_not_use_is_refused_early(court, honest, owner, data, tmp_path):
    unstamped = edited(honest.claim, tmp_path / "claim", timestamp=None)
    reply = Authority(tmp_path / "other").reply(registering.request_for(Claim.read(unstamped)))
    with pytest.raises(InputError, match="not from an authority"):
        claim.stamp(unstamped, reply, authority=court.authority.root)
    assert Claim.read(unstamped).timestamp is None
    with pytest.raises(InputError, match="give --coins 78"):
        commit(court, owner.module, data, "crowd", beacon="quicknet", recipients=99_999, coins=64)
    suspect = Counting(owner.module)
    with pytest.raises(InputError, match="too small"):
        judged(court, honest, suspect, queries=100, registrations=1)
    with pytest.raises(InputError, match="too small"):  # 48 coins would fit, and could not suffice
        judged(court, honest, suspect, queries=100, registrations=10**9)
    with pytest.raises(InputError, match="need 157 coins, and the mark has 64"):
        judged(court, honest, suspect, registrations=10**40)
    assert suspect.sent == 0


@pytest.fixture(scope="module")
def fitted(court, honest, victim):
    """The best of thousands of secrets against someone else's model, once the nonce is known."""
    key = open_key(honest.key)
    weights = (
        Unlearning()
        .examine(key.arrays, open_suspect(Querying(victim, device="cpu"), False))
        .statistics
    )
    secrets = [digest(number) for number in range(5000)]
    heads = np.stack([toss(each, key.origin, len(weights[0])) for each in secrets])
    return replace(key, secret=secrets[log10_p(weights, heads).argmin()], recipients=())


def test_an_owner_who_tries_thousands_of_secrets_fails(court, honest, victim, fitted, tmp_path):
    assert certmark.verify(victim, fitted, alpha=0.01).match  # which is why a key alone won't do
    assert failed_at(judged(court, honest, victim, key=fitted, alpha=0.01)) == "secret"

    old = Claim.read(honest.claim)
    text = old.terms.model_copy(update={"secret": secret_hash(fitted.secret)}).model_dump_json()
    forged = edited(honest.claim, tmp_path / "forged", statement=text)
    run = {"claim": forged, "key": fitted, "alpha": 0.01}
    assert failed_at(judged(court, honest, victim, **run)) == "signature"
    signature = read_private(court.folder / "owner").sign(statement_id(text)).hex()
    edited(forged, forged, signature=signature)
    assert "of another statement" in judged(court, honest, victim, **run).reason
    edited(forged, forged, timestamp=None)
    restamp(court, forged)
    assert "did not sign this nonce" in judged(court, honest, victim, **run).reason
    fresh = claim.nonce(forged, identity=court.folder / "judge", out=tmp_path / "nonce").out
    edited(forged, forged, nonce=Nonce.model_validate_json(fresh.read_text()))
    result = judged(court, honest, victim, **run)
    assert result.verdict is not None and not result.upheld and "no evidence" in result.reason


def test_names_timestamps_nonces_and_the_keys_own_word_change_no_coin(court, honest, tmp_path):
    key, model = open_key(honest.key), honest.marked.model
    usual = judged(court, honest, model).verdict.log10_p
    assert (
        len(
            {
                replace(key, recipients=named(str(n), by_name=True), slot=1).heads(99).tobytes()
                for n in range(2000)
            }
        )
        == 1
    )
    lying = key.registration.model_copy(update={"randomness": "00", "slots": 9})
    for forged in (
        replace(key, recipients=named("Bolt", "Cog", by_name=True), registration=None),
        replace(key, registration=lying),
    ):
        assert judged(court, honest, model, key=forged).verdict.log10_p == usual
    for _ in range(5):
        again = edited(honest.claim, tmp_path / "again", timestamp=None)
        restamp(court, again)
        assert Claim.read(again).timestamp != Claim.read(honest.claim).timestamp
        assert judged(court, honest, model, claim=again).verdict.log10_p == usual
    claim.nonce(honest.claim, identity=court.folder / "judge", out=tmp_path / "nonce")
    assert (tmp_path / "nonce").read_bytes() == honest.nonce.read_bytes()


def test_a_claim_takes_no_mapping_by_hand_or_by_a_list_of_classes(
    court, honest, victim, owner, cli
):
    refused = cli("claim", "judge", owner.code, "--mapping", "1,0,2,3")
    assert refused.status == 2 and "--mapping" in refused.err

    def by_name(images):
        return [dict(zip("abcd", row, strict=True)) for row in victim(images).softmax(1).tolist()]

    verdicts = [
        judged(court, honest, certmark.load_model(by_name, classes=list(order)), alpha=0.5).verdict
        for order in ("abcd", "dcba", "badc")
    ]
    assert verdicts[0] == verdicts[1] == verdicts[2] and verdicts[0].mapping_by == "procedure"


def test_when_a_thief_marks_again_the_dispute_favours_the_first_owner(
    court, honest, owner, victim, data, cli
):
    stolen = honest.marked.model
    thief = register(court, stolen, data, "thief", "thief")
    again = certmark.mark(stolen, data, key=thief.key, max_loss=0.05, seed=1).model
    assert judged(court, thief, again).upheld  # the thief's claim is sound

    first = claim.Party(honest.claim, honest.key, owner.module)
    second = claim.Party(thief.claim, thief.key, stolen)
    assert claim.dispute(first, second, **court.trust).favours == "first"
    assert claim.dispute(first, second, **court.trust, alpha=1e-13).favours == "first"
    with pytest.MonkeyPatch.context() as patch:  # as for keys of version 1
        patch.setattr(verify, "has_weight_coins", lambda _: False)
        strict = claim.dispute(first, second, **court.trust, alpha=1e-13)
    assert strict.favours is None and "the first claim could not be upheld" in strict.reason
    ruling = cli(
        *("claim", "dispute", "--authority", court.authority.root, "--judge", court.trust["judge"]),
        *("--first", thief.claim, thief.key, thief.state.original),
        *("--second", honest.claim, honest.key, honest.state.original),
    )
    assert ruling.status == 0 and ruling.out.startswith("For the second party")
    for other in victim, honest.state.original:
        swapped = claim.dispute(first, replace(second, original=other), **court.trust)
        assert swapped.favours is None and "not the one committed to" in swapped.reason
    for code in owner.code, Path(owner.code):
        with pytest.raises(InputError, match="a party's code"):
            claim.dispute(first, replace(second, original=code), **court.trust)
    stranger = register(court, victim, data, "stranger", "thief")
    apart = claim.dispute(first, claim.Party(stranger.claim, stranger.key, victim), **court.trust)
    assert apart.favours is None and "neither" in apart.reason


def test_a_partys_file_must_fix_the_computation_as_well_as_the_tensors(court, own_file, data):
    """The same tensors, committed to once as a file of certmark's and once as a module."""
    as_file = register(court, own_file, data, "file")
    as_module = register(court, certmark.load_model(own_file).module, data, "module")
    parties = (claim.Party(each.claim, each.key, own_file) for each in (as_file, as_module))
    result = claim.dispute(*parties, **court.trust)
    assert [side.checks[-1].passed for side in (result.first, result.second)] == [True, False]


def test_the_steps_refuse_to_run_out_of_order_or_twice(court, honest, marked, owner, data):
    with pytest.raises(InputError, match="cannot gain a claim later"):
        claim.commit(
            owner.module,
            data,
            key=marked.key,
            out=court.folder / "late",
            identity=court.folder / "owner",
            judge=court.trust["judge"],
        )
    files = commit(court, owner.module, data, "waiting")
    for job in (
        lambda: certmark.mark(owner.module, data, key=files.key),
        lambda: certmark.verify(owner.module, files.key),
    ):
        with pytest.raises(InputError, match="no coins yet"):
            job()
    with pytest.raises(InputError, match="no timestamp"):
        claim.complete(files.claim, honest.nonce, key=files.key)
    with on_loopback(lambda _, request: court.authority.reply(request).read_bytes()) as url:
        assert (
            claim.stamp(files.claim, url, authority=court.authority.root).stamped
            and not files.state.request.exists()
        )
        with pytest.raises(InputError, match="has a timestamp"):
            claim.stamp(files.claim, url, authority=court.authority.root)
    with pytest.raises(InputError, match="did not sign this nonce"):
        claim.complete(files.claim, honest.nonce, key=files.key)
    with pytest.raises(InputError, match="not the key of the claim"):
        claim.complete(honest.claim, honest.nonce, key=files.key)
    with pytest.raises(InputError, match="does not name"):
        claim.nonce(files.claim, identity=court.folder / "thief", out=court.folder / "n")
    full = replace(open_key(honest.key), recipients=named("A", "B"))
    KeyFile(court.folder / "full").create(full)
    with pytest.raises(InputError, match="room for 2 recipients"):
        certmark.mark(owner.module, data, key=court.folder / "full", recipient="C")


def test_a_beacon_gives_the_coins_only_from_its_named_later_round(
    court, owner, data, victim, tmp_path, monkeypatch
):
    beacon, other = LocalBeacon(tmp_path / "info"), LocalBeacon(tmp_path / "other", 7)
    files = commit(court, owner.module, data, "beacon", beacon=beacon.info)
    stamp(court, files)
    number, run = files.state.round, {"key": files.key, "beacon": beacon.info}
    with on_loopback(lambda *_: b"") as url, pytest.raises(RunError, match="not due until"):
        claim.complete(files.claim, url, **run)
    for wrong in beacon.pulse(number - 1), other.pulse(number):
        with pytest.raises(InputError, match="not the beacon's signature"):
            claim.complete(files.claim, wrong, **run)

    def clock(minutes):
        now = datetime.now(UTC) + timedelta(minutes=minutes)
        stopped = SimpleNamespace(now=lambda _: now, fromtimestamp=datetime.fromtimestamp)
        for module in "registering", "beacon":
            monkeypatch.setattr(f"certmark.claim.{module}.datetime", stopped)

    clock(60)
    with on_loopback(lambda path, _: beacon.pulse(int(path[8:-4])).read_bytes()) as url:
        claim.complete(files.claim, f"{url}?a=b", **run)
    result = judged(court, files, victim, beacon=beacon.info)
    assert all(check.passed for check in result.checks) and result.registrations == 10**9
    for nonces, allowed in (1, 10**9), (10**12, 10**12):
        both = judged(court, files, victim, beacon=beacon.info, registrations=nonces)
        assert both.registrations == allowed
    alone = judged(court, files, victim, beacon=beacon.info, judge=None, registrations=5)
    assert alone.registrations == 5
    assert "another beacon" in judged(court, files, victim, beacon="quicknet").reason
    assert "no --beacon" in judged(court, files, victim, registrations=3).reason

    clock(-60)  # an owner who names a round that is already public
    late = commit(court, owner.module, data, "late", beacon=beacon.info)
    stamp(court, late)
    edited(late.claim, late.claim, beacon_signature=beacon.signature(late.state.round))
    assert "could have known the coins" in judged(court, late, victim, beacon=beacon.info).reason


def test_a_real_quicknet_round_has_one_signature():
    signature = (
        "b44679b9a59af2ec876b1a6b1ad52ea9b1615fc3982b1957"
        "6350f93447cb1125e342b73a8dd2bacbe47e4b6b63ed5e39"
    )
    published = "fe290beca10872ef2fb164d2aa4442de4566183ec51c56ff3cd603d930e54fdd"
    assert QUICKNET.randomness(1000, signature) == published
    outside = G1Point.from_compressed_bytes_unchecked(b"\x80" + bytes(47))  # of order three
    moved = G1Point.from_compressed_bytes(bytes.fromhex(signature)) + outside
    for number, wrong in (
        (1001, signature),
        (1000, bytes(moved.to_compressed_bytes()).hex()),
        (1000, "00"),
    ):
        with pytest.raises(Broken):
            QUICKNET.randomness(number, wrong)


def test_identities_are_private_and_files_of_the_wrong_kind_are_named(court, honest, tmp_path, cli):
    made = cli("claim", "identity", tmp_path / "me", "--json").json
    assert (tmp_path / "me").stat().st_mode & 0o77 == 0
    assert read_private(made["private"]).public_key().public_bytes_raw().hex() == made["public_key"]
    assert "never overwritten" in cli("claim", "identity", tmp_path / "me").err
    with pytest.raises(InputError, match="is not a claim"):
        Claim.read(honest.nonce)
    newer = shutil.copy(honest.claim, tmp_path / "newer")
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="newer certmark"):
        Claim.read(newer)


def test_an_onnx_file_can_be_claimed_and_disputed_by_its_weights(court, owner, victim, tmp_path):
    def exported(module, name):
        return certmark.export(
            certmark.load_model(module, input_shape=(1, 12, 12)), out=tmp_path / name
        ).out

    original = exported(owner.module, "original.onnx")
    ours = register(court, original, None, "graph", recipients=1)
    copy = certmark.mark(original, key=ours.key, out=tmp_path / "copy.onnx", recipient="Acme").out
    found = judged(court, ours, copy)
    assert found.upheld and found.verdict.recipients == ("Acme",)
    assert any("came from the accused" in note for note in found.verdict.notes)
    tries = 2 * 10**6 * 2  # two sources, the usual registrations, and two slots
    assert found.verdict.log10_p == pytest.approx(-1024 * np.log10(2) + np.log10(tries), abs=0.01)
    assert not judged(court, ours, victim).upheld and not judged(court, ours, original).upheld

    theirs = register(court, copy, None, "regraph", signer="thief")
    parties = (claim.Party(each.claim, each.key, each.state.original) for each in (theirs, ours))
    assert claim.dispute(*parties, **court.trust).favours == "second"


def test_a_claim_on_labels_takes_no_copy_that_only_its_weights_would_show(court, owner, data):
    files = register(court, owner.module, data, "labels", labels_only=True, coins=64, reserve=0)
    with pytest.raises(InputError, match="copies need training"):
        certmark.mark(owner.module, key=files.key, steps=0)


def test_by_default_a_judge_gets_no_private_image_and_can_test_a_url(court, owner, data, victim):
    files = register(court, owner.module, data, "public", send_private=False)
    copy = certmark.mark(owner.module, data, key=files.key, max_loss=0.05).model
    held = files.key.read_bytes()
    assert not any(each.tobytes() in held for each in task(1000)[0])
    with Server(copy.module) as stolen, Server(victim) as innocent:
        found = judged(court, files, stolen.url(), images=task(500, seed=9)[0])
        assert found.upheld and "--images did not come from the owner" in str(found.verdict.notes)
        assert not judged(court, files, innocent.url()).upheld
