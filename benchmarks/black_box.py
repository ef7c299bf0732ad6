"""Train a small network unlike any of certmark's own, and save it as ONNX, to be a black box.

python benchmarks/black_box.py DATA OUT.onnx
"""

import argparse

from torch import manual_seed, nn

import certmark


def stage(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)


def Box():
    """For 28-pixel grey images in ten classes."""
    head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--epochs", type=int, default=8)
    given = parser.parse_args()
    manual_seed(0)
    weights = given.out.removesuffix(".onnx") + ".safetensors"
    result = certmark.train(Box(), given.data, out=weights, epochs=given.epochs, rate=0.05, seed=0)
    certmark.export(result.model, given.out)
    print(f"{result.accuracy:.2%}")
