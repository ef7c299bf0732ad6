"""The one store of paid answers, so that none is paid for twice."""

import io
import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Shape
from certmark.errors import InputError, RunError, reading, require_known_version, writing
from certmark.files import has_content, locked
from certmark.lazy import torch
from certmark.models.answers import REFUSED, Answers
from certmark.randomness import digest, new_secret

WITNESSES = 16
"""Old queries that are sent again to check a black box that has no hash."""

Stored = tuple[int, bytes | None]
"""A label, and any logits."""

_APPLICATION = 0x63_6D_6B_6C  # "cmkl"
_VERSION = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE boxes (id INTEGER PRIMARY KEY, identity TEXT UNIQUE, secret BLOB, reading TEXT);
    CREATE TABLE answers (
        box INTEGER, image BLOB, label INTEGER, logits BLOB, PRIMARY KEY (box, image)
    );
    CREATE TABLE witnesses (box INTEGER, shape TEXT, pixels BLOB);
    CREATE TABLE plans (
        id INTEGER PRIMARY KEY, box INTEGER, name BLOB, sent INTEGER, kept INTEGER, state BLOB,
        UNIQUE (box, name)
    );
    CREATE TABLE made (plan INTEGER, place INTEGER, pixels BLOB, PRIMARY KEY (plan, place));
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""


