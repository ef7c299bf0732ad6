"""A result of `certify` for an experiment tracker."""

import os
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from certmark.errors import needing_extra
from certmark.rendering.provenance import printable
from certmark.rendering.saving import as_saved
from certmark.smoothing.accuracies import Accuracies
from certmark.smoothing.result import CertifyResult

_COUNTS = "unfinished", "uncounted", "draws", "queries", "passed"


def flat_metrics(result: CertifyResult) -> dict[str, float]:
    """Classes go by number, since a tracker refuses most characters of a name."""
    found = _of(result) | {name: getattr(result, name) for name in _COUNTS}
    for at in result.attacked_accuracy or ():
        name = "unflipped" if at.accuracy is None else "attacked_accuracy"
        found |= _with_ends(f"{name}/{_radius(at.radius)}", at.share, (at.low, at.high))
    found["false_certificates"] = result.attack and len(result.attack.broken)
    for each in result.per_class:
        found |= {f"class/{each.label}/{name}": value for name, value in _of(each).items()}
    return {name: float(value) for name, value in found.items() if value is not None}


def log_to_mlflow(result: CertifyResult) -> str:
    from certmark.rendering.report import report

    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    with needing_extra("mlflow", "log_to_mlflow"):
        import mlflow
    about = result.classifier
    settings = {"norm": result.norm, "alpha": result.alpha, "noise": about.noise}
    settings |= {"classifier": about.sha256 or (about.name and printable(about.name))}
    settings |= {"runtime": about.runtime, "precision": about.precision}
    active = mlflow.active_run()
    with (
        nullcontext(active) if active else mlflow.start_run() as run,
        TemporaryDirectory() as scratch,
    ):
        # Prefixed, because a run refuses a second value for a name that the user has logged.
        mlflow.log_params({f"certmark.{name}": value for name, value in settings.items()})
        mlflow.log_metrics(flat_metrics(result))
        mlflow.log_dict(as_saved(result, None), "certmark/result.json")
        mlflow.log_artifact(str(report(result, out=Path(scratch, "report.html")).out), "certmark")
        return str(run.info.run_id)


def _of(figures: Accuracies) -> dict[str, float | None]:
    found: dict[str, float | None] = {"images": figures.images, "abstained": figures.abstained}
    found |= _with_ends("clean_accuracy", figures.clean_accuracy, figures.clean_interval)
    found |= _with_ends("smoothed_accuracy", figures.smoothed_accuracy, figures.smoothed_interval)
    for at in figures.certified_accuracy:
        name = "certified" if at.accuracy is None else "certified_accuracy"
        found |= _with_ends(f"{name}/{_radius(at.radius)}", at.share, (at.low, at.high))
    return found


def _radius(radius: float) -> str:
    return f"{radius:g}".replace("+", "")


def _with_ends(
    name: str, share: float | None, interval: tuple[float, float] | None
) -> dict[str, float | None]:
    low, high = interval or (None, None)
    return {name: share, f"{name}_low": low, f"{name}_high": high}
