"""The mark in the weights against thefts that keep them, on a pretrained model.

    python benchmarks/weights.py MODEL DATA [--weights FILE] [--steps 100]

Ten customers get a copy without training, and the first one's is stolen. The thief who transfers it
gives it a new last layer, and tunes all layers with AdamW to tell how a picture was turned.
"""

import argparse
import tempfile
import time
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import nn

import certmark
from certmark.data.loading import FOR_TRAINING
from certmark.models.classifier import Classifier

CUSTOMERS = [f"customer {number}" for number in range(10)]


def pruned(module: nn.Module, share: float) -> nn.Module:
    module = deepcopy(module)
    for each in module.parameters():
        if each.ndim > 1:
            limit = each.data.abs().flatten().kthvalue(int(share * each.numel())).values
            each.data *= each.data.abs() > limit
    return module


def transferred(model: Classifier, data: str, steps: int, rate: float) -> nn.Module:
    module, images = deepcopy(model.module), model.open_data(data).load(None, FOR_TRAINING)
    name, last = [each for each in module.named_modules() if isinstance(each[1], nn.Linear)][-1]
    module.set_submodule(name, nn.Linear(last.in_features, 4))
    optimizer, turns = torch.optim.AdamW(module.train().parameters(), rate), torch.arange(8) % 4
    for rows in np.random.default_rng(0).integers(len(images), size=(steps, len(turns))):
        batch = torch.tensor(model.spec.prepare(images.batch(rows)))
        batch = torch.stack([each.rot90(at % 4, (1, 2)) for at, each in enumerate(batch)])
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(batch), turns).backward()
        optimizer.step()
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--weights")
    parser.add_argument("--steps", type=int, default=100)
    given = parser.parse_args()
    torch.manual_seed(0)
    original = certmark.load_model(given.model, weights=given.weights)
    with tempfile.TemporaryDirectory() as folder:
        key, file, start = Path(folder, "key"), Path(folder, "stolen.pt"), time.perf_counter()
        copies = [certmark.mark(original, key=key, recipient=e, seed=0).model for e in CUSTOMERS]
        print(f"A copy takes {(time.perf_counter() - start) / len(copies):.1f} s")
        stolen, states = copies[0], [each.module.state_dict() for each in copies]
        for name, each in ("unmarked", original), ("marked", stolen):
            print(f"{name}: {certmark.inspect(each, given.data).accuracy:.1%} right")

        def show(theft: str, suspect: Path | dict[str, torch.Tensor]) -> None:
            if isinstance(suspect, dict):  # its layers lose their names
                torch.save({str(at): each for at, each in enumerate(suspect.values())}, file)
            found = certmark.verify(file if isinstance(suspect, dict) else suspect, key)
            print(f"{theft:<32}log10 p = {found.log10_p:7.1f}  {found.recipients}", flush=True)

        show("the unmarked model", original.module.state_dict())
        show("bfloat16", {name: each.bfloat16() for name, each in states[0].items()})
        graph = Path(folder, "int8.onnx")
        show("int8 ONNX", certmark.export(stolen, graph, int8=True, data=given.data).out)
        for share in 0.5, 0.9:
            show(f"{share:.0%} pruned", pruned(stolen.module, share).state_dict())
        mean = {name: sum(each[name] for each in states) / len(states) for name in states[0]}
        show("the average of all copies", mean)
        for rate in 1e-4, 1e-3:
            tuned = transferred(stolen, given.data, given.steps, rate)
            show(f"transferred at {rate:g}", tuned.state_dict())


if __name__ == "__main__":
    main()
