import pytest
import torch
from helpers import floats, task
from safetensors.torch import load_file

import certmark
from certmark.models.architectures import ARCHITECTURES
from certmark.noise.additive import Additive
from certmark.training import hyperparameters, loop
from certmark.training.augment import shift_and_mirror


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(owner, data, tmp_path, monkeypatch):
    run = {"noise": "gaussian:0.25", "epochs": 3, "seed": 0, "device": "cpu"}
    unbroken = certmark.train(owner.module, data, out=tmp_path / "a.safetensors", **run)
    steps = []

    def dying(images, **options):
        if len(images) > 4:  # the trials that plan a step are smaller
            steps.append(1)
            if len(steps) == 20:
                raise KeyboardInterrupt
        return shift_and_mirror(images, **options)

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(hyperparameters, "shift_and_mirror", dying)
    with pytest.raises(KeyboardInterrupt):
        certmark.train(owner.module, data, out=tmp_path / "b.safetensors", **run)
    assert not (tmp_path / "b.safetensors").exists()
    resumed = certmark.train(owner.module, data, out=tmp_path / "b.safetensors", **run)
    assert len(steps) == 3 * 15 + 1
    torch.testing.assert_close(load_file(resumed.out), load_file(unbroken.out), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors"]


def test_every_epoch_has_fresh_noise_and_the_users_generator_is_untouched(monkeypatch):
    noises, honest = [], Additive.perturb

    def recording(noise, images):
        noises.append(honest(noise, 0 * images).cpu().numpy().tobytes())
        return honest(noise, images)

    monkeypatch.setattr(Additive, "perturb", recording)
    state = torch.get_rng_state()
    certmark.train("mlp", task(60), noise="gaussian:0.5", epochs=6, seed=0)
    assert len(set(noises[-6:])) == 6 and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_learns_and_reopens(arch, data, tmp_path):
    result = certmark.train(arch, data, out=tmp_path / "m.safetensors", epochs=6, seed=0)
    assert certmark.inspect(result.out, data).accuracy == result.accuracy > 0.8


def test_shifts_move_whole_images_and_mirror_only_when_asked():
    images = torch.arange(2 * 28 * 28.0).reshape(1, 2, 28, 28).repeat(400, 1, 1, 1)
    moved = shift_and_mirror(images, mirror=False)[:, :, 2:-2, 2:-2] - images[:, :, 2:-2, 2:-2]
    assert (moved == moved[:, :1, :1, :1]).all() and len(moved.unique()) == 25
    mirrored = shift_and_mirror(images, mirror=True, unshifted=1)
    assert {(each.equal(images[0]), each.equal(images[0].flip(2))) for each in mirrored} == {
        (True, False),
        (False, True),
    }


def test_running_out_of_memory_takes_the_batch_in_pieces(owner, data):
    def cramped(_, inputs):
        if len(inputs[0]) > 20:
            raise torch.OutOfMemoryError

    module = type(owner.module)()
    module.register_forward_pre_hook(cramped)
    assert certmark.train(module, data, epochs=5, rate=0.05, seed=0).accuracy > 0.9


def test_consistency_makes_noisy_copies_agree(data):
    def split_votes(consistency):
        run = {"noise": "gaussian:1", "epochs": 20, "seed": 0}
        model = certmark.train("mlp", data, consistency=consistency, **run).model.module
        torch.manual_seed(0)
        images = floats(task(500, seed=1)[0])
        one, other = (model(images + torch.randn_like(images)).softmax(1) for _ in range(2))
        return (one - other).abs().sum(1).mean()

    assert split_votes(None) < 0.8 * split_votes(0)


def test_training_never_overwrites_the_model_that_it_starts_from(own_file, data):
    with pytest.raises(certmark.InputError, match="also an input"):
        certmark.train(certmark.load_model(own_file), data, out=own_file)
