"""An endpoint's answers for images that have no certificate yet, kept beside the certificates.

A resumed run draws the same noise, and finds the answers here.
"""

import sqlite3
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from certmark.data.images import Batch, Images, Indices, image_digest
from certmark.errors import InputError, reading
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier

_APPLICATION = 0x63_6D_6B_76  # "cmkv"
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE IF NOT EXISTS votes (
        run TEXT, owner INTEGER, image BLOB, label INTEGER, PRIMARY KEY (run, owner, image)
    ) WITHOUT ROWID;
    PRAGMA application_id = {_APPLICATION};
    COMMIT;
"""
_CLEAN = -1  # the owner of answers without noise


class PaidVotes:
    def __init__(self, certificates: Path, run: str) -> None:
        self._path, self._run = certificates.with_name(certificates.name + ".votes"), run
        self._path.touch()
        is_new = self._path.stat().st_size == 0
        with reading(self._path, "paid votes"):
            # After a failure, whichever thread collects this object closes it.
            self._database = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
            self._close = weakref.finalize(self, self._database.close)
            if is_new:
                self._database.executescript(_SCHEMA)
            if self._database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                raise InputError(f"{self._path} is not certmark's; choose another --out")

    def labels(self, model: Classifier, images: Batch, owners: Sequence[int]) -> list[int]:
        """From here where they are known, and else from the model. `owners` are image indices."""
        keys = [(self._run, *key) for key in zip(owners, map(image_digest, images), strict=True)]
        find = "SELECT label FROM votes WHERE run = ? AND owner = ? AND image = ?"
        known = [self._database.execute(find, key).fetchone() for key in keys]
        labels = np.array([row[0] if row else 0 for row in known])
        new = [place for place, row in enumerate(known) if row is None]

        def keep(rows: slice, answers: Answers) -> None:
            votes = zip(new[rows], answers.labels.tolist(), strict=True)
            with self._database:
                self._database.executemany(
                    "INSERT OR IGNORE INTO votes VALUES (?, ?, ?, ?)",
                    ((*keys[place], label) for place, label in votes),
                )

        if new:
            labels[new] = model.query(images[new], keep).labels
        return [*map(int, labels)]

    def clean_labels(self, model: Classifier, images: Images) -> Indices:
        blocks = images.blocks()
        return np.concatenate([self.labels(model, each, [_CLEAN] * len(each)) for each in blocks])

    def forget(self, owner: int) -> None:
        with self._database:
            delete = "DELETE FROM votes WHERE run = ? AND owner = ?"
            self._database.execute(delete, (self._run, owner))

    def discard(self) -> None:
        self._close()
        self._path.unlink(missing_ok=True)
