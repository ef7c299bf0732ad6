"""Every kind of test leaves an exhibit that recomputes, and no change to one goes unseen."""

import copy
import io
import json
import random
import shutil
import subprocess
import zlib
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from helpers import Counting, task
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from servers import Server

import certmark
from certmark import InputError, RunError
from certmark.claim.signing import read_private, read_public
from certmark.data.images import image_digest, to_batch
from certmark.data.procedural import pictures
from certmark.exhibits import bundle
from certmark.watermark.key import Key, Recipient
from certmark.watermark.key_file import open_key
from certmark.watermark.learnt import Learnt
from certmark.watermark.planning import _fresh
from certmark.watermark.suspect import Suspect
from certmark.watermark.transcript import checksums

SAMPLES = Path(__file__).parents[1] / "samples"
OLD, NEW = SAMPLES / "version-1", SAMPLES / "version-2"
KEY, ACME = OLD / "owner.key", OLD / "acme.safetensors"
STOLEN = certmark.load_model(ACME).module
NAMES = {"examiner": "Examining Office", "owner_name": "Vendor Ltd", "case": "2027/14"}
FLAGS = "--exhibit", "case.zip", "--identity", "me.pem", "--examiner", "Examining Office"
FLAGS += "--owner-name", "Vendor Ltd", "--case", "2027/14"
CHECK = "check-exhibit", "case.zip", "--signer", "me.pem.pub"
TRUST = {"authority": OLD / "roots.pem", "judge": OLD / "judge.pub"}


@pytest.fixture(autouse=True)
def _examiner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CERTMARK_CACHE", str(tmp_path / "cache"))
    certmark.claim.identity("me.pem")


def examine(model, key=KEY, job=certmark.verify, **options):
    signing = NAMES | {"exhibit": "case.zip", "identity": "me.pem", "overwrite": True}
    return job(model, key=key, **signing | options)


def check(key=KEY, **options):
    return certmark.check_exhibit("case.zip", signer="me.pem.pub", key=key, **options)


def recomputes(model, key=KEY, needs=None, **options):
    """The whole result must come back, as far as its notes and its picture."""
    result = examine(model, key, **options)
    checked = check(key, **needs or {})
    assert checked.outcome == "confirmed", checked.reason
    assert checked.verdict == replace(result, exhibit=None) and checked.tested == result.time
    return result


def parts():
    return bundle.unpack(Path("case.zip").read_bytes(), Path("case.zip"))


def sign_again(change, identity="me.pem"):
    """As a dishonest examiner would. `change` edits the manifest, the result and the arrays."""
    held = parts()
    manifest, result = json.loads(held[bundle.MANIFEST]), json.loads(held[bundle.RESULT])
    arrays = safetensors.numpy.load(held[bundle.TRANSCRIPT])
    hashes = manifest["sha256"]
    change(manifest, result, arrays)
    held[bundle.RESULT] = json.dumps(result).encode()
    held[bundle.TRANSCRIPT] = safetensors.numpy.save(arrays)
    hashes |= {name: sha256(held[name]).hexdigest() for name in (bundle.RESULT, bundle.TRANSCRIPT)}
    held[bundle.MANIFEST] = json.dumps(manifest).encode()
    held[bundle.SIGNATURE] = read_private(identity).sign(held[bundle.MANIFEST])
    Path("case.zip").write_bytes(bundle.pack(held))


def in_bytes(images):
    return STOLEN(images / 255)[:, [2, 0, 3, 1]]


def by_name(images):
    """It names only its best class, so its classes come to light one by one."""
    return [{["é\ud800", "<b>", "c", "a"][each]: 1.0} for each in STOLEN(images).argmax(1)]


def choosy(images):
    refused = torch.tensor([zlib.crc32(each.numpy().tobytes()) % 5 == 0 for each in images])
    return STOLEN(images).masked_fill(refused[:, None], torch.nan)