class Ledger:
    """Answers are filed under the black box that gave them, and under the image's hash.

    A *plan* is one way of choosing images. Its count of queries covers all the runs on it.
    """

    def __init__(self, database: sqlite3.Connection, identity: str, path: Path | None) -> None:
        self._database, self.path, self._plan = database, path, 0
        new_box = "INSERT OR IGNORE INTO boxes (identity, secret) VALUES (?, ?)"
        self._write(new_box, identity, new_secret("ledger", None))
        query = "SELECT id, secret, reading FROM boxes WHERE identity = ?"
        self._box, secret, settled = self._row(query, identity)
        self.secret: bytes = secret
        """Decides which images are asked about, so that a second run asks about the same ones."""
        self.settled: dict[str, Any] | None = settled and json.loads(settled)
        """How the outputs were read."""
        query = "SELECT shape, pixels FROM witnesses WHERE box = ? ORDER BY rowid"
        rows = database.execute(query, (self._box,)).fetchall()
        self.witnesses = [_unpack(pixels, "<f4", json.loads(shape)) for shape, pixels in rows]
        self._witnessed: set[int] = set()
        self.confirm()

    @property
    def has_other_boxes(self) -> bool:
        return bool(self._row("SELECT 1 FROM answers WHERE box != ?", self._box))

    def follow(self, *plan: object) -> int:
        """From now on, charge the plan that these values name. Gives what it has sent so far."""
        name = self._box, digest(*map(repr, plan))
        self._write("INSERT OR IGNORE INTO plans VALUES (NULL, ?, ?, 0, 0, NULL)", *name)
        self._plan, sent = self._row("SELECT id, sent FROM plans WHERE box = ? AND name = ?", *name)
        return int(sent)

    def charge(self, images: int) -> None:
        self._write("UPDATE plans SET sent = sent + ? WHERE id = ?", images, self._plan)

    @property
    def wasted(self) -> int:
        """Queries that added no answer: checks, and any that a crash left unanswered."""
        return int(self._row("SELECT sent - kept FROM plans WHERE id = ?", self._plan)[0])

    def find(self, image: bytes) -> Stored | None:
        query = "SELECT label, logits FROM answers WHERE box = ? AND image = ?"
        found: Stored | None = self._row(query, self._box, image)
        return found

    def keep(self, digests: list[bytes], answers: Answers, settled: dict[str, Any] | None) -> None:
        logits = [None] * len(digests) if answers.logits is None else answers.logits.astype("<f4")
        rows = (
            (self._box, image, int(label), None if row is None else row.tobytes())
            for image, label, row in zip(digests, answers.labels, logits, strict=True)
        )
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)", rows)
            kept = "UPDATE plans SET kept = kept + ? WHERE id = ?"
            database.execute(kept, (len(digests), self._plan))
            if settled is not None:
                update = "UPDATE boxes SET reading = ? WHERE id = ?"
                database.execute(update, (json.dumps(settled), self._box))
        self.unconfirmed += len(digests)

    def consider_witnesses(self, images: Batch, answers: Answers) -> None:
        """Half the places are kept for new classes, since the first images may all be of one."""
        for image, label in zip(images, answers.labels.tolist(), strict=True):
            room = WITNESSES // (2 if label in self._witnessed else 1)
            fits = all(each.shape == image.shape for each in self.witnesses[:1])
            if len(self.witnesses) < room and fits and label != REFUSED:
                pixels = zlib.compress(image.astype("<f4").tobytes())
                insert = "INSERT INTO witnesses VALUES (?, ?, ?)"
                self._write(insert, self._box, json.dumps(image.shape), pixels)
                self.witnesses.append(image.copy())
            self._witnessed.add(label)

    def confirm(self) -> None:
        """The answers so far are known to be of one model."""
        self.unconfirmed = 0
        self._confirmed = [
            self._row(f"SELECT coalesce(max(rowid), 0) FROM {table}")[0]
            for table in ("answers", "witnesses")
        ]

    def drop_unconfirmed(self) -> None:
        """Their queries stay charged."""
        with self._database as database:
            for table, last in zip(("answers", "witnesses"), self._confirmed, strict=True):
                database.execute(f"DELETE FROM {table} WHERE rowid > ?", (last,))
            lost = "UPDATE plans SET kept = kept - ? WHERE id = ?"
            database.execute(lost, (self.unconfirmed, self._plan))
        self.unconfirmed = 0

    def drop_answers(self) -> None:
        self._write("DELETE FROM answers WHERE box = ?", self._box)

    def made_images(self, shape: Shape, start: int, most: int) -> NDArray[np.uint8]:
        """Images that this plan made earlier. They are saved before they are asked about."""
        query = "SELECT pixels FROM made WHERE plan = ? AND place >= ? ORDER BY place LIMIT ?"
        rows = self._database.execute(query, (self._plan, start, most))
        images = [_unpack(pixels, "u1", shape) for (pixels,) in rows]
        return np.array(images, np.uint8).reshape(-1, *shape)

    def add_made(self, images: NDArray[np.uint8], start: int) -> None:
        """Where an earlier run made these places, its images stand."""
        rows = (
            (self._plan, place, zlib.compress(image.tobytes(), 1))
            for place, image in enumerate(images, start)
        )
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO made VALUES (?, ?, ?)", rows)

    def load_state(self) -> dict[str, Any] | None:
        """Networks that the plan has trained with its queries."""
        (content,) = self._row("SELECT state FROM plans WHERE id = ?", self._plan)
        if content is None:
            return None
        return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))

    def save_state(self, state: dict[str, Any]) -> None:
        file = io.BytesIO()
        torch.save(state, file)
        self._write("UPDATE plans SET state = ? WHERE id = ?", file.getvalue(), self._plan)

    def _row(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    def _write(self, statement: str, *values: object) -> None:
        with self._database:
            self._database.execute(statement, values)


def _unpack(pixels: bytes, dtype: str, shape: Shape) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(pixels), dtype).reshape(shape)


@contextmanager
def open_ledger(path: Path | None, identity: str | None) -> Iterator[Ledger]:
    """Any other run on it waits until this one ends. With no `path`, it is kept in memory."""
    with ExitStack() as stack:
        if path is not None:
            stack.enter_context(locked(path, wait=True))
        is_new = path is None or not has_content(path)
        if path is not None and is_new:
            with writing(path):
                path.touch(0o600)
        elif not is_new and identity is None:
            raise InputError(
                f"{path} holds paid answers, and certmark cannot tell whether this function gave "
                "them; use another file, or give the function a name with "
                "load_model(function, name=...)"
            )
        try:
            database = stack.enter_context(closing(sqlite3.connect(path or ":memory:")))
            if is_new:
                database.executescript(_SCHEMA)
            with reading(path or Path(), "a query ledger"):
                if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                    raise InputError(f"{path} is not a certmark query ledger")
                version = database.execute("PRAGMA user_version").fetchone()[0]
                require_known_version(path, version, _VERSION)
                ledger = Ledger(database, identity or "unknown", path)
            yield ledger
        except sqlite3.Error as error:
            raise RunError(f"cannot write {path}: {error}") from error
