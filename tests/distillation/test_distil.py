import numpy as np
import pytest
import torch
from helpers import Counting, task

import certmark
from certmark import InputError, RunError
from certmark.distillation import query_synthesis
from certmark.distillation.query_synthesis import _by_turns
from certmark.distillation.transfer_set import full_logits, held_out
from certmark.models.client import Client

IMAGES = task(300)[0]
BRIEF = {"epochs": 1, "allow_chance": True, "overwrite": True}
NAMES = ["ant", "bee", "cat", "dog"]


def api(function, **described):
    return certmark.load_model(function, name="api", input_shape=(1, 12, 12), **described)


@pytest.mark.parametrize("images", [IMAGES, None], ids=["images", "none"])
@pytest.mark.parametrize("budget", [64, 301, 1100])
def test_the_budget_counts_every_image_sent(owner, budget, images):
    box = Counting(owner.module)
    result = certmark.distil(api(box), images=images, queries=budget, seed=0, **BRIEF)
    assert result.queries == box.sent == budget - result.reused  # a repeated picture is free


@pytest.mark.parametrize("via", ["substitute", "denoiser"])
def test_a_module_under_a_budget_is_only_called(owner, via):
    calls = []
    hook = owner.module.register_forward_pre_hook(
        lambda _, inputs: calls.append(
            (len(inputs[0]), torch.is_grad_enabled() or torch.jit.is_tracing())
        )
    )
    certmark.harden(owner.module, "gaussian:0.5", via=via, images=IMAGES, queries=200, **BRIEF)
    hook.remove()
    assert sum(count for count, _ in calls) == 200 and not any(traced for _, traced in calls)


def named(scores):
    values, classes = scores.softmax(1).topk(2)
    rows = zip(values.tolist(), classes.tolist(), strict=True)
    return [[{"label": NAMES[c], "score": v} for v, c in zip(*row, strict=True)] for row in rows]


ANSWERS = {
    "logits": lambda y: y,
    "probabilities": lambda y: y.softmax(1),
    "rounded": lambda y: y.softmax(1).round(decimals=2),
    "top logits": lambda y: y.topk(2),
    "top names": named,
    "top one": lambda y: [{int(row.argmax()): float(row.max())} for row in y.softmax(1)],
    "labels": lambda y: y.argmax(1).tolist(),
}


@pytest.mark.parametrize("kind", ANSWERS)
def test_the_substitute_learns_from_any_kind_of_answer(owner, data, kind):
    box = api(lambda x: ANSWERS[kind](owner.module(x)), classes=NAMES)
    result = certmark.distil(box, data=data, queries=1200, epochs=4, seed=0)
    assert result.accuracy > 0.95 and result.agreement > 0.9 and result.agreement_on == "given"
    assert result.agreement_interval[0] < result.agreement <= result.agreement_interval[1]


def test_top_classes_need_the_list_of_all_classes(owner):
    with pytest.raises(InputError, match="--classes FILE"):
        certmark.distil(lambda x: owner.module(x).topk(2), images=IMAGES)
    with pytest.raises(InputError, match="not in --classes"):
        certmark.distil(api(lambda x: named(owner.module(x)), classes=list("abcd")))


def test_classes_left_out_share_the_probability_that_is_left():
    box = certmark.load_model(lambda _: np.float32([[0.7, 0.2, 0, 0]]))
    client = Client(box)
    whole = full_logits(client.query(np.zeros((1, 1, 2, 2), np.float32)), client.model)
    assert torch.tensor(whole).softmax(1)[0].tolist() == pytest.approx([0.7, 0.2, 0.05, 0.05])


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_without_images_it_learns_from_procedural_ones_and_says_so(
    owner, data, kind, cli, tmp_path
):
    box, out = api(lambda x: ANSWERS[kind](owner.module(x))), tmp_path / "s.safetensors"
    result = certmark.distil(box, queries=2000, epochs=5, out=out, seed=0)
    assert result.agreement_on == "synthetic" and "not accuracy" in result.notes[0]
    check = certmark.inspect(out, task(200, seed=1)[0], against=owner.module)
    assert check.accuracy is None and check.agreement > 0.9


def test_later_queries_are_balanced_over_the_classes():
    seen = []

    def lopsided(images):
        """Few fresh pictures are bright enough for class 1."""
        lead = 30 * (images.mean((1, 2, 3)) - 0.75)
        seen.extend((lead > 0).tolist())
        return torch.stack([0 * lead, lead], 1)

    certmark.distil(api(lopsided), queries=2500, **BRIEF, seed=0)
    assert np.mean(seen[:500]) < 0.2 and 0.35 < np.mean(seen[-500:]) < 0.65


def test_classes_take_turns_with_their_best_first():
    order = _by_turns(torch.tensor([1.0, 9, 5, 7, 0]), torch.tensor([0, 0, 0, 2, 2]))
    assert order.tolist() == [1, 3, 2, 4, 0]