@pytest.mark.parametrize(
    ("model", "options", "shows"),
    [
        (ACME, {}, "used_scores"),
        (ACME, {"labels_only": True, "alpha": 1e-9, "check": 2}, "recipient"),
        (ACME, {"reserve": True}, "reserve"),
        (ACME, {"stop_early": True}, "stopped_early"),
        (ACME, {"decoys": task(300, seed=7)[0], "queries": 200}, "decoys"),
        (in_bytes, {}, "mapping"),
        (in_bytes, {"mapping": [2, 0, 3, 1]}, "mapping"),
        (by_name, {"stop_early": True}, "suspect_classes"),
        (choosy, {}, "refused"),
    ],
)
def test_each_way_of_asking_recomputes_to_the_same_result(model, options, shows):
    result = recomputes(model, **options)
    assert result.match and getattr(result, shows)


@pytest.mark.parametrize(
    ("answer", "used_scores"),
    [
        (lambda scores: scores.argmax(1), False),
        (lambda scores: [f"item-{each}" for each in scores.argmax(1)], False),
        (lambda scores: [{f"item-{e.argmax()}": e.softmax(0).max().item()} for e in scores], True),
    ],
    ids=["number", "name", "name and score"],
)
def test_scores_are_said_to_be_used_only_if_they_were_given(answer, used_scores):
    result = recomputes(lambda images: answer(STOLEN(images)), stop_early=True)
    assert result.match and result.used_scores == used_scores
    assert (b"labels and scores" in parts()[bundle.REPORT]) == used_scores


@pytest.mark.parametrize("queries_only", [False, True])
def test_the_pages_command_names_the_suspect_if_its_weights_were_read(queries_only):
    folder = SAMPLES / "version-2"
    examine(folder / "public.onnx", folder / "public.key", queries_only=queries_only, queries=200)
    assert (b">--suspect<" in parts()[bundle.REPORT]) != queries_only


def test_no_evidence_is_confirmed_too(cli, owner):
    assert not recomputes(owner.module).match
    ran = cli(*CHECK, "--key", KEY)
    assert ran.status == 0 and "Confirmed" in ran.out and "No evidence" in ran.out


def test_broad_coins_and_an_encrypted_key():
    assert recomputes(OLD / "broad.safetensors", OLD / "broad.key").coins > 64
    assert recomputes(ACME, OLD / "sealed.key", {"passphrase": "sample"}, passphrase="sample").match


