"""Every answer that was paid for, on disk, so that it is never paid for twice."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from certmark.data.images import Batch, image_digest
from certmark.errors import InputError, reading, require_known_version
from certmark.models.answers import Answers, Reading
from certmark.models.classifier import Classifier
from certmark.randomness import new_secret

_APPLICATION = 0x63_6D_6B_6C  # "cmkl"
_VERSION = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE boxes (
        id INTEGER PRIMARY KEY, identity TEXT UNIQUE, secret BLOB, unanswered INTEGER, reading TEXT
    );
    CREATE TABLE answers (
        box INTEGER, image BLOB, label INTEGER, logits BLOB, PRIMARY KEY (box, image)
    );
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""


class Ledger:
    """Answers are filed under the black box that gave them, and under the image's content."""

    def __init__(self, database: sqlite3.Connection, box: Classifier) -> None:
        self._database, self._box = database, box
        identity = box.identity or "unknown"
        with database:
            database.execute(
                "INSERT OR IGNORE INTO boxes (identity, secret, unanswered) VALUES (?, ?, 0)",
                (identity, new_secret("ledger", None)),
            )
        row = database.execute("SELECT * FROM boxes WHERE identity = ?", (identity,)).fetchone()
        self._id: int = row[0]
        self.secret: bytes = row[2]
        """Decides which images are asked about, so that a second run asks about the same ones."""
        self.unanswered: int = row[3]
        """Queries that earlier runs sent and got no answer to. They may have been charged for."""
        self.reused = 0
        if row[4] is not None:
            box.reading = Reading(**json.loads(row[4]))

    def ask(self, images: Batch) -> Answers:
        """The answers, from the ledger where it has them and from the black box where not."""
        digests = [image_digest(image) for image in images]
        found = {each: self._find(each) for each in digests}
        new = [each for each, answer in found.items() if answer is None]
        self.reused += len(digests) - len(new)
        if new:
            self._buy(new, images[[digests.index(each) for each in new]])
        rows = [found[each] or self._find(each) for each in digests]
        labels, logits = zip(*rows, strict=True)
        if logits[0] is None:
            return Answers(np.array(labels), None)
        return Answers(np.array(labels), np.stack([np.frombuffer(each, "<f4") for each in logits]))

    def _find(self, image: bytes) -> tuple[int, bytes | None] | None:
        query = "SELECT label, logits FROM answers WHERE box = ? AND image = ?"
        return next(self._database.execute(query, (self._id, image)), None)

    def _buy(self, digests: list[bytes], images: Batch) -> None:
        charge = "UPDATE boxes SET unanswered = unanswered + ? WHERE id = ?"
        with self._database:  # before sending, so that a crash cannot hide a query from the budget
            self._database.execute(charge, (len(images), self._id))
        answers = self._box.query(images)
        assert self._box.reading is not None
        with self._database:
            for place, image in enumerate(digests):
                logits = (
                    None
                    if answers.logits is None
                    else answers.logits[place].astype("<f4").tobytes()
                )
                row = self._id, image, int(answers.labels[place]), logits
                self._database.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)", row)
            self._database.execute(charge, (-len(images), self._id))
            reading = json.dumps(asdict(self._box.reading))
            self._database.execute("UPDATE boxes SET reading = ? WHERE id = ?", (reading, self._id))


@contextmanager
def open_ledger(path: Path | None, box: Classifier) -> Iterator[Ledger]:
    """With no `path`, the ledger lasts only as long as the run."""
    is_new = path is None or not path.exists() or path.stat().st_size == 0
    if path is not None and is_new:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    if not is_new and box.identity is None:
        raise InputError(
            f"{path} holds paid answers, and certmark cannot tell whether this function gave them; "
            "use another ledger, or give the function a name with load_model(function, name=...)"
        )
    try:
        with closing(sqlite3.connect(path or ":memory:", timeout=60)) as database:
            if is_new:
                database.executescript(_SCHEMA)
            with reading(path or Path(), "a query ledger"):
                _check_format(database, path)
                ledger = Ledger(database, box)
            yield ledger
    except InputError:
        if path is not None and is_new and box.reading is None:  # the model never worked at all
            with suppress(OSError):
                path.unlink()
        raise


def _check_format(database: sqlite3.Connection, path: Path | None) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise InputError(f"{path} is not a certmark query ledger")
    require_known_version(path, database.execute("PRAGMA user_version").fetchone()[0], _VERSION)