def test_no_query_is_bred_from_a_held_out_image(owner, monkeypatch):
    parents, honest = set(), query_synthesis.variants
    box = Counting(owner.module)
    sent = []

    def recording(images, partners, generator):
        parents.update(each.numpy().tobytes() for each in torch.cat([images, partners]))
        return honest(images, partners, generator)

    monkeypatch.setattr(query_synthesis, "variants", recording)
    certmark.distil(lambda x: sent.extend(x) or box(x), images=IMAGES, queries=900, **BRIEF)
    used = [(each * 255).round().byte().numpy().tobytes() in parents for each in sent[:300]]
    assert used == (~held_out(300, 300)).tolist()


def test_labels_in_images_are_ignored(owner):
    result = certmark.distil(owner.module, images=(IMAGES, [-7] * 300), queries=300, **BRIEF)
    assert result.queries == 300


@pytest.mark.parametrize("images", [IMAGES, None], ids=["images", "none"])
def test_a_broken_run_resumes_within_the_same_budget_and_pays_nothing_twice(
    owner, images, tmp_path
):
    run = {"images": images, "queries": 1200, **BRIEF, "out": tmp_path / "s.safetensors"}
    broken = Counting(owner.module, 700, OSError("gone"))
    mended, again, more = (Counting(owner.module) for _ in range(3))
    with pytest.raises(RunError, match="gone"):
        certmark.distil(api(broken), **run)
    result = certmark.distil(api(mended), **run)
    assert broken.sent + mended.sent == 1200 and result.reused > 650
    for noise, via in ("gaussian:0.5", "substitute"), ("uniform:1", "denoiser"):
        certmark.harden(api(again), noise, via=via, **run)
    certmark.distil(api(again), **run | {"queries": 800})
    assert again.sent == 0
    certmark.distil(api(more), **run | {"queries": 1500})
    assert 290 < more.sent <= 1500 - broken.sent - mended.sent


def test_answers_are_never_taken_for_another_models(owner, own_file, tmp_path):
    run = {"images": IMAGES, "queries": 300, **BRIEF, "out": tmp_path / "s.safetensors"}
    queries = [
        certmark.distil(model, **run).queries for model in (owner.module, own_file, owner.module)
    ]
    assert queries == [300, 300, 0]
    with pytest.raises(InputError, match="give the function a name"):
        certmark.distil(Counting(owner.module), **run)


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_a_black_box_that_changed_behind_its_name_is_refused(owner, kind, tmp_path):
    run = {"images": IMAGES, **BRIEF, "out": tmp_path / "s.safetensors"}
    certmark.distil(api(lambda x: ANSWERS[kind](owner.module(x))), queries=200, **run)
    changed = Counting(lambda x: ANSWERS[kind](owner.module(x).roll(1, 1)))
    with pytest.raises(InputError, match="no longer answers as it did"):
        certmark.distil(api(changed), queries=400, **run)
    assert 8 <= changed.sent <= 16


def test_a_model_that_gives_one_answer_stops_costing_queries():
    box = Counting(lambda images: torch.zeros(len(images), dtype=torch.long))
    with pytest.raises(InputError, match="--pixel-scale"):
        certmark.distil(box, images=task(5000)[0], queries=50_000)
    assert box.sent < 1300


def test_a_crash_in_the_last_request_still_lets_the_run_finish(owner, tmp_path):
    run = {"images": task(996)[0], "queries": 996, **BRIEF, "out": tmp_path / "s.safetensors"}
    broken, mended = Counting(owner.module, 970), Counting(owner.module)
    with pytest.raises(KeyboardInterrupt):
        certmark.distil(api(broken), **run)
    assert certmark.distil(api(mended), **run).reused > 950
    assert broken.sent + mended.sent <= 996


def test_first_requests_that_time_out_count_against_the_budget(tmp_path):
    box = Counting(None, 0, TimeoutError)
    for _ in range(10):
        with pytest.raises(InputError):
            certmark.distil(api(box), queries=100, out=tmp_path / "s.safetensors")
    assert box.sent <= 100


def test_named_answers_are_not_reused_under_another_class_order(owner, tmp_path):
    run = {"images": IMAGES, "queries": 100, **BRIEF, "out": tmp_path / "s.safetensors"}
    certmark.distil(api(lambda x: named(owner.module(x)), classes=NAMES), **run)
    with pytest.raises(InputError, match="in the order ant, bee, cat, dog"):
        certmark.distil(api(lambda x: named(owner.module(x)), classes=NAMES[::-1]), **run)


def test_accuracy_is_never_measured_on_images_that_were_asked_about(owner):
    result = certmark.distil(owner.module, images=IMAGES, data=task(300), queries=300, **BRIEF)
    assert result.accuracy is None
