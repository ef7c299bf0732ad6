"""What an earlier attempt at a certificate file left, and whether this run may add to it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from certmark.data.conversion import Conversion
from certmark.data.images import Images, Indices, Shape
from certmark.data.pictures import conversions
from certmark.errors import InputError
from certmark.files import has_progress
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.conversion import read_graph_with
from certmark.progress import log
from certmark.smoothing import migration
from certmark.smoothing.certificates import (
    Certificate,
    CertificateFile,
    Run,
    RunOfVersion1,
    read_certificates,
)
from certmark.smoothing.smoothed import ModelChanged, Smoothed


class _AnswersChanged(InputError):
    """The model may have been replaced before the last attempt ended, and given its last votes."""


@dataclass(frozen=True)
class Earlier:
    path: Path
    run: Run | RunOfVersion1
    rows: list[Certificate]

    @staticmethod
    def at(path: Path | None) -> "Earlier | None":
        return Earlier(path, *read_certificates(path)) if path and has_progress(path) else None

    def check_images(self, exact: Images, rounded: Images) -> None:
        """Pictures of two sizes can make the same input, and then they differ in radius."""
        images = exact if isinstance(self.run, Run) else rounded  # version 1 always rounded
        rows = [row for row in self.rows if row.draws]
        places = np.array([row.index for row in rows], np.int64)
        if np.all(np.r_[places, self.canary_images()] < len(images)):
            known = images.subset(places)
            labels = [None] * len(rows) if known.labels is None else known.labels.tolist()
            if all(map(self._is_about, rows, labels, known.digests, conversions(known))):
                return
        raise InputError(f"{self.path} is about other images or labels; {_CURE}")

    def _is_about(self, row: Certificate, label: int | None, image: bytes, how: Conversion) -> bool:
        now = row.carried(how, float(self.run.norm)) if isinstance(self.run, Run) else row
        return (
            (row.label, row.image) == (label, image.hex())
            and row.model_input_radius == now.model_input_radius
            and math.isclose(row.radius, now.radius)
        )

    def canary_images(self) -> Indices:
        return np.array(self.run.canaries.images if isinstance(self.run, Run) else (), np.int64)

    def graph(self, model: Classifier, shape: Shape) -> bytes | None:
        """The graph that was made from this very model, and that the rows are about."""
        about = self.run.classifier
        if isinstance(self.run, RunOfVersion1):
            traced = model.runtime.module is not None and about.runtime.startswith("ONNX")
            return migration.traced_graph(model, shape) if traced else None
        same = about.exported_from is not None and about.exported_from == model.runtime.sha256
        beside = self.path.with_name(Path(self.run.artefact or "none").name)
        return read_graph_with(beside, about.sha256) if same else None

    def file_for(
        self, run: Run, smoothed: Smoothed, images: Images, seeded: bool
    ) -> CertificateFile:
        """Refuses a file of any other run. `images` are all the data's, rounded to 8 bits."""
        earlier, rows = self.run, self.rows
        before = (
            migration.upgraded_run(earlier, run) if isinstance(earlier, RunOfVersion1) else earlier
        )
        other = before.difference_from(run) or ("seed" if seeded and before.id != run.id else None)
        if isinstance(earlier, RunOfVersion1):
            same = other is None and migration.is_same_model(earlier, rows, smoothed, images)
        else:
            same = other is None and smoothed.answers_like(earlier.canaries)
        if not same:
            refusal = InputError if other else _AnswersChanged
            raise refusal(f"{self.path} is from a run with another {other or 'model'}; {_CURE}")
        if run.classifier.sha256 is None and run.classifier.name is None:
            raise InputError(
                f"certmark cannot tell whether {self.path} is about this function; choose another "
                "out, or give the function a name with load_model(function, name=...)"
            )
        if isinstance(earlier, RunOfVersion1):
            rows = migration.upgraded_rows(self.path, earlier, rows, smoothed, images)
        if done := sum(row.finished for row in rows):
            log.info("Resuming: %s already holds %d images", self.path, done)
        return CertificateFile(self.path, before, {row.index: row for row in rows})


_CURE = "choose another --out, or give --overwrite"


@contextmanager
def keeping_votes(client: Client, path: Path | None, earlier: Earlier | None) -> Iterator[None]:
    """Paid votes, and the count of all attempts' queries, outlast a broken run in OUT.votes."""
    if path is None or not client.pays:
        yield
        return
    votes, sent = path.with_name(f"{path.name}.votes"), 0
    if earlier is not None:
        sent = earlier.run.queries if isinstance(earlier.run, Run) else migration.queries_sent(path)
    of_version_1 = votes.is_file() and votes.read_bytes()[68:72] == b"cmkv"
    if of_version_1 or (earlier is None and path.exists()):  # or it is being overwritten
        votes.unlink(missing_ok=True)
    with client.keeping(votes, scores=False) as ledger:
        ledger.charge(max(0, sent - ledger.follow("votes")))
        client.follow("votes")
        if earlier is None:
            ledger.drop_answers()
        try:
            yield
        except (ModelChanged, _AnswersChanged):
            ledger.drop_answers()
            raise
    for done in votes, path.with_name(f"{path.name}.queries"):
        with suppress(OSError):
            done.unlink()
