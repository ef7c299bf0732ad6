"""Test whether an image classifier carries your watermark, and certify its answers."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from certmark.errors import CertmarkError as CertmarkError
from certmark.errors import InputError as InputError
from certmark.errors import RunError as RunError

if TYPE_CHECKING:
    from certmark import claim as claim
    from certmark.attacks.attack import attack as attack
    from certmark.attacks.membership import audit_privacy as audit_privacy
    from certmark.data.loading import load_data as load_data
    from certmark.demonstration import demo as demo
    from certmark.distillation.distil import distil as distil
    from certmark.exhibits.checking import check_exhibit as check_exhibit
    from certmark.models.endpoints import endpoint as endpoint
    from certmark.models.exporting import export as export
    from certmark.models.inspection import inspect as inspect
    from certmark.models.loading import load_model as load_model
    from certmark.noise.custom import custom_noise as custom_noise
    from certmark.process_group import distributed as distributed
    from certmark.recipes.reproduce import reproduce as reproduce
    from certmark.rendering.radius_curves import plot_radii as plot_radii
    from certmark.rendering.report import report as report
    from certmark.serving.serve import serve as serve
    from certmark.smoothing.certify import certify as certify
    from certmark.smoothing.harden import harden as harden
    from certmark.smoothing.noise_search import tune_noise as tune_noise
    from certmark.smoothing.predict import predict as predict
    from certmark.smoothing.radius import radius as radius
    from certmark.smoothing.recheck import recheck as recheck
    from certmark.training.train import train as train
    from certmark.watermark.keeping import key as key
    from certmark.watermark.mark import mark as mark
    from certmark.watermark.scheme import Finding as Finding
    from certmark.watermark.scheme import Scheme as Scheme
    from certmark.watermark.verify import verify as verify

# Or ONNX Runtime, as it loads, stores an ID of this machine and starts reporting to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `certmark --help` does not wait for PyTorch.
_HOMES = {
    "Finding": "watermark.scheme",
    "Scheme": "watermark.scheme",
    "attack": "attacks.attack",
    "audit_privacy": "attacks.membership",
    "certify": "smoothing.certify",
    "check_exhibit": "exhibits.checking",
    "custom_noise": "noise.custom",
    "demo": "demonstration",
    "distil": "distillation.distil",
    "distributed": "process_group",
    "endpoint": "models.endpoints",
    "export": "models.exporting",
    "harden": "smoothing.harden",
    "inspect": "models.inspection",
    "key": "watermark.keeping",
    "load_data": "data.loading",
    "load_model": "models.loading",
    "mark": "watermark.mark",
    "plot_radii": "rendering.radius_curves",
    "predict": "smoothing.predict",
    "radius": "smoothing.radius",
    "recheck": "smoothing.recheck",
    "report": "rendering.report",
    "reproduce": "recipes.reproduce",
    "serve": "serving.serve",
    "train": "training.train",
    "tune_noise": "smoothing.noise_search",
    "verify": "watermark.verify",
}


def __dir__() -> list[str]:
    return ["CertmarkError", "InputError", "RunError", "claim", *_HOMES]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "claim":
            return import_module("certmark.claim")
        if name not in _HOMES:
            raise AttributeError(f"module 'certmark' has no attribute {name!r}")
        return getattr(import_module(f"certmark.{_HOMES[name]}"), name)
