"""`diffusers:` models. Needs that extra, and google/ddpm-cifar10-32 from the hub."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from helpers import half_space
from matplotlib import cbook
from PIL import Image
from safetensors.torch import load_file, save_file

import certmark
from certmark import InputError, load_model
from certmark.noise import parse_noise

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
SCHEDULE = "scheduler/scheduler_config.json"
IMAGES = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)


def brightness(images):
    return torch.stack([images.mean((1, 2, 3)), images[:, 0, 0, 0] - 2], 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    network = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.DDPMPipeline(network, diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def denoiser(name, sigma, base=brightness):
    front = load_model(f"diffusers:{name}", base=base).runtime.front
    return front.for_noise(parse_noise(f"gaussian:{sigma}"), None)


def theirs(network, scheduler, clean, noise, step):
    """diffusers' own way to add the noise of a step, and to guess the image from the result."""
    seen = scheduler.add_noise(2 * clean - 1, noise, torch.tensor(step))
    with torch.no_grad():
        return (scheduler.step(network(seen, step).sample, step, seen).pred_original_sample + 1) / 2


@pytest.mark.parametrize("predicts", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize("betas", ["linear", "squaredcos_cap_v2"])
def test_a_saved_pipeline_denoises_as_diffusers_does(folder, predicts, betas):
    edit(folder / SCHEDULE, prediction_type=predicts, beta_schedule=betas)
    pipeline, ours = diffusers.DDPMPipeline.from_pretrained(folder), denoiser(folder, 0.25)
    clean, noise, step = torch.rand(4, 3, 8, 8), torch.randn(4, 3, 8, 8), ours.diffusion.time_step
    wanted = theirs(pipeline.unet, pipeline.scheduler, clean, noise, step)
    assert (ours.forward(clean + 0.25 * noise) - wanted).abs().max() < 0.005
    file = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()
    assert ours.diffusion.weights_sha256 == file


def test_the_pretrained_model_cleans_a_photo_best_at_the_step_that_is_chosen():
    name, photo = "google/ddpm-cifar10-32", cbook.get_sample_data("grace_hopper.jpg")
    pixels = np.array(Image.open(photo).resize((32, 32), Image.Resampling.LANCZOS))
    clean = (torch.from_numpy(pixels).permute(2, 0, 1) / 255).expand(2, -1, -1, -1)
    ours, noise = denoiser(name, 0.25), torch.randn(2, 3, 32, 32)

    def error(told):
        tuned = ours.for_noise(parse_noise(f"gaussian:{told}"), None)
        return float((tuned.forward(clean + 0.25 * noise) - clean).square().mean().sqrt())

    assert error(0.25) < 0.1 and error(0.25) < 0.9 * min(error(0.125), error(0.5))
    network = diffusers.UNet2DModel.from_pretrained(name)
    wanted = theirs(network, diffusers.DDPMScheduler.from_pretrained(name), clean, noise, 144)
    assert (ours.forward(clean + 0.25 * noise) - wanted).abs().max() < 0.01


def test_certificates_resume_and_recheck_from_a_copy_of_the_folder(saved, folder, tmp_path):
    base = half_space(np.ones(3 * 8 * 8), 5)
    run = {"base": base, "noise": "gaussian:0.25", "draws": 100, "out": tmp_path / "rows.jsonl"}
    first = certmark.certify(f"diffusers:{saved}", IMAGES, **run)
    assert first.abstained == 0 and "diffusers" in first.classifier.runtime
    assert certmark.certify(f"diffusers:{folder}", IMAGES, **run).certificates == first.certificates
    check = {"base": base, "draws": 50}
    assert certmark.recheck(f"diffusers:{folder}", first.out, IMAGES, **check).passed
    edit(folder / SCHEDULE, prediction_type="sample")
    assert not certmark.recheck(f"diffusers:{folder}", first.out, IMAGES, **check).passed


def test_a_base_of_another_size_gets_resized_images(saved):
    def strict(images):
        assert images.shape[1:] == (3, 20, 20) and 0 <= images.min() <= images.max() <= 1
        return brightness(images)

    base, run = load_model(strict, input_shape=(3, 20, 20)), {"noise": "gaussian:0.25", "draws": 50}
    result = certmark.predict(f"diffusers:{saved}", IMAGES, base=base, **run)
    assert result.classifier.spec.input_shape == (3, 8, 8) and result.predictions == (0, 0, 0)
    assert any("resized to 3×20×20" in note for note in result.notes)
    for shape in (1, 8, 8), (3, 8, 16):
        with pytest.raises(InputError, match="not the channels or the proportions"):
            load_model(f"diffusers:{saved}", base=strict, input_shape=shape)


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "also has vqvae"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "its network is"),
        ("unet/config.json", {"num_class_embeds": 10}, "told the class"),
        ("unet/config.json", {"quantization_config": {"quant_method": "x"}}, "quantised"),
        ("unet/config.json", {"in_channels": 4, "out_channels": 4}, "grey or colour"),
        ("unet/config.json", {"sample_size": None}, "sample_size"),
        ("unet/config.json", {"block_out_channels": [2**20, 2**20]}, "size mismatch"),
        (SCHEDULE, {"beta_schedule": None}, "no betas"),
        (SCHEDULE, {"num_train_timesteps": 10**12}, "time steps"),
        (SCHEDULE, {"prediction_type": "flow_prediction"}, "it predicts"),
    ],
)
def test_what_is_no_denoiser_of_pixels_is_refused(folder, file, changes, reason):
    edit(folder / file, **changes)
    with pytest.raises(InputError, match=reason):
        denoiser(folder, 0.25)


def test_missing_parts_are_named(folder):
    tensors = load_file(folder / WEIGHTS)
    save_file({k: v.clone() for k, v in tensors.items() if k != "conv_in.bias"}, folder / "less")
    (folder / "less").replace(folder / WEIGHTS)
    for reason, gone in (
        (r"conv_in\.bias", WEIGHTS),
        ("has no unet/diffusion", SCHEDULE),
        ("needs unet/config", "model_index.json"),
    ):
        with pytest.raises(InputError, match=reason):
            denoiser(folder, 0.25)
        (folder / gone).unlink()
    with pytest.raises(InputError, match="is not a folder"):
        denoiser(folder / "absent", 0.25)


def test_no_code_of_the_repository_runs(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for place in folder, folder / "unet":
        (place / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "model_index.json", _class_name=["own", "Pipeline"], unet=["own", "Net"])
    edit(folder / "unet/config.json", auto_map={"AutoModel": "own.Net"})
    noisy = torch.rand(1, 3, 8, 8)
    wanted, pickled = denoiser(folder, 0.25).forward(noisy), (folder / WEIGHTS).with_suffix(".bin")
    torch.save(load_file(folder / WEIGHTS), pickled)
    (folder / WEIGHTS).unlink()
    assert torch.equal(denoiser(folder, 0.25).forward(noisy), wanted)
    pickled.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError):
        denoiser(folder, 0.25)
    assert not (tmp_path / "ran").exists()
