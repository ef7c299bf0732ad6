from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import floats, grey, half_space, task
from torch import nn
from torch.nn.utils import prune

import certmark
from certmark.attacks.fine_tuning import reset
from certmark.attacks.table import ATTACKS
from certmark.attacks.thief import Thief
from certmark.models.client import Client, settled
from certmark.models.loading import as_classifier
from certmark.models.runtimes.pytorch import copy_of

RUN = {"device": "cuda", "seed": 0}
DISTANCE = 0.25


def plane():
    return half_space([1, 1, 1, 1], DISTANCE)


class Untidy(nn.Module):
    """Holds tensors that `Module.to` does not see, and one that `deepcopy` refuses."""

    def __init__(self):
        super().__init__()
        self.plane = plane()
        prune.l1_unstructured(self.plane[1], "weight", 0.5)
        self.zero, self.listed = torch.zeros(1, 2, 2), [{"one": 1 * self.plane[1].bias.pow(0)}]
        self.other = SimpleNamespace(order=torch.arange(2), layers=[nn.PReLU(init=1)])

    def forward(self, images):
        scores = self.plane(self.other.layers[0](images + self.zero)) * self.listed[0]["one"]
        return scores.index_select(1, self.other.order)


class Wrapped(nn.Module):
    def __init__(self, finish, room=2**20):
        super().__init__()
        self.plane, self.finish, self.room = plane(), finish, room

    def forward(self, images):
        if len(images) > self.room:
            raise torch.OutOfMemoryError
        with torch.backends.cudnn.flags(enabled=False):
            return self.finish(self.plane(images))


def require_true_radius(model, images=None, **options):
    images = grey(1) if images is None else images
    result = certmark.certify(
        model, (images, np.array([1])), noise="gaussian:0.25", **options, **RUN
    )
    (row,) = result.certificates
    assert row.prediction == 1 and 0.6 * DISTANCE < row.radius < 1.05 * DISTANCE


def test_misplaced_tensors_are_errors(cuda):
    there = torch.ones(2, device=cuda)
    assert (there + 1).device == cuda and there.cpu().numpy().tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()


@pytest.mark.parametrize("images", [grey(1), grey(1).astype(np.float32) / 255 + 1e-3])
def test_a_module_is_certified_on_the_grid_and_off_it(cuda, images):
    require_true_radius(Untidy(), images)


def test_a_copy_is_converted_whole_and_the_users_module_is_not(cuda):
    twin = copy_of(module := Untidy(), torch.bfloat16)
    assert twin(torch.ones(3, 1, 2, 2).bfloat16()).dtype == torch.bfloat16
    assert twin.other.order.dtype == torch.int64
    here, there = (as_classifier(module, each).runtime for each in ("cpu", "cuda"))
    assert there.device == cuda and there.sha256 == here.sha256
    assert (module.zero.device.type, module.zero.dtype) == ("cpu", torch.float32)


FORMS = {
    "top-k": lambda scores: scores.softmax(1).topk(2),
    "labels": lambda scores: scores.argmax(1),
    "one score": lambda scores: (scores[:, 1] - scores[:, 0]).sigmoid(),
    "a dict": lambda scores: {"loss": scores.sum(), "logits": scores},
}


@pytest.mark.parametrize("room", [2**20, 300])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_answer_is_certified_also_with_little_memory(cuda, form, room):
    model = certmark.load_model(Wrapped(FORMS[form], room), classes=["far", "near"])
    require_true_radius(model, draws=1000)


def test_running_out_of_memory_charges_and_keeps_each_image_once(cuda):
    images, kept = np.random.default_rng(0).random((5000, 1, 2, 2), np.float32), []
    client = Client(as_classifier(Wrapped(torch.clone, 1000), "cuda"), 5000)
    answers = client.fresh(images, lambda rows, _: kept.extend(range(5000)[rows]))
    assert client.queries == 5000 and kept == list(range(5000))
    assert np.allclose(answers.logits, plane()(torch.tensor(images)).detach(), atol=1e-4)
    with pytest.raises(MemoryError, match="one image"):
        Client(as_classifier(Wrapped(torch.clone, 0), "cuda")).query(images[:3])


def test_a_layer_is_reset_by_the_seed_alone(cuda):
    layers = [nn.Linear(3, 3).to(cuda) for _ in range(3)]
    for layer, seed in zip(layers, (1, 1, 2), strict=True):
        reset(layer, seed)
    assert [each.weight.equal(layers[0].weight) for each in layers] == [True, True, False]


def test_training_learns_and_its_file_opens_on_the_cpu(cuda, tmp_path):
    out = tmp_path / "m.safetensors"
    certmark.train("small-cnn", task(500), noise="laplace:0.1", epochs=8, out=out, **RUN)
    assert certmark.inspect(out, task(200, seed=1), device="cpu").accuracy > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"queries": 300},
        {"queries": 300, "via": "denoiser"},
        {"queries": 300, "via": "denoiser", "method": "published"},
    ],
)
def test_a_black_box_is_hardened_and_the_result_certified(owner, cuda, options):
    images, options = task(64)[0], options | {"epochs": 1, "allow_chance": True}
    model = certmark.harden(owner.module, "gaussian:0.25", images=images, **options, **RUN).model
    assert model.runtime.device == cuda
    assert len(certmark.certify(model, task(2), draws=100, **RUN).certificates) == 2


def test_a_hardened_file_runs_on_the_gpu_with_its_code_or_is_refused(owner, cuda, tmp_path):
    alone, options = tmp_path / "h.safetensors", {"via": "weights", "epochs": 1, "data": task(200)}
    certmark.harden(owner.module, "gaussian:0.25", out=alone, **options, **RUN)
    with_code = certmark.load_model(owner.code, weights=alone)
    assert certmark.certify(with_code, task(1), draws=100, **RUN).classifier.runtime.endswith(
        "cuda"
    )
    for model, precision in (alone, None), (with_code, "int8"):
        with pytest.raises(certmark.InputError, match="only on the CPU"):
            certmark.certify(model, task(1), precision=precision, **RUN)


def test_the_published_game_is_played(owner, cuda):
    options = {"method": "published", "queries": 2100, "arch": "mlp", "allow_chance": True}
    box = certmark.load_model(owner.module, input_shape=(1, 12, 12))
    assert 1800 < certmark.distil(box, **options, **RUN).queries <= 2100


@pytest.mark.parametrize("name", ["retrain-last-layer", "fine-prune", "transfer"])
def test_a_thief_trains(owner, cuda, name, tmp_path):
    images = certmark.load_data(task(128, seed=2))
    model = settled(as_classifier(owner.module, "cuda"), images.batch())
    thief = Thief(model, images, images, None, images, "mlp", 1, 0, "cuda", tmp_path, images)
    served = ATTACKS[name].run(thief).served()
    assert served.runtime.device == cuda and len(set(served.query(images.batch()).labels)) > 1


def test_a_mark_is_embedded_and_found(owner, data, cuda, tmp_path):
    key = tmp_path / "owner.key"
    marked = certmark.mark(owner.module, data, key=key, coins=89, reserve=32, max_loss=0.05, **RUN)
    assert certmark.verify(marked.model, key, queries_only=True, device="cuda").match
    assert owner.module(floats(grey(1, 12))).device.type == "cpu"
