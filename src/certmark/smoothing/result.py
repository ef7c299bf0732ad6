"""What `certify` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from certmark.smoothing.accuracies import Accuracies, OfClass
from certmark.smoothing.adversary import AfterAttack, Attack
from certmark.smoothing.certificates import Certificate
from certmark.smoothing.description import Description
from certmark.smoothing.gate import Requirement


@dataclass(frozen=True)
class CertifyResult(Accuracies):
    per_class: tuple[OfClass, ...]
    """The same accuracies for each class, with its `label` and `name`."""
    weakest_classes: tuple[int, ...]
    """The three labels with the least certified accuracy, at the smallest radius above 0."""
    attacked_accuracy: tuple[AfterAttack, ...] | None
    """With `attack`, the accuracy that is left at each radius, with its interval."""
    attack: Attack | None
    """Its `flips` give the smallest `distance` found for each image, and its `counterexamples` hold
    the pictures that broke a certificate."""
    requirements: tuple[Requirement, ...]
    passed: bool
    """Whether every requirement was met, and the attack found no false certificate."""
    uncounted: int
    """Images of the sample that are left out, because `require` stopped before them."""
    unfinished: int
    """Images whose radius another run on `out` may raise, because `minutes` ended this one."""
    draws: int
    """How many noisy copies were classified, not counting the attack's."""
    queries: int | None
    """All the images that this run sent, if it had a budget."""
    norm: str
    alpha: float
    """The chance that any one certificate is wrong. It is 0 under splitting noise."""
    bounds: tuple[str, ...]
    classifier: Description
    artefact: Path | None
    """The file of the ONNX graph that ran, whose hash is the classifier's."""
    out: Path | None
    notes: tuple[str, ...]
    certificates: tuple[Certificate, ...] = field(repr=False)
    """A row for each image, as in the certificate file."""

    def metrics(self) -> dict[str, float]:
        """Every figure under a flat name, such as `certified_accuracy/0.25_low`."""
        from certmark.rendering.tracking import flat_metrics

        return flat_metrics(self)

    def log_to_mlflow(self) -> str:
        """Log the metrics, the settings and the report to the active run, or else to a new one.

        Returns the run's ID.
        """
        from certmark.rendering.tracking import log_to_mlflow

        return log_to_mlflow(self)

    def _repr_html_(self) -> str:
        from certmark.rendering.summary import as_html

        return as_html(self)
