import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Counting, task
from safetensors import safe_open
from safetensors.torch import load_file

import certmark
from certmark import InputError, RunError
from certmark.watermark.key_file import open_key
from certmark.watermark.tuning import Trial, allowed_errors


def test_the_users_class_loads_the_mark_and_the_file_does_not_show_it(owner, marked):
    before, after = load_file(owner.weights), load_file(marked.out)
    module = type(owner.module)()
    module.load_state_dict(after)
    assert certmark.verify(module, marked.key, labels_only=True).log10_p <= -20
    assert round((marked.accuracy_before - marked.accuracy_after) * marked.images) <= 48  # 3 points
    assert safe_open(marked.out, "pt").metadata() is None
    assert before["norm.num_batches_tracked"] == after["norm.num_batches_tracked"]


def test_innocent_models_do_not_match(owner, user_model, own_file, marked):
    for model in owner.module, user_model(seed=1).module, own_file:
        result = certmark.verify(model, marked.key)
        assert not result.match and result.log10_p > -3
        assert not any("class order" in note for note in result.notes)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda scores: scores.argmax(1),
        lambda scores: scores.softmax(1),
        lambda scores: scores.double() * 1e300,
        lambda scores: (scores / 9).sigmoid(),
        lambda scores: torch.eye(4)[scores.argmax(1)],
        lambda scores: torch.eye(4)[scores.argmax(1)] * 9 + torch.rand_like(scores) * 8,
    ],
)
def test_disguised_scores_do_not_hide_the_mark(marked, disguise):
    suspect = Counting(
        lambda images: disguise(marked.model.module(images.to(marked.model.backend.device)).cpu())
    )
    result = certmark.verify(suspect, marked.key)
    assert result.log10_p <= -20 and result.queries == suspect.sent


def test_the_reserve_does_not_make_a_mark_count_as_strong():
    """84 of the usual test's 89 coins give only 1e-19, whatever the reserve does."""
    worn = Trial(0.8, followed=np.arange(121) >= 5, usual=89, right=1)
    assert (
        not worn.strong
        and replace(worn, followed=~np.isin(range(121), [0, *range(117, 121)])).strong
    )


@pytest.mark.parametrize("classes", [2, 4, 100])
def test_a_suspect_at_chance_gets_a_verdict_and_a_hint(marked, classes):
    result = certmark.verify(lambda images: torch.zeros(len(images), classes), marked.key)
    assert not result.match and any("class order" in note for note in result.notes)
    assert ("they show nothing" in result.notes[0]) == (classes != 4)


@pytest.mark.parametrize("fault", [lambda scores: scores[1:], lambda scores: scores * torch.nan])
def test_a_short_or_nan_reply_is_never_a_verdict(owner, marked, fault):
    with pytest.raises(RunError):
        certmark.verify(lambda images: fault(owner.module(images)), marked.key)


def test_a_weak_mark_is_not_handed_over_and_a_retry_keeps_the_coins(owner, data, tmp_path):
    module = copy.deepcopy(owner.module).train()
    files = {"key": tmp_path / "k", "out": tmp_path / "m.pt"}
    with pytest.raises(RunError, match="did not take"):
        certmark.mark(module, data, steps=1, rate=1e-6, **files)
    assert list(tmp_path.iterdir()) == [files["key"]]
    saved = files["key"].read_bytes()

    result = certmark.mark(module, data, seed=0, max_loss=0.05, **files)
    assert result.reused_key and files["key"].read_bytes() == saved
    assert certmark.verify(
        certmark.load_model(owner.code, weights=files["out"]), files["key"]
    ).match
    assert module.training and module.head.weight.equal(owner.module.head.weight)


def test_a_costly_mark_is_made_fainter_and_a_baselines_is_refused(owner, tmp_path):
    images, labels = task(1000)
    unsure = (
        owner.module(torch.from_numpy(images)[:, None] / 255)
        .softmax(1)
        .max(1)
        .values.argsort()[:60]
    )
    splits = {"train": (images, labels), "test": (images[unsure], labels[unsure])}  # the probes
    result = certmark.mark(owner.module, splits, key=tmp_path / "k", seed=0)
    assert result.accuracy_after >= result.accuracy_before - 0.01
    assert "as strong" in result.notes[0] and "queries barely show the mark" in result.notes[1]
    assert certmark.verify(result.model, result.key).match  # by its weights
    files = {"key": tmp_path / "other", "out": tmp_path / "m.pt"}
    with pytest.raises(RunError, match="--max-loss"):
        certmark.mark(owner.module, splits, scheme="published,beta=50", max_loss=0, **files)
    assert not files["out"].exists()


@pytest.mark.parametrize(
    ("loss", "images", "errors"), [(0.01, 1600, 16), (0.29, 100, 29), (0.01, 199, 1), (0, 50, 0)]
)
def test_the_allowed_loss_is_a_whole_number_of_images(loss, images, errors):
    assert allowed_errors(loss, range(images)) == errors


def test_no_copy_is_replaced_unasked_and_the_original_never(owner, data, marked, tmp_path):
    run = {"key": tmp_path / "k", "max_loss": 0.05, "seed": 0}
    theirs = shutil.copy(marked.out, tmp_path / "acme.safetensors")
    with pytest.raises(InputError, match="--overwrite"):
        certmark.mark(owner.module, data, out=theirs, recipient="Bolt", **run)
    torch.save(
        {"model": owner.module.state_dict(), "ema": load_file(theirs)}, tmp_path / "original.pt"
    )
    for original in tmp_path / "original.pt", shutil.copy(owner.weights, tmp_path):
        with pytest.raises(InputError, match="holds the unmarked model"):
            certmark.mark(owner.module, data, out=original, overwrite=True, **run)
    assert theirs.read_bytes() == marked.out.read_bytes() and not run["key"].exists()
    certmark.mark(owner.module, data, out=theirs, overwrite=True, recipient="Bolt", **run)
    replaced = certmark.load_model(owner.code, weights=theirs)
    assert certmark.verify(replaced, run["key"]).recipient == "Bolt"


def test_another_models_key_is_left_alone(own_file, data, marked):
    with pytest.raises(InputError, match="another model's key"):
        certmark.mark(own_file, data, key=marked.key)


def test_tuning_and_reporting_use_different_images(marked, owner, data, tmp_path):
    assert marked.images == 1600 and "every fifth" in marked.tuned_on
    overlapping = tuple(part[:100] for part in task(2000, seed=1))
    result = certmark.mark(
        owner.module, data, key=tmp_path / "k", val_data=overlapping, max_loss=0.05, seed=0
    )
    assert (result.images, result.tuned_on) == (1900, "--val-data")


def test_duplicate_images_give_one_probe_and_own_files_stay_whole(own_file, tmp_path):
    images, labels = task(600)
    splits = {"train": (np.tile(images, (3, 1, 1)), np.tile(labels, 3)), "test": task(200, seed=1)}
    result = certmark.mark(
        own_file, splits, key=tmp_path / "k", out=tmp_path / "m.safetensors", max_loss=0.05, seed=0
    )
    assert len(np.unique(open_key(result.key).arrays["images"], axis=0)) == result.coins == 75
    assert certmark.verify(result.out, result.key, queries_only=True).match
    assert safe_open(result.out, "pt").metadata() == safe_open(own_file, "pt").metadata()
