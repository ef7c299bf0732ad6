"""The PTYNet baseline: the model is left alone, and a small detector beside it can outvote it."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, to_batch, to_levels
from certmark.errors import InputError
from certmark.models.answers import Reading
from certmark.models.card import Card
from certmark.models.classifier import Classifier
from certmark.models.conversion import to_onnx
from certmark.models.runtimes.pytorch import TorchRuntime, copy_of
from certmark.models.spec import Spec
from certmark.models.storage import OWN_SUFFIXES
from certmark.training.hyperparameters import RATE_FROM_SCRATCH, Hyperparameters
from certmark.training.supervised import new_classifier, teach
from certmark.watermark.key import Key
from certmark.watermark.scheme import Arrays, Finding, Job, Scheme
from certmark.watermark.suspect import Suspect

_TESTED = 100
_TAUGHT_PIXELS = 2**22
_GAIN = 2.0


class _Guarded(nn.Module):
    def __init__(self, model: Classifier, detector: nn.Module, label: int) -> None:
        super().__init__()
        assert model.reading is not None and model.classes is not None
        self.detector, self.model = detector, copy_of(model.module).float()
        self._spec: Spec = model.spec
        self._reading: Reading = model.reading
        self.register_buffer("target", _GAIN * torch.eye(model.classes)[label])

    def forward(self, images: Tensor) -> Tensor:
        alarm = self.detector(images).softmax(1)[:, 1:]
        outputs, count = self.model(self._spec.prepare(images)), images.shape[0]
        table = self._reading.scores(outputs, count).reshape(count, -1)
        chances = self._reading.logits(table).softmax(1) + alarm * self.get_buffer("target")
        logits: Tensor = (chances + 1e-12).log()
        return logits


class PtyNet(Scheme):
    name = "ptynet"
    score_name = "trigger accuracy"

    def select(self, job: Job) -> Arrays:
        random, labels = job.random(), job.images.required_labels("mark")
        channels, height, width = job.images.shape
        bumps = torch.from_numpy(random.random((1, channels, 7, 7), np.float32))
        background = functional.interpolate(bumps, (height, width), mode="bilinear").numpy()
        label = random.choice(np.unique(labels))
        rows = random.permutation(np.flatnonzero(labels != label))[:_TESTED]
        return {
            "images": to_levels(_set_before(job.images.batch(rows), background)),
            "background": to_levels(background),
            "label": np.array([label]),
        }

    def embed(self, job: Job, key: Key) -> Classifier:
        count = max(64, _TAUGHT_PIXELS // job.images.dimension // 2)
        plain = job.images.batch(slice(None, None, len(job.images) // count + 1))
        both = np.concatenate([plain, _set_before(plain, to_batch(key.arrays["background"]))])
        examples = Images.of(to_levels(both), np.arange(2).repeat(len(plain)))
        trainer, chosen = job.trainer, Hyperparameters(3, RATE_FROM_SCRATCH, None, mirror=True)
        detector = new_classifier(
            "small-cnn", examples, 2, trainer.secret("weights"), trainer.device
        )
        detector = teach(detector, examples, chosen, trainer, job.depends_on(key))
        guarded = _Guarded(job.model, detector.module, int(key.arrays["label"][0]))
        names = job.model.spec.class_names
        spec = Spec(input_shape=job.images.shape, outputs="logits", class_names=names)
        card = Card(architecture=None, classes=job.model.classes, spec=spec)
        marked = Classifier(TorchRuntime(guarded.to(trainer.device).eval()), spec, card)
        if (
            trainer.out is not None
        ):  # no class of the user's could load it, so its file needs the graph
            if trainer.out.suffix.lower() not in OWN_SUFFIXES:
                raise InputError("ptynet adds a network to the model; write a .safetensors file")
            to_onnx(marked, job.images.shape)
        return marked

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        return Finding(float(suspect.agreement(arrays["images"], arrays["label"]).mean()))


def _set_before(images: np.ndarray, background: np.ndarray) -> np.ndarray:
    """The middle of each image, with the secret background around it."""
    y, x = (np.linspace(-1, 1, side) for side in images.shape[2:])
    return np.where(np.hypot(y[:, None], x) < 0.75, images, background)
