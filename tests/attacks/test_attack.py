import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import task
from scipy import ndimage

import certmark
from certmark import InputError, RunError
from certmark.attacks import inputs, tuned
from certmark.attacks.fine_tuning import reset
from certmark.attacks.table import ATTACKS, Row
from certmark.attacks.thief import Surrogate, Thief
from certmark.models.client import settled
from certmark.watermark.tuning import measured_accuracy

DATA = {"train": task(1000), "test": task(400, seed=1)}


@pytest.fixture(scope="module")
def thief(marked, own_file, tmp_path_factory):
    labelled, unlabelled, test = (certmark.load_data(task(700, seed=seed)) for seed in (2, 3, 4))
    model = certmark.load_model(marked.model, input_shape=(1, 12, 12))
    outside = certmark.load_data(task(1500, classes=9, seed=5))
    model = settled(model, test.batch())
    return lambda: Thief(
        model,
        labelled,
        unlabelled,
        outside,
        test,
        "mlp",
        12,
        0,
        "cpu",
        tmp_path_factory.mktemp("t"),
        certmark.load_data(task(700, seed=6)),
        certmark.load_model(own_file),
    )


@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "none"])
def test_each_attack_changes_the_answers_keeps_a_working_model_and_spares_the_original(name, thief):
    thief = thief()
    before = thief.model.query(thief.test.batch()).logits
    surrogate = ATTACKS[name].run(thief)
    test = surrogate.test or thief.test
    answers = surrogate.served().query(test.batch())
    if name != "flip":  # the toy task's classes are not symmetric
        assert np.mean(answers.labels == test.labels) > 0.5
    assert answers.logits.shape != before.shape or not np.allclose(
        answers.logits, before, atol=1e-3
    )
    assert np.array_equal(thief.model.query(thief.test.batch()).logits, before)


def test_weights_are_pruned_and_quantised_as_stated(thief):
    pruned, quantised, fine = (
        ATTACKS[name].run(thief()).model.module for name in ("prune", "quantise", "fine-prune")
    )
    assert (pruned.hidden.weight == 0).float().mean() == pytest.approx(0.5, abs=0.01)
    assert 16 < len(quantised.hidden.weight.unique()) <= 32
    assert (fine.head.weight == 0).all(0).float().mean() >= 0.25


def test_filters_match_scipys():
    images = torch.rand(2, 3, 9, 8, generator=torch.Generator().manual_seed(0))
    plain = {"mode": "nearest", "axes": (2, 3)}
    assert np.allclose(inputs.median(images), ndimage.median_filter(images, 3, **plain))
    assert np.allclose(
        inputs.blur(images), ndimage.gaussian_filter(images, 0.7, radius=2, **plain), atol=1e-6
    )
    assert 0.01 < (inputs.jpeg(images, 45) - images).abs().mean() < 0.3


