import json
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import USER_CODE, floats, save_task, task
from hypothesis import settings
from safetensors.torch import save_file

import certmark
from certmark import randomness
from certmark.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.manual_seed(0)  # for layers that are built as a test file is imported


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Before any other fixture, so that none writes to the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CERTMARK_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
        yield


@pytest.fixture(autouse=True)
def repeatable_secrets(request, monkeypatch):
    """Secrets still differ within a test, but no test fails one time in a thousand."""
    source = SimpleNamespace(token_bytes=random.Random(request.node.nodeid).randbytes)
    monkeypatch.setattr(randomness, "secrets", source)
    torch.manual_seed(0)  # or a layer's first weights would depend on the tests before it


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def data(folder):
    return save_task(folder / "task.npz")


@pytest.fixture(scope="session")
def user_model(folder):
    """Trains a class of USER_CODE by plain PyTorch, as its owner would."""
    source = folder / "net.py"
    source.write_text(USER_CODE)

    def trained(name="Net", classes=4, seed=0):
        torch.manual_seed(seed)
        module = certmark.load_model(f"{source}:{name}").module
        images, labels = task(1000, classes)
        images, labels = floats(images), torch.from_numpy(labels)
        optimizer = torch.optim.Adam(module.parameters(), 1e-3)
        for rows in torch.randint(1000, (80, 64)):
            scores = module(images[rows])
            if name == "Net":
                loss = torch.nn.functional.cross_entropy(scores, labels[rows])
            else:
                chances = scores if name == "OneProbability" else scores.sigmoid()[:, 0]
                loss = torch.nn.functional.binary_cross_entropy(chances, labels[rows].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        weights = folder / f"{name}-{seed}.safetensors"
        save_file(module.state_dict(), weights)
        return SimpleNamespace(code=f"{source}:{name}", weights=weights, module=module.eval())

    return trained


@pytest.fixture(scope="session")
def owner(user_model):
    return user_model()


@pytest.fixture(scope="session")
def marked(owner, data, folder):
    model = certmark.load_model(owner.code, weights=owner.weights)
    files = {"key": folder / "owner.key", "out": folder / "marked.safetensors"}
    # It costs about a point, more or less as a processor rounds, so five leave a wide margin.
    return certmark.mark(model, data, **files, coins=89, reserve=32, max_loss=0.05, seed=0)


@pytest.fixture(scope="session")
def own_file(data, folder):
    return certmark.train("small-cnn", data, out=folder / "own.safetensors", epochs=4, seed=0).out


@pytest.fixture
def cli(capfd):
    def call(*arguments):
        capfd.readouterr()
        status = main([str(each) for each in arguments])
        out, err = capfd.readouterr()
        parsed = json.loads(out) if "--json" in arguments and status < 2 else None
        return SimpleNamespace(status=status, out=out, err=err, json=parsed)

    return call