def test_from_the_shell_and_with_no_server_left_or_credential_kept(cli, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter3-token")
    with Server(STOLEN) as server:
        url = server.url().replace("//", "//ann:hunter2@") + "?key=hunter2"
        asking = "--send-private", "--token-env", "TOKEN", "--token-header", "x-key"
        ran = cli("verify", url, "--key", KEY, *asking, *FLAGS)
    assert ran.status == 0 and ran.out.endswith("The signed exhibit is case.zip.\n"), ran.err
    assert b"hunter" not in Path("case.zip").read_bytes()
    checked = cli(*CHECK, "--key", KEY, "--report", "r.html")
    assert checked.status == 0 and ran.out.splitlines()[0] in checked.out
    assert "page inside the exhibit" in checked.out
    for text in checked.out, parts()[bundle.REPORT].decode(), Path("r.html").read_text("utf-8"):
        assert all(each in text for each in (*NAMES.values(), server.url(), "Acme"))
        assert "is the examiner" in text
    Path("saved.json").write_text(cli(*CHECK, "--key", KEY, "--json").out)
    assert "is unchanged, and its verdict follows" in certmark.report("saved.json").verdicts[0]


def test_a_urls_earlier_tests_and_ledger_go_with_it_and_a_check_counts_as_no_test(owner):
    options = {"send_private": True, "labels_only": True}
    with Server(owner.module) as server:
        assert not recomputes(server.url(), **options).match
        server.model = STOLEN
        for _ in range(2):
            result = examine(server.url(), ledger="paid", **options)
    assert "earlier tests of the URL: 1" in str(result.notes) and "ledger" in str(result.notes)
    shutil.rmtree("cache")
    assert check().verdict == replace(result, exhibit=None) and not Path("cache").exists()


def test_an_exhibit_that_cannot_be_written_loses_no_paid_answer(monkeypatch):
    told = "found a match for Acme .* at p ≤ .* would pass .* answers are kept"
    with Server(STOLEN) as server:
        with monkeypatch.context() as patch, pytest.raises(RunError, match=told):
            patch.setattr(bundle, "LARGEST", 100)
            examine(server.url(), send_private=True)
        assert "112 answers came from the ledger" in str(
            recomputes(server.url(), send_private=True).notes
        )


def test_evidence_in_the_weights_needs_the_suspects_file(cli):
    model, key = NEW / "public.onnx", NEW / "public.key"
    result = recomputes(model, key, {"suspect": model}, queries=1000)
    assert [each.kind for each in result.evidence][:2] == ["weights", "memorised"]
    assert sha256(model.read_bytes()).hexdigest() in parts()[bundle.REPORT].decode()
    partly = cli(*CHECK, "--key", key, "--json")
    assert (partly.status, partly.json["outcome"], partly.json["verdict"]) == (
        1,
        "incomplete",
        None,
    )
    passed = [each["name"] for each in partly.json["checks"] if each["passed"]]
    assert (
        "memorised" in passed and "weights" not in passed and "--suspect" in partly.json["reason"]
    )
    with pytest.raises(InputError, match="not the model whose weights were read"):
        check(key, suspect=STOLEN)
    with Server(STOLEN) as server, pytest.raises(InputError, match="must be a file"):
        check(key, suspect=server.url())
    assert not server.gets


def test_only_the_file_that_was_tested_confirms_it():
    model, key = NEW / "weights.onnx", NEW / "weights.key"
    graph = onnx.load(model)
    graph.doc_string = "the same weights in another model"
    onnx.save(graph, "other.onnx")
    examine(model, key)
    with pytest.raises(InputError, match="not the file that was tested"):
        check(key, suspect="other.onnx")
    sign_again(lambda _, result, __: result.update(suspect_sha256="ab" * 32))
    with pytest.raises(InputError, match="not the model"):
        check(key, suspect=model)
    sign_again(lambda manifest, *_: manifest["conditions"].update(weights=None))
    with pytest.raises(InputError, match="which weights were read"):
        check(key)

    examine(ACME)  # by its answers alone
    assert "suspect" in [each.name for each in check(suspect=ACME).checks]
    with pytest.raises(InputError, match="not the file that was tested"):
        check(suspect=OLD / "broad.safetensors")


class Caching(torch.nn.Sequential):
    def forward(self, images):
        self.cache = torch.ones(2, 2)
        return super().forward(images)


def test_a_module_that_fills_a_cache_as_it_answers_is_still_recognised(marked):
    tested, fresh = (Caching(copy.deepcopy(marked.model.module)) for _ in range(2))
    examine(tested, marked.key, queries=300)
    sign_again(lambda _, result, __: result.update(suspect_sha256="ab" * 32))
    checked = check(marked.key, suspect=fresh)
    assert checked.outcome == "confirmed" and "not the model's hash" in checked.notes[0]
    assert checked.verdict.suspect_sha256 == certmark.load_model(fresh).runtime.sha256


def test_weights_alone_and_a_file_that_cannot_be_run(owner, marked):
    weights = NEW / "weights.onnx"
    assert recomputes(weights, NEW / "weights.key", {"suspect": weights}).queries == 0
    torch.save(marked.model.module.state_dict(), "bare.pt")
    result = recomputes("bare.pt", marked.key, {"suspect": "bare.pt"})
    assert result.match and "only the weights were read" in str(result.notes)
    module = certmark.load_model(owner.code, weights=marked.out)
    recomputes(module, marked.key, {"suspect": owner.code, "weights": marked.out}, queries=300)


def test_a_suspect_that_fails_part_way_fails_there_again(marked):
    model = certmark.load_model(NEW / "public.onnx")
    failing = Counting(lambda images: model.query(images.numpy()).logits, 500, ValueError)
    result = recomputes(failing, NEW / "public.key", queries=1300)
    assert result.match and "learnt coins could not be tested" in str(result.notes)

    broken = copy.deepcopy(marked.model.module)
    broken.head.bias.data.fill_(torch.nan)
    result = recomputes(broken, marked.key, {"suspect": broken}, queries=300)
    assert result.match and "refused all" in str(result.notes)
    assert check(marked.key).outcome == "incomplete"


def test_fresh_images_stay_out_of_the_exhibit_and_are_needed_to_check_it():
    model, key = NEW / "public.onnx", NEW / "public.key"
    shape = Learnt.of(open_key(key).arrays).shape
    fresh, others = (pictures(60, shape, torch.manual_seed(seed)).numpy() for seed in (1, 2))
    options = {"images": fresh, "check": 2, "queries_only": True, "queries": 1300}
    result = recomputes(model, key, {"images": fresh}, **options)
    assert [each.kind for each in result.evidence] == ["memorised", "learnt"]
    assert "--images" in check(key).reason
    with pytest.raises(InputError, match="not those that the examiner used"):
        check(key, images=others)
    images = _fresh(fresh, open_key(key).arrays, Suspect(certmark.load_model(model), False))
    assert images.fingerprint.hex().encode() not in Path("case.zip").read_bytes()


def test_an_exhibit_holds_of_an_image_only_its_answer_and_one_keyed_number():
    key = open_key(KEY)
    others = Recipient(name="Other Customer", slot=2)
    examine(ACME, replace(key, recipients=(*key.recipients, others)), labels_only=True)
    content, images = Path("case.zip").read_bytes(), key.arrays["images"]
    arrays = safetensors.numpy.load(parts()[bundle.TRANSCRIPT])
    assert sum(each.size for each in arrays.values()) == 2 * (64 + 48)
    hashes = [*map(image_digest, to_batch(images)), key.secret]
    for secret in *hashes, *(each.hex().encode() for each in hashes), b"Other Customer", bytes(OLD):
        assert secret not in content
    ours, theirs = (checksums(each, images, 1) for each in (key.secret, b"guess"))
    assert (
        np.isin(ours, np.concatenate([*arrays.values()])).all() and abs(ours - theirs).mean() > 20
    )


@pytest.mark.parametrize("shared", [False, True])
def test_logged_probes_tell_the_checksums_of_other_images_only_if_they_share_their_signs(shared):
    images = np.random.default_rng(0).integers(0, 256, (300, 1, 8, 8), "u1")
    rows, sums = images.reshape(300, -1).astype(float), checksums(b"secret", images, 0)
    if shared:  # each image as the first of the same turn
        sums = np.concatenate([checksums(b"secret", each[None], 0) for each in images])
    signs = np.linalg.lstsq(rows[:200], sums[:200])[0]
    assert ((abs(rows[200:] @ signs - sums[200:]) < 3).mean() > 0.1) == shared
    assert abs(checksums(b"secret", images, 1) - sums).mean() > 20


def test_pixels_that_another_machine_rounds_otherwise_keep_their_checksums():
    random = np.random.default_rng(0)
    images = random.integers(1, 255, (200, 3, 64, 64))
    rounded = images + random.choice([-1, 0, 1], images.shape, p=[0.05, 0.9, 0.05])
    ours, theirs = (checksums(b"secret", each.astype("u1"), 0) for each in (images, rounded))
    others = checksums(b"secret", images[::-1].astype("u1"), 0)
    assert 0 < abs(ours - theirs).max() < 1.5 and (abs(ours - others) > 3).mean() > 0.9


class Bright(certmark.Scheme):
    name = "bright"
    select = embed = None

    def examine(self, arrays, suspect):
        return certmark.Finding(float(suspect.agreement(arrays["images"], 1).mean()))


def test_schemes_with_no_error_rate_have_their_scores_recomputed(owner):
    images = {"images": task(100)[0][:, None], "labels": np.ones(100, int)}
    own = {"scheme": Bright()}
    assert recomputes(ACME, Key("bright", images, "", b"s"), own, **own).log10_p is None
    assert 0 < recomputes(ACME, triggers := Key("adi", images, "", b"s")).score < 0.5
    sign_again(lambda _, result, __: result.update(score=0.9))
    assert "states 0.90" in check(triggers).reason

    bits = {"projection": np.ones((8, 9), "f4"), "bits": np.ones(8, bool)}
    white_box = Key("uchida", bits | {"shape": np.array([8, 1, 3, 3])}, "", b"s")
    assert recomputes(owner.module, white_box, {"suspect": owner.module}).score is not None
    assert check(white_box).outcome == "incomplete"


def test_a_key_that_has_gained_recipients_still_checks_it_and_no_other_key_does():
    result, key = examine(ACME), open_key(KEY)
    later = check(replace(key, recipients=(*key.recipients, Recipient(name="Bolt", slot=2))))
    assert later.outcome == "confirmed" and later.verdict.log10_p == result.log10_p
    assert "1 more recipient" in later.notes[0] and "1.5 times" in later.notes[0]
    with pytest.raises(InputError, match="fewer recipients"):
        check(replace(key, recipients=()))
    with pytest.raises(InputError, match=f"is for the key {key.id}"):
        check(OLD / "broad.key")
    without = check(None)
    assert (without.outcome, without.case) == (
        "incomplete",
        "2027/14",
    ) and "--key" in without.reason


def test_an_examiner_cannot_clear_a_recipient_by_leaving_them_out():
    key = open_key(NEW / "owner.key")
    assert recomputes(NEW / "acme.safetensors", key).recipients == ("Acme",)
    examine(NEW / "acme.safetensors", replace(key, recipients=key.recipients[1:]))
    checked = check(key)
    assert checked.outcome == "failed" and "left out" in checked.reason


def test_a_judges_exhibit_keeps_to_its_claim():
    examine(ACME, job=certmark.claim.judge, claim=OLD / "owner.claim", registrations=9, **TRUST)
    honest = Path("case.zip").read_bytes()
    for lie in {"stamped": "2001-01-01T00:00:00+00:00"}, {"owner": "0" * 64}:
        Path("case.zip").write_bytes(honest)
        sign_again(lambda _, result, __, lie=lie: result.update(lie))
        assert "misstates its claim" in check(**TRUST).reason
    options = json.loads(parts()[bundle.MANIFEST])["conditions"]
    for lie in {"mapping": [0, 1, 2, 3]}, {"labels_only": not options["labels_only"]}:
        sign_again(lambda manifest, *_, lie=lie: manifest.update(conditions=options | lie))
        with pytest.raises(InputError, match="not those of its claim's test"):
            check(**TRUST)


def test_a_judges_exhibit_has_its_claim_checked_again_by_the_checkers_own_trust(cli):
    judge = {"job": certmark.claim.judge, "claim": OLD / "owner.claim", **TRUST}
    result = examine(ACME, registrations=1000, **judge)
    checked = check(**TRUST)
    assert checked.outcome == "confirmed" and checked.verdict == result.verdict
    assert checked.claim_id == result.claim_id and "fewer than usual" in checked.notes[0]
    assert "Upheld" in parts()[bundle.REPORT].decode() and "--authority" in check().reason
    distrusting = check(**TRUST | {"judge": "me.pem.pub"})
    assert distrusting.outcome == "failed" and "--judge" in distrusting.reason

    Path("case.zip").unlink()
    words = "claim", "judge", ACME, "--claim", judge["claim"], "--key", KEY, *FLAGS
    words += "--authority", TRUST["authority"], "--judge"
    broken = cli(*words, "me.pem.pub")
    assert broken.status == 1 and "No exhibit" in broken.err and not Path("case.zip").exists()
    assert "exhibit is case.zip" in cli(*words, TRUST["judge"]).out


def test_the_sample_keeps_its_verdict(cli):
    folder = SAMPLES / "exhibits"
    ran = cli(
        *("check-exhibit", folder / "version-1.zip", "--signer", folder / "examiner.pub"),
        *("--key", KEY, "--json"),
    )
    assert ran.status == 0 and ran.json["verdict"]["recipient"] == "Acme"
    assert ran.json["verdict"]["log10_p"] == pytest.approx(-18.66, abs=0.01)


def test_openssl_checks_the_signature_as_the_manual_says():
    examine(ACME)
    shutil.unpack_archive("case.zip")
    words = "openssl pkeyutl -verify -pubin -inkey me.pem.pub -rawin"
    words += " -in manifest.json -sigfile manifest.sig"
    assert subprocess.run(words.split(), capture_output=True).returncode == 0
    hashes = json.loads(Path("manifest.json").read_text())["sha256"]
    assert hashes == {name: sha256(Path(name).read_bytes()).hexdigest() for name in bundle.HASHED}
    assert "carries the watermark" in certmark.report("result.json", out="again.html").verdicts[0]


def is_noticed(content):
    Path("case.zip").write_bytes(content)
    try:
        result = check(None)
    except InputError as error:
        return "not an exhibit as certmark wrote it" in str(error)
    return result.outcome == "failed" and result.case is None


def test_a_change_to_any_byte_is_noticed():
    examine(ACME)
    whole, held = Path("case.zip").read_bytes(), parts()
    places = set(range(len(whole)))
    for part in held.values():  # every byte of the archive's own, and some of each part's
        start = whole.index(part)
        inside = range(start, start + len(part))
        places -= set(inside) - set(random.Random(0).sample(inside, 10))
    assert not is_noticed(whole) and len(places) > 500
    for at in places:
        for bit in 1, 128:
            assert is_noticed(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]), at
    assert all(map(is_noticed, (b"", whole[:-1], whole + b" ", b" " + whole, whole + whole)))
    for name, part in held.items():
        assert is_noticed(bundle.pack(held | {name: part + b" "})), name


