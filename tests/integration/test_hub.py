"""`timm:` and `hf:` models. Needs both extras, and timm/resnet18.a1_in1k from the hub."""

import json
import pickle
import shutil
from contextlib import suppress

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import task
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import certmark
from certmark import InputError, load_model
from certmark.data.images import Images
from certmark.models import hf_models
from certmark.models.architectures import build_for
from certmark.models.storage import save_model

TINY_TIMM = "test_resnet.r160_in1k"
NAMES = "ant", "bee", "cat", "dog"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Wide, tall, square and small."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, size in enumerate([(500, 375), (333, 500), (224, 224), (61, 47)]):
        blotches = Image.fromarray(random.integers(256, size=(30, 30, 3), dtype=np.uint8))
        blotches.resize(size, Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def small_task():
    def part(count, seed):
        images, labels = task(count, seed=seed, contrast=60)
        return images[..., None].repeat(3, 3), labels

    return {"train": part(1000, 0), "test": part(1000, 1)}


def pictures(folder):
    return [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]


def images_for(model, folder):
    return model.open_data(folder, labels=False).load(None, ["all"]).batch(slice(None))


def assert_same_answers(model, folder, their_module, their_inputs):
    with torch.no_grad():
        theirs = their_module.eval()(their_inputs)
    theirs = getattr(theirs, "logits", theirs).numpy()
    ours = model.query(images_for(model, folder)).logits
    assert np.abs(ours - theirs).max() < 0.02 * theirs.std(0).max()


def fine_tuned(module, small_task, mean, std):
    images, labels = map(torch.from_numpy, small_task["train"])
    images = (images.permute(0, 3, 1, 2) / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(
        std
    )[:, None, None]
    optimizer = torch.optim.Adam(module.train().parameters(), 2e-3)
    for rows in torch.randint(len(labels), (100, 32)):
        scores = module(images[rows])
        torch.nn.functional.cross_entropy(
            getattr(scores, "logits", scores), labels[rows]
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.eval()


def tiny_resnet(**settings):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16,
        hidden_sizes=[64],
        depths=[1],
        layer_type="basic",
        id2label=dict(enumerate(NAMES)),
        **settings,
    )
    return transformers.ResNetForImageClassification(config).eval()


def hf_folder(folder, module=None, processor=None):
    (module or tiny_resnet()).save_pretrained(folder)
    (processor or transformers.ConvNextImageProcessor(size={"shortest_edge": 12})).save_pretrained(
        folder
    )
    return f"hf:{folder}"


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_pretrained_timm_model_answers_as_in_timm(photos, tmp_path):
    model, theirs = (
        load_model("timm:resnet18.a1_in1k"),
        timm.create_model("resnet18.a1_in1k", pretrained=True),
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    assert_same_answers(model, photos, theirs, torch.stack([*map(transform, pictures(photos))]))
    assert model.spec.class_names[0] == "tench, Tinca tinca"

    def labels_of(*folders):
        root = tmp_path / folders[0]
        for name in folders:
            (root / name).mkdir(parents=True)
            pictures(photos)[0].save(root / name / "a.png")
        return model.open_data(root).load(None, ["all"]).labels.tolist()

    assert labels_of("n01440764", "n02012849", "n03126707") == [0, 134, 517]
    assert labels_of("Goldfish", "golf_ball") == [1, 574]
    with pytest.raises(InputError, match="134 or 517"):
        labels_of("crane", "tench")


@pytest.mark.parametrize(
    ("name", "options", "shape", "classes"),
    [
        (TINY_TIMM, {"num_classes": 3}, None, 3),
        (TINY_TIMM, {"num_classes": 1, "in_chans": 1}, None, 2),
        ("test_vit.r160_in1k", {"num_classes": 1001, "img_size": 32}, (3, 32, 32), 1001),
    ],
)
def test_fine_tuned_timm_weights_of_any_size(tmp_path, name, options, shape, classes):
    module = timm.create_model(name, **options).eval()
    tensors = {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": tensors}, tmp_path / "last.pth.tar")
    model = load_model(f"timm:{name}", weights=tmp_path / "last.pth.tar", input_shape=shape)
    torch.testing.assert_close(model.module.state_dict(), module.state_dict())
    found = certmark.inspect(model)
    assert (found.classes, found.class_names) == (classes, None)
    assert found.input_shape == (shape or (options.get("in_chans", 3), 160, 160))


def test_a_timm_model_is_marked_into_a_state_dict_that_timm_loads(small_task, tmp_path):
    torch.manual_seed(0)
    module = timm.create_model(TINY_TIMM, num_classes=4)
    fine_tuned(module, small_task, module.pretrained_cfg["mean"], module.pretrained_cfg["std"])
    save_file(module.state_dict(), tmp_path / "own.safetensors")

    def opened(name):
        return load_model(f"timm:{TINY_TIMM}", weights=tmp_path / name, input_shape=(3, 12, 12))

    key, out = tmp_path / "owner.key", tmp_path / "marked.safetensors"
    certmark.mark(opened("own.safetensors"), small_task, key=key, out=out, max_loss=0.1, seed=0)
    with safe_open(out, "pt") as file:
        assert file.metadata() is None
    theirs = timm.create_model(TINY_TIMM, num_classes=4, checkpoint_path=out)
    torch.save(theirs.half().state_dict(), tmp_path / "stolen.pt")
    assert certmark.verify(opened("stolen.pt"), key, queries_only=True).match
    assert not certmark.verify(opened("own.safetensors"), key).match


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": {"height": 48, "width": 64}}),
        ("ViT", {"size": {"height": 64, "width": 64}, "do_rescale": False, "do_normalize": False}),
        ("DeiT", {}),
        ("Bit", {}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {}),
    ],
)
def test_each_family_of_processors_is_followed(photos, tmp_path, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    model = load_model(hf_folder(tmp_path, processor=processor))
    theirs = processor(pictures(photos), return_tensors="pt")["pixel_values"].float()
    sent = []
    model.module.resnet.register_forward_pre_hook(lambda _, given: sent.append(given[0]))
    model.query(images_for(model, photos))
    assert (torch.cat(sent) - theirs).abs().mean() < 0.002 * (theirs.max() - theirs.min())
    assert model.spec.class_names == NAMES


@pytest.fixture(scope="module")
def hf_owner(small_task, tmp_path_factory):
    return hf_folder(
        tmp_path_factory.mktemp("owner"),
        fine_tuned(tiny_resnet(), small_task, [0.5] * 3, [0.5] * 3),
    )


def test_an_hf_model_is_marked_into_a_folder_like_any_other(hf_owner, small_task, tmp_path):
    key, out = tmp_path / "owner.key", tmp_path / "marked"
    certmark.mark(hf_owner, small_task, key=key, out=out, max_loss=0.1, seed=0)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(out)
    assert tuple(theirs.config.id2label.values()) == NAMES
    originals = load_model(hf_owner).files
    assert sorted(path.name for path in out.iterdir()) == [path.name for path in originals]
    for path in originals:
        before, after = path.read_bytes(), (out / path.name).read_bytes()
        if path.suffix == ".json":
            assert before == after
        else:
            header = 8 + int.from_bytes(before[:8], "little")
            assert before[:header] == after[:header] and before != after
    found = certmark.verify(f"hf:{out}", key)
    assert [each.log10_p < -6 for each in found.evidence] == [True, True]
    assert not certmark.verify(hf_owner, key).match
    attacks = ["jpeg", "fine-tune", "retrain-last-layer", "extract-soft", "transfer"]
    outcomes = certmark.attack(f"hf:{out}", key, small_task, attacks=attacks, epochs=1, seed=0)
    assert all(each.accuracy is not None for each in outcomes.attacks)


def test_no_folder_is_replaced_half_written_or_given_the_key(
    hf_owner, small_task, tmp_path, monkeypatch
):
    for out, key, complaint in (
        (hf_owner.removeprefix("hf:"), "a.key", "new or empty folder"),
        ("out", "out/a.key", "hand to others"),
        ("out.safetensors", "a.key", "written as a folder"),
    ):
        with pytest.raises(InputError, match=complaint):
            certmark.mark(hf_owner, small_task, key=tmp_path / key, out=tmp_path / out)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(hf_models.os, "fsync", full_disk)
    with pytest.raises(certmark.RunError, match="No space"):
        save_model(load_model(hf_owner), tmp_path / "out")
    assert not [*tmp_path.iterdir()]


def test_a_folder_that_was_filled_meanwhile_is_kept_and_so_is_the_result(hf_owner, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("mine")
    with pytest.raises(certmark.RunError, match="out-2"):
        save_model(load_model(hf_owner), out)
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    for path in load_model(hf_owner).files:
        assert path.read_bytes() == (tmp_path / "out-2" / path.name).read_bytes()


def test_a_kill_leaves_no_weights_and_the_next_run_clears_up(hf_owner, tmp_path, monkeypatch):
    """Whatever is on disk while a file is being synced is what a kill would leave."""
    model, usable, drafts = load_model(hf_owner), [], set()

    def look(_):
        for path in tmp_path.rglob("*"):
            with suppress(Exception):
                usable.extend(load_file(path))
        drafts.update(tmp_path.glob(".certmark-*.part"))

    monkeypatch.setattr(hf_models.os, "fsync", look)
    save_model(model, tmp_path / "out")
    assert not usable
    shutil.rmtree(tmp_path / "out")
    (draft,) = drafts
    draft.mkdir()
    (draft / "stale").touch()
    save_model(model, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert not (tmp_path / "out" / "stale").exists()


def test_weights_are_saved_under_the_names_that_transformers_gives_them(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    name = hf_folder(tmp_path / "a", transformers.ViTForImageClassification(config), processor)
    save_model(load_model(name), tmp_path / "b")
    theirs, ours = ((tmp_path / each / "model.safetensors").read_bytes() for each in "ab")
    assert theirs == ours


@pytest.mark.parametrize("library", ["timm", "hf"])
def test_hardened_and_exported_models_keep_their_preprocessing(
    library, hf_owner, small_task, photos, tmp_path
):
    name, model = hf_owner, load_model(hf_owner)
    if library == "timm":
        torch.manual_seed(0)
        name, module = f"timm:{TINY_TIMM}", timm.create_model(TINY_TIMM, num_classes=4)
        save_file(
            fine_tuned(module, small_task, [0.5] * 3, [0.5] * 3).state_dict(),
            tmp_path / "own.safetensors",
        )
        model = load_model(name, weights=tmp_path / "own.safetensors", input_shape=(3, 12, 12))
    images = images_for(model, photos)
    exported = load_model(certmark.export(model, tmp_path / "m.onnx").out)
    assert np.allclose(
        exported.query(images_for(exported, photos)).logits, model.query(images).logits, atol=1e-3
    )

    out = tmp_path / "hardened.safetensors"
    certmark.harden(
        model, "gaussian:0.1", via="weights", data=small_task, epochs=1, out=out, seed=0
    )
    for hardened in load_model(out), load_model(name, weights=out):
        assert np.array_equal(images_for(hardened, photos), images)
        result = certmark.certify(hardened, small_task, radii=[0.05], draws=200, limit=10, seed=0)
        assert result.certified_accuracy[0].accuracy >= 0.7


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_an_hf_folder_runs_no_code(tmp_path):
    name, ran = hf_folder(tmp_path), tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    own_code = dict.fromkeys(["AutoConfig", "AutoModelForImageClassification"], "own.Net")
    attention = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "own")
    change_config(tmp_path, auto_map=own_code, **attention)
    assert load_model(name).module.config._attn_implementation == "eager"

    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert certmark.inspect(name).classes == 4
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Touches(ran), protocol=2))
    with pytest.raises(InputError, match="could run code"):
        load_model(name)

    change_config(tmp_path, model_type="own")
    with pytest.raises(InputError, match="never runs"):
        load_model(name)
    assert not ran.exists()


def test_hub_models_that_are_no_classifiers_are_refused(tmp_path):
    refused = {
        hf_folder(tmp_path / "backbone", tiny_resnet().resnet): "no weights for classifier",
        hf_folder(
            tmp_path / "tags", tiny_resnet(problem_type="multi_label_classification")
        ): "multi-label",
        f"hf:{tmp_path}/nowhere": "not a folder",
        f"hf:{tmp_path}": "no config.json",
        "timm:no_such_model": "Unknown model",
    }
    tiny_resnet().save_pretrained(tmp_path / "bare")
    refused[f"hf:{tmp_path}/bare"] = "preprocessor_config.json"
    for name, complaint in refused.items():
        with pytest.raises(InputError, match=complaint):
            load_model(name)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("imagenet-resnet18", "resnet18.tv_in1k"),
        ("imagenet-vit-tiny", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    ],
)
def test_our_pretrained_students_start_as_timms_models(name, theirs, photos):
    model = load_model(f"timm:{theirs}")
    images = images_for(model, photos)
    ours = build_for(f"{name}:224", Images.of(images), 1000, seed=0)
    assert np.allclose(load_model(ours).query(images).logits, model.query(images).logits, atol=1e-3)


def test_a_timm_model_is_a_student_whose_file_stands_alone(owner, data, tmp_path):
    run = {"data": data, "queries": 900, "epochs": 3, "seed": 0, "out": tmp_path / "s.safetensors"}
    result = certmark.distil(owner.module, arch="timm:resnet18.a1_in1k", **run)
    assert load_model(result.out).card.substitute_for
    assert certmark.inspect(result.out, data).accuracy > 0.9
