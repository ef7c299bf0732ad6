import itertools

import pytest
import torch
from helpers import Counting, task

import certmark
from certmark import InputError, RunError
from certmark.distillation import paid_training, published
from certmark.models.architectures import build_for
from certmark.models.ledger import Ledger
from certmark.noise import parse_noise
from certmark.training import gradients
from certmark.training.hyperparameters import Hyperparameters


def api(function):
    return certmark.load_model(function, name="api", input_shape=(1, 12, 12))


def test_the_game_learns_resumes_and_serves_a_noise_at_no_cost(owner, data, tmp_path, monkeypatch):
    honest = torch.optim.Adam.step

    def inexact(optimizer):  # as after a GPU's backward pass
        honest(optimizer)
        optimizer.param_groups[0]["params"][0].data += 1e-5 * next(jitter)

    jitter = itertools.count()
    monkeypatch.setattr(gradients, "_CPU_ROOM", 2**20)  # the student's batches go in pieces
    monkeypatch.setattr(torch.optim.Adam, "step", inexact)
    run = {
        "method": "published",
        "queries": 12_000,
        "out": tmp_path / "s.safetensors",
        "seed": 0,
        "overwrite": True,
    }
    broken = Counting(owner.module, 4600, OSError("gone"))
    mended, again = Counting(owner.module), Counting(owner.module)
    with pytest.raises(RunError, match="gone"):
        certmark.distil(api(broken), **run)
    result = certmark.distil(api(mended), **run)
    assert 10_000 < broken.sent + mended.sent <= 12_000 and result.reused >= 768
    assert certmark.inspect(result.model, data).accuracy > 0.5
    hardened = certmark.harden(
        api(again), "laplace:0.5", epochs=1, zeta=0.1, allow_chance=True, **run
    )
    assert again.sent == 0 and hardened.agreement_on == "synthetic"


@pytest.mark.parametrize("hidden", [False, True])
def test_the_generator_draws_within_a_known_normalisation(monkeypatch, hidden):
    drawn, ask = [], published.ask
    monkeypatch.setattr(published, "ask", lambda box, x: drawn.append(x) or ask(box, x))
    network = build_for("small-cnn", certmark.load_data(task(100)), 4, 0).eval()
    box = api(Counting(network) if hidden else network)
    certmark.distil(box, method="published", queries=2100, allow_chance=True, seed=0)
    mean, std = (0.5, 0.5) if hidden else (network[0].mean, network[0].std)
    normalised = (torch.cat(drawn) - mean) / std
    assert normalised.min() == pytest.approx(-1, abs=0.02)
    assert normalised.max() == pytest.approx(1, abs=0.02)


def test_a_large_student_gets_the_full_generator_unless_a_saved_run_has_another():
    small, large, shape = (
        torch.nn.Linear(9, 9),
        torch.nn.Linear(4000, 3000, device="meta"),
        (1, 8, 8),
    )
    narrow, wide = (published.generator_for(shape, each) for each in (small, large))
    assert (narrow[3].num_features, wide[3].num_features) == (64, 128)
    saved = {"generator": narrow.state_dict()}
    published.generator_for(shape, large, saved).load_state_dict(saved["generator"])
    assert wide.draw(torch.Generator(), 4).dtype == torch.float32


def test_the_training_rule_learns_only_from_contested_votes():
    chosen = Hyperparameters(1, 0.1, parse_noise("gaussian:1"), mirror=False, zeta=0.2)
    votes = torch.tensor([[0] * 8, [0] * 7 + [1], [0] * 6 + [1] * 2, [1] * 8]).T.flatten()
    outputs = torch.eye(2)[votes].requires_grad_()
    chosen.loss(outputs, torch.zeros(4, dtype=torch.long), 0).backward()
    assert outputs.grad.view(8, 4, 2).ne(0).any(2).any(0).tolist() == [False, False, True, False]


def test_the_baseline_denoiser_keeps_to_its_budget_and_needs_scores(owner, tmp_path):
    box, images = Counting(owner.module), task(300)[0]
    run = {
        "via": "denoiser",
        "method": "published",
        "images": images,
        "queries": 1100,
        "seed": 0,
        "overwrite": True,
    }
    out = tmp_path / "d.safetensors"
    result = certmark.harden(api(box), "gaussian:0.25", epochs=15, out=out, **run)
    assert 950 < result.queries == box.sent <= 1100
    assert certmark.harden(api(box), "gaussian:0.25", epochs=15, out=out, **run).queries == 0
    assert certmark.predict(out, task(30, seed=1), base=owner.module).accuracy > 0.8
    with pytest.raises(InputError, match="bare labels"):
        certmark.harden(lambda x: owner.module(x).argmax(1), "gaussian:0.25", epochs=1, **run)


def test_paid_steps_are_repeated_for_free_and_a_raised_budget_covers_both_runs(owner, tmp_path):
    run = {"via": "denoiser", "method": "published", "epochs": 1, "seed": 0, "overwrite": True}
    run |= {"images": task(300)[0], "out": tmp_path / "d.safetensors"}
    broken, mended = Counting(owner.module, 1000), Counting(owner.module)
    with pytest.raises(KeyboardInterrupt):
        certmark.harden(api(broken), "gaussian:0.25", queries=1100, **run)
    assert certmark.harden(api(mended), "gaussian:0.25", queries=1100, **run).reused >= 16
    certmark.harden(api(mended), "gaussian:0.25", queries=1600, **run)
    assert 1100 < broken.sent + mended.sent <= 1600


def test_what_a_changed_black_box_taught_is_dropped_with_its_answers(owner, tmp_path, monkeypatch):
    monkeypatch.setattr(paid_training, "_BETWEEN_CONFIRMATIONS", 400)
    run = {"via": "denoiser", "method": "published", "epochs": 1, "seed": 0, "queries": 2000}
    run |= {"images": task(64)[0], "out": tmp_path / "d.safetensors", "overwrite": True}
    steps, honest = [], Ledger.save_state

    def recording(ledger, state):
        steps.append(state["step"])
        honest(ledger, state)

    monkeypatch.setattr(Ledger, "save_state", recording)
    box = Counting(lambda images: owner.module(images).roll(int(len(steps) > 2), 1))
    with pytest.raises(RunError, match="changed during the run"):
        certmark.harden(api(box), "gaussian:0.25", **run)
    assert steps == [1, 2, 3, 2]
