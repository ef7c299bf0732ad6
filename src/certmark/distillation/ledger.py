"""Every answer that was paid for, on disk, so that it is never paid for twice."""

import io
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certmark.data.images import Batch, Shape, image_digest, to_batch
from certmark.errors import BudgetSpent, InputError, reading, require_known_version
from certmark.models.answers import Answers, Reading
from certmark.models.classifier import Classifier, Keep
from certmark.progress import log
from certmark.randomness import digest, new_secret

_WITNESSES = 16
"""Old queries that are sent again before more are bought from a black box that has no hash."""

_TELLING = 64
_SMALL_REQUEST = 32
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
    """Answers are filed under the black box that gave them, and under the image's content.

    A *plan* is one way of choosing images. Its budget covers all the runs that work on it.
    """

    def __init__(self, database: sqlite3.Connection, box: Classifier, path: Path | None) -> None:
        self._database, self._box, self._path = database, box, path
        identity = box.identity or "unknown"
        self._write(
            "INSERT OR IGNORE INTO boxes (identity, secret) VALUES (?, ?)",
            identity,
            new_secret("ledger", None),
        )
        self._id, secret, known = self._row(
            "SELECT id, secret, reading FROM boxes WHERE identity = ?", identity
        )
        self.secret: bytes = secret
        """Decides which images are asked about, so that a second run asks about the same ones."""
        self.reused = self._plan = self.budget = 0
        self.reserve = 0
        """Queries of the budget that may not be spent yet."""
        self.unchecked = known is not None and box.backend.sha256 is None
        """Whether the black box may have changed since it gave the answers here."""
        query = "SELECT shape, pixels FROM witnesses WHERE box = ? ORDER BY rowid"
        rows = database.execute(query, (self._id,)).fetchall()
        self._witnesses = [_unpack(pixels, "<f4", json.loads(shape)) for shape, pixels in rows]
        self._witnessed = {self._find(image_digest(image))[0] for image in self._witnesses}
        if known is not None:
            self._recall(json.loads(known))
        elif self._row("SELECT 1 FROM answers WHERE box != ?", self._id):
            log.warning("The ledger's answers are for another model or options, and are not used.")

    def _recall(self, settled: dict[str, Any]) -> None:
        names, given = settled.pop("names", None), self._box.spec.class_names
        if settled.pop("learnt", False):
            if given is not None or not self._box.learn_names:
                raise InputError(
                    "the ledger's answers were bought without a list of classes; "
                    "give a new --ledger, or leave out --classes"
                )
            given = self._box.names_seen = tuple(names)
        if names is not None and tuple(names) != given:
            raise InputError(
                "the ledger's answers follow another list of classes; give a new --ledger, "
                f"or --classes in the order {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
            )
        self._box.reading, self._box.answers_by_name = Reading(**settled), names is not None

    def follow(self, budget: int, *plan: object) -> None:
        """From now on, charge the plan that these values name."""
        name = self._id, digest(*map(repr, plan))
        self._write("INSERT OR IGNORE INTO plans VALUES (NULL, ?, ?, 0, 0, NULL)", *name)
        (self._plan,) = self._row("SELECT id FROM plans WHERE box = ? AND name = ?", *name)
        self.budget = budget

    @property
    def left(self) -> int:
        return int(self.budget - self._row("SELECT sent FROM plans WHERE id = ?", self._plan)[0])

    @property
    def wasted(self) -> int:
        """Queries that added no answer: checks, and any that a crash left unanswered."""
        return int(self._row("SELECT sent - kept FROM plans WHERE id = ?", self._plan)[0])

    @property
    def cost_of_check(self) -> int:
        return len(self._witnesses) * self.unchecked

    def knows(self, images: Batch) -> bool:
        return all(self._find(image_digest(image)) for image in images)

    def ask(self, images: Batch) -> Answers:
        """The answers, from the ledger where it has them and from the black box where not."""
        digests = [image_digest(image) for image in images]
        found = {each: self._find(each) for each in digests}
        new = [each for each, answer in found.items() if answer is None]
        self.reused += len(digests) - len(new)
        if new:
            self.check()
            self._buy(new, images[[digests.index(each) for each in new]])
        return self._as_answers([found[each] or self._find(each) for each in digests])

    def check(self, telling: Iterable[Batch] = ()) -> None:
        """Refuse to mix the answers of two models that go by one name.

        Two good models agree on most images, so some old ones of the `telling` are sent again too.
        """
        if not self.unchecked:
            return
        witnesses = set(map(image_digest, self._witnesses))
        named = ((image_digest(image), image) for block in telling for image in block)
        known = (image for name, image in named if name not in witnesses and self._find(name))
        groups = self._witnesses, list(islice(known, _TELLING))
        if (cost := sum(map(len, groups))) > self.left - self.reserve:
            raise BudgetSpent(self.budget, f"the {cost} that check the ledger's answers")
        for group in filter(None, groups):
            now = self._send(np.stack(group))
            if not _alike(self._as_answers([self._find(image_digest(e)) for e in group]), now):
                raise InputError(
                    f"the black box no longer answers as it did when {self._path} was filled; "
                    "give another --ledger, or delete that one (nothing was removed from it)"
                )
        self.unchecked = False

    def made_images(self, shape: Shape, start: int, most: int) -> NDArray[np.uint8]:
        """Images that this plan made earlier. They are saved before they are asked about."""
        query = "SELECT pixels FROM made WHERE plan = ? AND place >= ? ORDER BY place LIMIT ?"
        rows = self._database.execute(query, (self._plan, start, most))
        images = [_unpack(pixels, "u1", shape) for (pixels,) in rows]
        return np.array(images, np.uint8).reshape(-1, *shape)

    def add_made(self, images: NDArray[np.uint8], start: int) -> None:
        """If another run has just made these places, its images stand."""
        rows = (
            (self._plan, place, zlib.compress(image.tobytes(), 1))
            for place, image in enumerate(images, start)
        )
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO made VALUES (?, ?, ?)", rows)

    def ask_made(self, images: NDArray[np.uint8], start: int) -> tuple[NDArray[np.uint8], Answers]:
        """The images that the first run had at these places, as far as they can be paid for, and
        their answers."""
        self.add_made(images, start)
        _, channels, height, width = images.shape
        images = self.made_images((channels, height, width), start, len(images))
        parts = [self.ask(to_batch(images[:_SMALL_REQUEST]))]
        with suppress(BudgetSpent):
            for place in range(_SMALL_REQUEST, len(images), _SMALL_REQUEST):
                parts.append(self.ask(to_batch(images[place : place + _SMALL_REQUEST])))
        answers = Answers.join(parts)
        return images[: len(answers.labels)], answers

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

    def _write(self, statement: str, *values: object) -> int:
        with self._database:
            return self._database.execute(statement, values).rowcount

    def _find(self, image: bytes) -> Any:
        query = "SELECT label, logits FROM answers WHERE box = ? AND image = ?"
        return self._row(query, self._id, image)

    def _as_answers(self, rows: list[tuple[int, bytes | None]]) -> Answers:
        labels, logits = zip(*rows, strict=True)
        reading = self._box.reading
        if logits[0] is None or reading is None or reading.classes is None:
            return Answers(np.array(labels), None)
        # An answer has no columns for the classes that were first named after it.
        table = np.full((len(rows), reading.classes), reading.absent, np.float32)
        for row, stored in zip(table, logits, strict=True):
            row[: len(stored) // row.itemsize] = np.frombuffer(stored, "<f4")
        return Answers(np.array(labels), table, reading.absent)

    def _charge(self, images: int) -> None:
        """Before sending, so that neither a crash nor a second run can hide a query."""
        charge = "UPDATE plans SET sent = sent + ?1 WHERE id = ?2 AND sent + ?1 <= ?3"
        if not self._write(charge, images, self._plan, self.budget - self.reserve):
            raise BudgetSpent(self.budget)

    def _send(self, images: Batch, keep: Keep | None = None) -> Answers:
        if self._box.remote is None:
            self._charge(len(images))
            return self._box.query(images, keep)
        if len(images) > self.left - self.reserve:
            raise BudgetSpent(self.budget)
        self._box.meter.account = self._charge  # for each request, and so for each retry
        try:
            return self._box.query(images, keep)
        finally:
            self._box.meter.account = None

    def _buy(self, digests: list[bytes], images: Batch) -> None:
        self._send(images, lambda rows, answers: self._keep(digests[rows], images[rows], answers))

    def _keep(self, digests: list[bytes], images: Batch, answers: Answers) -> None:
        assert self._box.reading is not None
        logits = [None] * len(images) if answers.logits is None else answers.logits.astype("<f4")
        rows = (
            (self._id, image, int(label), None if row is None else row.tobytes())
            for image, label, row in zip(digests, answers.labels, logits, strict=True)
        )
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)", rows)
            kept = "UPDATE plans SET kept = kept + ? WHERE id = ?"
            database.execute(kept, (len(images), self._plan))
            names = self._box.spec.class_names if self._box.answers_by_name else None
            settled = asdict(self._box.reading) | {"names": names}
            if self._box.names_seen:
                settled |= {"names": self._box.names_seen, "learnt": True}
            update = "UPDATE boxes SET reading = ? WHERE id = ?"
            database.execute(update, (json.dumps(settled), self._id))
            for image, label in zip(images, answers.labels.tolist(), strict=True):
                self._consider_witness(image, label)

    def _consider_witness(self, image: Batch, label: int) -> None:
        """Half the places are kept for new classes, since the first images may all be of one."""
        room = _WITNESSES // (2 if label in self._witnessed else 1)
        if len(self._witnesses) < room and all(
            each.shape == image.shape for each in self._witnesses
        ):
            row = self._id, json.dumps(image.shape), zlib.compress(image.astype("<f4").tobytes())
            self._database.execute("INSERT INTO witnesses VALUES (?, ?, ?)", row)
            self._witnesses.append(image.copy())
            self._witnessed.add(label)


def _unpack(pixels: bytes, dtype: str, shape: Shape) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(pixels), dtype).reshape(shape)


def _alike(before: Answers, now: Answers) -> bool:
    """Up to other hardware's rounding, which can tip one close label."""
    if (before.labels != now.labels).sum() > 1:
        return False
    if before.logits is None or now.logits is None:
        return True
    first, second = (torch.from_numpy(each).softmax(1) for each in (before.logits, now.logits))
    return bool((first - second).abs().max() < 0.02)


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
                ledger = Ledger(database, box, path)
            yield ledger
    except InputError:
        # The model never worked at all. If it is a named function, it may still have charged.
        may_charge = box.identity is not None and box.backend.sha256 is None
        if path is not None and is_new and box.reading is None and not may_charge:
            with suppress(OSError):
                path.unlink()
        raise


def _check_format(database: sqlite3.Connection, path: Path | None) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise InputError(f"{path} is not a certmark query ledger")
    require_known_version(path, database.execute("PRAGMA user_version").fetchone()[0], _VERSION)
