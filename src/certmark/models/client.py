"""The one way to ask a model. A job has its own client, which holds all that changes as it asks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from certmark.data.images import Batch, Images, Indices, image_digest, shape_text
from certmark.errors import BudgetSpent, InputError, RunError
from certmark.files import has_content
from certmark.models.accuracy import accuracy, check_numbering, near_chance
from certmark.models.answers import REFUSED, Answers, Reading
from certmark.models.canaries import LOOSE, Expectation
from certmark.models.classifier import Classifier
from certmark.models.decoding import Decoder
from certmark.models.ledger import WITNESSES, Ledger, Stored, open_ledger
from certmark.models.meter import Meter
from certmark.models.outputs import Values
from certmark.models.runtimes import ModelFailure
from certmark.progress import log, progress

_MOST_TELLING = 64

Keep = Callable[[slice, Answers], None]


class Client:
    """Images in, classes and logits out, within a budget and never paying twice.

    `queries` is the budget, or another client's meter to share it. A `lenient` client is for a
    suspect: an image that it refuses gets the label `REFUSED`, where any other client stops.
    """

    def __init__(
        self, model: Classifier, queries: int | Meter | None = None, *, lenient: bool = False
    ) -> None:
        self._model, self._lenient, self.runtime = model, lenient, model.runtime
        self.meter = queries if isinstance(queries, Meter) else Meter(queries)
        self.decoder = Decoder(model.spec, model.reading, lenient=lenient)
        self.ledger: Ledger | None = None
        self.reused = 0
        """Answers that came from the ledger."""
        self.unchecked = False
        """Whether the model may have changed since it gave the ledger's answers."""
        self._keeps_scores, self._latest = True, deque[Batch](maxlen=WITNESSES)

    @property
    def model(self) -> Classifier:
        """With all that its answers have shown of it so far."""
        decoder, spec = self.decoder, self._model.spec
        if decoder.names != spec.class_names and not decoder.learnt:
            spec = spec.updated({"class_names": decoder.names})
        return replace(self._model, spec=spec, reading=decoder.reading)

    @property
    def queries(self) -> int:
        return self.meter.sent

    @property
    def pays(self) -> bool:
        return self.runtime.address is not None or self.meter.budget is not None

    def query(self, images: Batch) -> Answers:
        """From the ledger where it has the answers, and from the model where not."""
        if (ledger := self.ledger) is None:
            return self.fresh(images)
        digests = [image_digest(image) for image in images]
        places = {each: place for place, each in enumerate(digests)}
        new = [each for each in places if not self._is_known(each)]
        self.reused += len(digests) - len(new)

        def keep(rows: slice, answers: Answers) -> None:
            if self._keeps_scores:
                ledger.keep(new[rows], answers, self._settled())
                ledger.consider_witnesses(asked[rows], answers)
                self._latest.extend(asked[rows][-1:].copy())
            else:
                ledger.keep(new[rows], replace(answers, logits=None), None)

        if new:
            self.check_ledger()
            if len(new) > self.meter.left:
                raise BudgetSpent(self.meter.budget)
            self.fresh(asked := images[[places[each] for each in new]], keep)
        return self._stored(digests)

    def fresh(self, images: Batch, keep: Keep | None = None, *, whole: bool = False) -> Answers:
        """From the model. `keep` is given each answer as soon as it can be read.

        If the model is free to ask, `whole` gives it the images as one batch, however large.
        """
        decoder, inputs = self.decoder, self._model.spec.prepare(images)
        parts: dict[int, Answers] = {}
        unread: list[tuple[slice, Values]] = []

        def take(rows: slice, answers: Answers) -> None:
            parts[rows.start] = answers
            if keep is not None:
                keep(rows, answers)

        def arrived(rows: slice, outputs: Any) -> None:
            values = self._values(outputs, inputs[rows])
            if decoder.reading is None:  # one part is too little to settle how outputs are read
                unread.append((rows, values))
            else:
                take(rows, decoder.answers([values]))

        def refused(row: int) -> None:
            take(slice(row, row + 1), Answers(np.array([REFUSED]), None))

        try:
            if whole and not self.pays:
                arrived(slice(0, len(inputs)), self._run(inputs))
            else:
                self.runtime.ask(inputs, self.meter, arrived, refused if self._lenient else None)
        except ModelFailure as failure:
            if decoder.reading is not None or unread:
                raise RunError(f"the model failed: {failure}") from failure.__cause__
            shape = shape_text(images.shape[1:])
            raise InputError(
                f"the model failed on its first images, of shape {shape}: {failure}"
            ) from failure.__cause__
        finally:
            if unread:
                answers, start = decoder.answers([values for _, values in unread]), 0
                for rows, values in unread:
                    take(rows, answers[start : (start := start + len(values))])
        return Answers.join(parts[start] for start in sorted(parts))

    def votes(self, images: Batch) -> Indices:
        """The labels from one call of a model that is free to ask. Threads may share it."""
        inputs = self._model.spec.prepare(images)
        return self.decoder.labels(self._values(self._run(inputs), inputs))

    def stream(self, images: Images) -> Iterator[Answers]:
        with progress("Querying", len(images)) as advance:
            for block in images.blocks():
                yield self.query(block)
                advance(len(block))

    def answers(self, images: Images) -> Answers:
        return Answers.join(self.stream(images))

    def labels(self, images: Images) -> Indices:
        """The model's classes for the images. Refuses data whose labels cannot be the model's."""
        self.expect(images)
        blocks: list[Indices] = []
        for answers in self.stream(images):
            if not blocks:  # before the rest is paid for
                self.check_labels(images)
            blocks.append(answers.labels)
        self.check_labels(images, predictions := np.concatenate(blocks))
        return predictions

    def sound_accuracy(self, images: Images, job: str) -> float:
        """The accuracy of a model that a job is about to build on. Near chance, the job stops."""
        labels, predictions = images.required_labels(job), self.labels(images)
        if complaint := near_chance(predictions, labels, self.model.classes):
            raise InputError(complaint)
        return accuracy(predictions, labels)

    def expect(self, images: Images) -> None:
        """A model that answers by name, and has no list of its classes, may use the data's."""
        self.decoder.expected = self.decoder.expected or images.class_names

    def check_labels(self, images: Images, predictions: Indices | None = None) -> None:
        model = self.model
        check_numbering(images, model.classes, model.spec.class_names, predictions)
        self.decoder.require_distinct_names(images)

    @contextmanager
    def keeping(
        self, path: Path | None, *, scores: bool = True, apart: str = ""
    ) -> Iterator[Ledger]:
        """Keep the answers in a ledger. Without `scores`, the caller checks the model itself.
        Answers that are kept `apart` under a name share no images with any others."""
        is_new, identity = path is not None and not has_content(path), self._model.identity
        identity = identity and identity + apart
        with open_ledger(path, identity if scores else identity or "unknown") as ledger:
            if scores and ledger.settled is not None:
                self._recall(dict(ledger.settled))
                self.unchecked = self.runtime.sha256 is None
            elif scores and ledger.has_other_boxes:
                log.warning("The ledger's answers are for another model or options, and not used.")
            self.ledger, self._keeps_scores = ledger, scores
            try:
                yield ledger
            except InputError:
                # It never worked at all. A named function or a server may still have charged.
                may_charge = identity is not None and self.runtime.sha256 is None
                if path and is_new and not (self.decoder.reading or (may_charge and self.queries)):
                    path.unlink(missing_ok=True)
                raise
            finally:
                self.ledger = self.meter.record = None

    def follow(self, *plan: object) -> None:
        """From now on the budget also covers what earlier runs sent for this plan."""
        assert self.ledger is not None
        self.meter.earlier = self.ledger.follow(*plan) - self.meter.sent
        self.meter.record = self.ledger.charge

    def knows(self, images: Batch) -> bool:
        return all(self._is_known(image_digest(image)) for image in images)

    def check_ledger(self, telling: Iterable[Batch] = ()) -> None:
        """Refuse to add to the answers of another model that went by this name.

        Two good models agree on most images, so some old ones of the `telling` are sent again too.
        """
        if not self.unchecked or self.ledger is None:
            return
        witnesses = set(map(image_digest, self.ledger.witnesses))
        named = ((image_digest(image), image) for block in telling for image in block)
        known = (image for name, image in named if name not in witnesses and self._is_known(name))
        if not self._answers_as_before(self.ledger.witnesses, list(islice(known, _MOST_TELLING))):
            raise InputError(
                f"the black box no longer answers as it did when {self.ledger.path} was filled; "
                "give another --ledger, or delete that one (nothing was removed from it)"
            )
        self.unchecked = False

    def confirm(self) -> None:
        """Check that the newest answers came from the same model. If not, they are dropped."""
        ledger = self.ledger
        if ledger is None or self.runtime.sha256 is not None or not ledger.unconfirmed:
            return
        # Any room is for recent images, in case the model changed and changed back.
        if not self._answers_as_before(
            [*ledger.witnesses, *self._latest, *ledger.witnesses][:WITNESSES]
        ):
            dropped = ledger.unconfirmed
            ledger.drop_unconfirmed()
            raise RunError(
                f"the black box changed during the run, so its last {dropped:,} answers were "
                "dropped; run again once it is steady"
            )
        ledger.confirm()

    def _answers_as_before(self, *groups: Sequence[Batch]) -> bool:
        if (cost := sum(map(len, groups))) > self.meter.left:
            raise BudgetSpent(self.meter.budget, f"the {cost} that check the ledger's answers")
        for group in filter(None, groups):
            now = self.fresh(np.stack(group))
            before = self._stored([*map(image_digest, group)])
            both = np.flatnonzero((before.labels != REFUSED) & (now.labels != REFUSED))
            tolerance = max(LOOSE, self.runtime.tolerance)
            if len(both) and not Expectation(before[both], tolerance).met_by(now[both]):
                return False
        return True

    def _run(self, inputs: Batch) -> Any:
        if isinstance(outputs := self.runtime.attempt(inputs), ModelFailure):
            raise RunError(f"the model failed: {outputs}") from outputs.__cause__
        return outputs

    def _values(self, outputs: Any, inputs: Batch) -> Values:
        layers = self.runtime.layers_behind
        return self.decoder.values(outputs, len(inputs), lambda: layers(inputs[:2]))

    def _is_known(self, image: bytes) -> bool:
        found = self.ledger and self.ledger.find(image)
        return bool(found and (self._lenient or found[0] != REFUSED))

    def _stored(self, digests: list[bytes]) -> Answers:
        assert self.ledger is not None
        rows: list[Stored] = [self.ledger.find(each) or (REFUSED, None) for each in digests]
        labels, reading = np.array([label for label, _ in rows]), self.decoder.reading
        if not (self._keeps_scores and reading and reading.classes):
            return Answers(labels, None)
        # An answer has no columns for the classes that were first named after it.
        table = np.full((len(rows), reading.classes), reading.absent, np.float32)
        for row, (_, logits) in zip(table, rows, strict=True):
            row[: len(logits or b"") // row.itemsize] = np.frombuffer(logits or b"", "<f4")
        return Answers(labels, table, reading.absent)

    def _settled(self) -> dict[str, Any] | None:
        if (decoder := self.decoder).reading is None:
            return None
        settled = asdict(decoder.reading) | {"names": decoder.names if decoder.by_name else None}
        del settled["chosen"]
        return settled | {"learnt": True} if decoder.learnt else settled

    def _recall(self, settled: dict[str, Any]) -> None:
        decoder, names = self.decoder, settled.pop("names", None)
        if settled.pop("learnt", False):
            if decoder.names is not None or not decoder.learns_names:
                raise InputError(
                    "the ledger's answers were bought without a list of classes; "
                    "give a new --ledger, or leave out --classes"
                )
            decoder.names, decoder.learnt = tuple(names), True
        if names is not None and tuple(names) != (decoder.names or decoder.expected):
            raise InputError(
                "the ledger's answers follow another list of classes; give a new --ledger, "
                f"or --classes in the order {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
            )
        decoder.reading, decoder.by_name = Reading(**settled), names is not None
        decoder.names = tuple(names) if names else decoder.names


def settled(model: Classifier, images: Batch) -> Classifier:
    """`model`, knowing how its outputs are read. It is asked about `images` only if it does not."""
    if model.reading is not None:
        return model
    client = Client(model)
    client.fresh(images)
    return client.model


def sharing_budget(models: Sequence[Classifier], queries: int | None) -> list[Client]:
    """A client for each. Those of URLs, or else the first, share one budget."""
    meter, remote = Meter(queries), [each.runtime.address is not None for each in models]
    paid = remote if any(remote) else [place == 0 for place in range(len(models))]
    return [Client(each, meter if pays else None) for each, pays in zip(models, paid, strict=True)]