def test_the_command_resumes_and_tests_innocent_models(
    cli, owner, marked, own_file, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    ran = []

    def flaky(thief):
        ran.append(len(thief.labelled))
        raise KeyboardInterrupt if len(ran) == 1 else RunError("diverged")

    monkeypatch.setitem(ATTACKS, "flaky", Row("", flaky))
    files = marked.key, data
    model = certmark.load_model(owner.code, weights=marked.out)
    with pytest.raises(KeyboardInterrupt):
        certmark.attack(model, *files, attacks=["bit-depth", "flaky"], out="attacks.json")
    monkeypatch.setitem(ATTACKS, "bit-depth", Row("", lambda _: pytest.fail("ran twice")))
    words = "attack", owner.code, "--weights", marked.out, "--key", marked.key, "--data", data
    words += "--attacks", "Bit_Depth, flaky,none", "--innocent", own_file
    result = cli(*words, "--json").json
    coarse, failed, untouched = result["attacks"]
    assert untouched["log10_p"] <= coarse["log10_p"] < -6 and coarse["accuracy"] > 0.9
    assert failed["accuracy"] is None and "diverged" in failed["note"] and ran == [333, 333]
    assert not result["innocent"][0]["match"] and "only 1,000 new images" in result["notes"][0]
    assert "survived" in cli(*words).out
    assert [path.name for path in tmp_path.iterdir()] == ["attacks.json"]


def test_trials_are_locked_for_a_run_and_started_afresh_only_if_asked(
    marked, tmp_path, monkeypatch
):
    out, ran = tmp_path / "attacks.json", []

    def run(**options):
        return certmark.attack(marked.model, marked.key, DATA, attacks=["none"], out=out, **options)

    def meets_a_second_run(thief):
        with ThreadPoolExecutor() as pool:
            ran.append(pool.submit(run).exception())
        return Surrogate(thief.model)

    monkeypatch.setitem(ATTACKS, "none", Row("", meets_a_second_run))
    out.write_text("theirs")
    with pytest.raises(InputError, match="is not from attack"):
        run()
    counts = [run(overwrite=overwrite) and len(ran) for overwrite in (True, False, True)]
    assert counts == [1, 1, 2] and all("another run is using" in str(each) for each in ran)


def test_trials_of_the_first_release_are_resumed(tmp_path, monkeypatch):
    samples = Path(__file__).parents[1] / "samples"
    out = shutil.copy(samples / "results/resumable-trials.json", tmp_path)
    monkeypatch.setitem(ATTACKS, "none", Row("", lambda _: pytest.fail("ran again")))
    model, key = samples / "version-1/acme.safetensors", samples / "version-1/owner.key"
    assert certmark.attack(model, key, DATA, attacks=["none"], out=out).attacks[0].match


def test_after_a_transfer_the_private_coins_are_lost_and_the_weights_are_not(marked):
    result = certmark.attack(marked.model, marked.key, DATA, attacks=["transfer-head"])
    (row,) = result.attacks
    assert row.other_task and row.accuracy > 0.5 and row.fate(result.accuracy) == "lost"
    assert row.evidence["weights"] < -20 and row.evidence["private"] == row.log10_p


@pytest.mark.parametrize("name", ["prune-tuned", "fine-tune-tuned", "regularise-tuned", "seam"])
def test_a_tuned_attack_keeps_within_five_points(name, thief):
    thief = thief()
    before = measured_accuracy(thief.model, thief.test)
    assert measured_accuracy(ATTACKS[name].run(thief).model, thief.test) >= before - 0.05


@pytest.mark.parametrize(("first", "bearable"), [(0, 2), (2, 2), (4, 2), (3, 9), (1, -1)])
def test_the_search_finds_the_hardest_bearable_level_from_any_start(first, bearable, thief):
    thief = thief()
    ruined = certmark.load_model(lambda images: torch.zeros(len(images), 4))
    attempt = lambda level: thief.model if level <= bearable else ruined  # noqa: E731
    assert tuned._hardest(thief, attempt, (4, 3, 2, 1, 0), first)[1] == np.clip(bearable, 0, 4)


def test_a_thief_with_the_training_images_spoils_the_private_probes(marked, data):
    untouched, spoilt = certmark.attack(
        marked.model, marked.key, data, attacks=["none", "near-duplicates"]
    ).attacks
    assert untouched.match and not spoilt.match and spoilt.accuracy > untouched.accuracy - 0.05


def test_unknown_and_impossible_attacks_are_refused(marked):
    with pytest.raises(InputError, match="choose from none, jpeg"):
        certmark.attack(marked.model, marked.key, DATA, attacks=["sand"])
    with pytest.raises(InputError, match="needs a PyTorch model"):
        certmark.attack(lambda x: marked.model.module(x), marked.key, DATA, attacks=["prune"])
    with pytest.raises(InputError, match="give --pretrained"):
        certmark.attack(marked.model, marked.key, DATA, attacks=["extract-soft-pretrained"])
    with pytest.raises(InputError, match="only 0 of --images are new"):
        certmark.attack(marked.model, marked.key, DATA, images=DATA)


def test_extraction_keeps_no_weight_even_of_layers_that_cannot_reset():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8)
    before = [each.clone() for each in layer.parameters() if each.ndim > 1]
    reset(layer, 0)
    after = [each for each in layer.parameters() if each.ndim > 1]
    assert not any(map(torch.equal, before, after))