def test_only_the_signer_that_the_checker_names_counts(cli):
    examine(ACME)
    other = certmark.claim.identity("other.pem")
    sign_again(lambda manifest, *_: manifest.update(signer=other.public_key), other.private)
    ran = cli(*CHECK, "--key", KEY, "--report", "r.html")
    assert ran.status == 1 and "FAILED signature" in ran.out and "Vendor" not in ran.out
    assert "cannot be relied on" in Path("r.html").read_text("utf-8")
    assert cli("check-exhibit", "case.zip", "--key", KEY).status == 2


def innocent_answers(_, __, arrays):
    arrays["1.labels"], arrays["1.logits"] = 0 * arrays["1.labels"], 0 * arrays["1.logits"]


def without_last_turn(manifest, _, arrays):
    manifest["turns"].pop()
    del arrays["1.checksums"], arrays["1.labels"], arrays["1.logits"]


def with_another_turn(manifest, _, arrays):
    manifest["turns"].append(manifest["turns"][1])
    arrays |= {f"2{name[1:]}": each for name, each in arrays.items() if name[0] == "1"}


WEIGHTS_READ = {"reads_weights": True, "weights": "0" * 64}


def stronger(_, result, __):
    result["log10_p"] = result["evidence"][0]["log10_p"] = -25


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (innocent_answers, "and the exhibit states p ≤"),
        (stronger, "and the exhibit states p ≤ 1"),
        (lambda _, result, __: result.update(log10_p=-25), "its record gives a match"),
        (lambda _, result, __: result.update(recipients=["Bolt"]), "states a match for Bolt"),
        (lambda _, result, __: result.update(match=False), "states no match"),
        (lambda _, result, __: result["evidence"][0].update(kind="weights"), "give no p-value"),
        (lambda manifest, *_: manifest["conditions"].update(holders=[]), "the exhibit states"),
        (lambda manifest, *_: manifest["conditions"].update(WEIGHTS_READ), "has no coins"),
        (lambda manifest, *_: manifest["conditions"].update(reserve=True), "other images"),
        (lambda _, __, arrays: arrays["1.checksums"].__setitem__(5, 9999), "other images"),
        (lambda _, result, __: result.update(recipient="Bolt"), "misstates recipient"),
        (lambda _, result, __: result.update(used_scores=False), "misstates used_scores"),
        (lambda _, result, __: result.update(reserve=True), "misstates reserve"),
        (lambda _, result, __: result.update(score=0.5), "the exhibit states 0.5"),
        (lambda _, result, __: result.update(evidence=result["evidence"] * 2), "two p-values"),
        (lambda manifest, *_: manifest["conditions"].update(mapping=[0, 1, 2, 3]), "mapping_by"),
        (without_last_turn, "asks more than"),
        (with_another_turn, "answers more than"),
    ],
)
def test_an_examiner_cannot_sign_a_verdict_that_does_not_follow(change, reason):
    examine(ACME)
    sign_again(change)
    checked = check()
    assert (checked.outcome, checked.verdict) == ("failed", None) and reason in checked.reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest, *_: manifest.update(signer="0" * 64), "names another signer"),
        (lambda _, result, __: result.update(job="claim judge"), "of another job"),
    ],
)
def test_an_exhibit_that_contradicts_itself_is_refused(change, cause):
    examine(ACME)
    sign_again(change)
    with pytest.raises(InputError, match=cause):
        check()


