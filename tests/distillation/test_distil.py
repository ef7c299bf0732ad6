import pytest
import torch
from helpers import Counting, task

import certmark
from certmark import InputError, RunError

IMAGES = task(300)[0]


@pytest.mark.parametrize("budget", [64, 299, 301, 1000])
def test_the_budget_counts_every_image_sent(owner, budget):
    box = Counting(owner.module)
    assert (
        certmark.distil(box, images=IMAGES, queries=budget, epochs=1, seed=0).queries
        == box.sent
        == budget
    )


def test_a_module_under_a_budget_is_only_called(owner):
    calls = []
    hook = owner.module.register_forward_pre_hook(
        lambda _, inputs: calls.append(
            (len(inputs[0]), torch.is_grad_enabled() or torch.jit.is_tracing())
        )
    )
    certmark.harden(owner.module, "gaussian:0.5", images=IMAGES, queries=200, epochs=1)
    hook.remove()
    assert sum(count for count, _ in calls) == 200 and not any(traced for _, traced in calls)


@pytest.mark.parametrize(
    "answer", [lambda y: y, lambda y: y.softmax(1), lambda y: y.argmax(1).tolist()]
)
def test_the_substitute_learns_from_any_kind_of_answer(owner, data, answer):
    result = certmark.distil(lambda x: answer(owner.module(x)), data=data, epochs=5, seed=0)
    assert result.accuracy > 0.95 and result.agreement > 0.95


def test_without_images_it_learns_from_procedural_ones_and_says_so(owner, data):
    box = certmark.load_model(owner.module, input_shape=(1, 12, 12))
    result = certmark.distil(box, queries=3000, epochs=5, seed=0)
    assert certmark.inspect(result.model, data).accuracy > 0.8
    assert "synthetic" in result.notes[0]


def test_labels_in_images_are_ignored(owner):
    assert certmark.distil(owner.module, images=(IMAGES, [-7] * 300), epochs=1).queries == 300


def test_a_broken_run_resumes_within_the_same_budget_and_pays_nothing_twice(owner, tmp_path):
    run = {"images": IMAGES, "queries": 1000, "epochs": 1, "out": tmp_path / "s.safetensors"}
    broken, mended, again = (
        Counting(owner.module, 500, OSError("gone")),
        Counting(owner.module),
        Counting(owner.module),
    )
    with pytest.raises(RunError, match="gone"):
        certmark.distil(certmark.load_model(broken, name="api"), **run)
    result = certmark.distil(certmark.load_model(mended, name="api"), **run)
    assert 990 < broken.sent + mended.sent <= 1000 and result.reused > 450
    certmark.harden(certmark.load_model(again, name="api"), "gaussian:0.5", **run)
    assert again.sent == 0


def test_answers_are_never_taken_for_another_models(owner, own_file, tmp_path):
    run = {"images": IMAGES, "epochs": 1, "out": tmp_path / "s.safetensors"}
    queries = [
        certmark.distil(model, **run).queries for model in (owner.module, own_file, owner.module)
    ]
    assert queries == [300, 300, 0]
    with pytest.raises(InputError, match="give the function a name"):
        certmark.distil(Counting(owner.module), **run)


def test_a_model_that_gives_one_answer_stops_costing_queries():
    box = Counting(lambda images: torch.zeros(len(images), dtype=torch.long))
    with pytest.raises(InputError, match="--pixel-scale"):
        certmark.distil(box, images=task(5000)[0], queries=50_000)
    assert box.sent < 1300
