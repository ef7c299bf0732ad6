import pytest
import torch
from helpers import task

import certmark
from certmark.models.architectures import build
from certmark.models.large_networks import LARGE_ARCHITECTURES

# In millions, for CIFAR-10: the sizes by which these networks are known.
PARAMETERS = {
    "resnet18": 11.17,
    "resnet34": 21.28,
    "resnet50": 23.52,
    "densenet121": 6.96,
    "wide-resnet34": 46.16,
}


@pytest.mark.parametrize("arch", LARGE_ARCHITECTURES)
def test_large_networks_have_their_usual_size_and_take_any_image(arch):
    with torch.device("meta"):
        network = build(arch, (3, 32, 32), 10)
        size = sum(each.numel() for each in network.parameters())
        assert round(size / 1e6, 2) == PARAMETERS[arch]
        for shape in (3, 64, 64), (1, 9, 13):
            assert build(arch, shape, 200)(torch.zeros(2, *shape)).shape == (2, 200)


def test_a_large_network_trains_and_reopens(tmp_path):
    data = {"train": task(16), "test": task(16, seed=1)}
    result = certmark.train("densenet121", data, out=tmp_path / "m.safetensors", epochs=1, seed=0)
    images = certmark.load_data(data).batch()
    trained, reopened = (m.query(images) for m in (result.model, certmark.load_model(result.out)))
    assert reopened.logits == pytest.approx(trained.logits, abs=1e-4)