def test_a_failure_names_the_examiners_other_software():
    examine(ACME)
    sign_again(lambda _, result, __: result["provenance"]["versions"].update(numpy="1.0"))
    assert check().outcome == "confirmed" and not check().notes
    sign_again(stronger)
    assert "names numpy 1.0;" in check().notes[0]


def test_an_archive_with_other_entries_or_a_bomb_is_refused_and_nothing_is_unpacked(monkeypatch):
    examine(ACME)
    held, before = parts(), set(Path().rglob("*"))
    for entries, how in (
        ({"../escaped": b"x"} | held, 0),
        (held | {bundle.TRANSCRIPT: bytes(10**7)}, ZIP_DEFLATED),
    ):
        with ZipFile(file := io.BytesIO(), "w", how) as archive:
            for name, part in entries.items():
                archive.writestr(name, part)
        assert is_noticed(file.getvalue())
    assert set(Path().rglob("*")) == before and not Path("../escaped").exists()
    with Path("case.zip").open("wb") as file:
        file.truncate(bundle.LARGEST + 1)
    with pytest.raises(InputError, match="over 1 GB"):
        check()


def test_a_signers_text_stays_text(cli):
    nasty = "<script>x</script>\n\x1b[2JConfirmed\u202e"

    def change(manifest, result, _):
        manifest.update(case=nasty, owner=nasty, examiner=nasty)
        result.update(suspect=nasty)

    examine(ACME, case="<script>x</script> 猫")
    assert b"<script>" not in parts()[bundle.REPORT] and "猫".encode() in parts()[bundle.REPORT]
    sign_again(change)
    ran = cli(*CHECK, "--key", KEY, "--report", "r.html")
    assert ran.status == 0 and ran.out.count("</script>��[2JConfirmed�") == 4
    assert "<script>" not in Path("r.html").read_text("utf-8")
    sign_again(lambda manifest, *_: manifest.update({nasty: 1}))
    ran = cli(*CHECK)
    assert ran.status == 2 and "no sound exhibit" in ran.err and "\x1b" not in ran.err
    sign_again(lambda manifest, *_: manifest.update(version=2))
    assert "newer certmark" in cli(*CHECK).err


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_whatever_is_signed_gives_an_outcome_or_one_clear_error(choose):
    shutil.copy(SAMPLES / "exhibits" / "version-1.zip", "case.zip")
    sign_again(lambda manifest, *_: manifest.update(signer=read_public("me.pem.pub")))
    odd = [None, -1, 0, 3, True, "x", [], [7], {}, [{}], float("nan"), 10**5, 10**30]

    def change(*everything):
        value = choose.draw(st.sampled_from([0, 0, 1, 2]).map(everything.__getitem__))
        while True:
            parent = value
            place = choose.draw(st.sampled_from([*value] if isinstance(value, dict) else [0, -1]))
            value = parent[place]
            if not (isinstance(value, dict | list) and value and choose.draw(st.integers(0, 4))):
                break
        if isinstance(value, np.ndarray):
            spoilt = [value[1:], value[None], value + 99, value * np.nan, value[:0], -value]
            parent[place] = choose.draw(st.sampled_from(spoilt))
        else:
            parent[place] = choose.draw(st.sampled_from(odd))

    sign_again(change)
    try:
        checked = check()
    except InputError:
        return
    assert checked.outcome != "confirmed" or checked.verdict.log10_p < -18


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"case": None, "identity": None}, "also needs --identity, --case"),
        ({"exhibit": None}, "also needs --exhibit"),
        ({"identity": "me.pem.pub"}, "private key"),
        ({"examiner": "two\nlines"}, "--examiner takes one line"),
        ({"owner_name": " "}, "--owner-name takes one line"),
        ({"exhibit": "case.html"}, "must end in .zip"),
        ({"overwrite": False}, "case.zip exists"),
    ],
)
def test_a_bad_request_is_refused_before_any_query(changes, cause):
    Path("case.zip").write_text("theirs")
    with pytest.raises(InputError, match=cause):
        examine(suspect := Counting(STOLEN), **changes)
    assert suspect.sent == 0 and Path("case.zip").read_text() == "theirs"
