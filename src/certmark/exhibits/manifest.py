"""What an examiner signs. Whoever checks it does not trust the examiner's file to be sound."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import AfterValidator, AwareDatetime, Field, FiniteFloat, model_validator

from certmark.claim.record import Claim, Hash
from certmark.data.images import Images
from certmark.data.labels import MOST_CLASSES
from certmark.errors import InputError, RunError
from certmark.models.answers import REFUSED, Answers
from certmark.models.classifier import Classifier
from certmark.models.spec import Record
from certmark.models.weight_tensors import all_tensors
from certmark.randomness import digest
from certmark.rendering.provenance import as_line
from certmark.watermark.key import MOST_SLOTS, Key
from certmark.watermark.transcript import Turn

FORMAT, VERSION = "certmark-exhibit", 1

Line = Annotated[str, AfterValidator(as_line)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Classes = Annotated[int, Field(ge=0, le=MOST_CLASSES)]


class Conditions(Record):
    """What the test depends on, beside the key and the answers."""

    holders: tuple[Annotated[int, Field(ge=1, lt=MOST_SLOTS)], ...]
    """The recipients' slots. A key gains more later, and their names are no judge's business."""
    room: Count | None
    """The probes that `--queries` had room for, beside the decoys."""
    check: Annotated[Count, Field(ge=1)]
    stop_early: bool
    reserve: bool
    labels_only: bool
    send_private: bool
    mapping: tuple[Classes | None, ...] | None
    earlier_tests: tuple[Count, Count]
    """Of the URL with no match: all of them, and those that p allows for."""
    reads_weights: bool
    weights: Hash | None
    """Of the suspect's, if the test or its scheme read them."""
    images: Hash | None
    """Of `--images`."""
    address: Line | None
    obstacle: Line | None
    """Why the suspect could not be run."""
    reused: Count
    adapted: dict[Line, int | Line | tuple[FiniteFloat, ...]]
    untried: bool


class Heading(Record):
    """Of a turn, whose arrays are in the transcript's file."""

    time: AwareDatetime
    classes: Classes | None
    names: Classes
    absent: FiniteFloat | None
    error: Line | None
    ends_test: bool


class Manifest(Record):
    format: Literal["certmark-exhibit"] = "certmark-exhibit"
    version: Literal[1] = 1
    owner: Line
    examiner: Line
    case: Line
    signer: Hash
    """The public key, for a reader. A check takes its own from `--signer`."""
    claim: Claim | None
    conditions: Conditions
    class_names: tuple[str, ...]
    turns: tuple[Heading, ...]
    sha256: dict[str, Hash]
    """Of each of the other parts."""

    @model_validator(mode="after")
    def _could_have_been_run(self) -> Self:
        given = self.conditions
        if given.reads_weights and given.weights is None:
            raise ValueError("it does not say which weights were read")
        if self.claim and (
            given.labels_only != self.claim.terms.labels_only
            or given.mapping is not None
            or given.stop_early
            or given.reserve
        ):
            raise ValueError("its options are not those of its claim's test")
        return self


def images_hash(images: Images, key: Key) -> str:
    """With the key's secret, so that no other reader can confirm a guess at them."""
    return digest("exhibit's images", key.secret, images.fingerprint).hex()


def weights_hash(model: Classifier, *, white_box: bool) -> str:
    """Unlike a module's own hash, it outlasts an upgrade of PyTorch."""
    tensors, module = all_tensors(model), model.runtime.module
    # What a module does not save may be a cache, which its first answers fill.
    saved = tensors.keys() & module.state_dict().keys() if module is not None else ()
    arrays = (tensors[name] for name in saved or tensors)
    hashes = sorted(digest(str(each.shape), each.dtype.name, each.tobytes()) for each in arrays)
    return digest(white_box and module is not None, *hashes).hex()


def store_turns(turns: Sequence[Turn]) -> tuple[tuple[Heading, ...], bytes]:
    headings, arrays = [], dict[str, NDArray[Any]]()
    for at, turn in enumerate(turns):
        arrays[f"{at}.checksums"] = turn.checksums
        if answers := turn.answers:
            arrays[f"{at}.labels"] = np.ascontiguousarray(answers.labels, np.int64)
        if answers and answers.logits is not None:
            arrays[f"{at}.logits"] = np.ascontiguousarray(answers.logits, np.float32)
        heading = Heading(
            time=turn.time.replace(microsecond=0),
            classes=turn.classes,
            names=turn.names,
            absent=answers.absent if answers else None,
            error=None if turn.error is None else str(turn.error),
            ends_test=isinstance(turn.error, InputError),
        )
        headings.append(heading)
    return tuple(headings), safetensors.numpy.save(arrays)


def load_turns(manifest: Manifest, content: bytes) -> Iterator[Turn]:
    """Raises if they are not as a test gives them."""
    arrays = safetensors.numpy.load(content)
    for at, heading in enumerate(manifest.turns):
        sums, answers, error = _checked(arrays.pop(f"{at}.checksums"), np.float32, 1), None, None
        if heading.error is not None:
            error = (InputError if heading.ends_test else RunError)(heading.error)
        if heading.absent is not None or error is None:
            labels = _checked(arrays.pop(f"{at}.labels"), np.int64, 1)
            if (logits := arrays.pop(f"{at}.logits", None)) is not None:
                logits = _checked(logits, np.float32, 2)
            answers = Answers(labels, logits, heading.absent or 0)
            classes = heading.names or answers.width or MOST_CLASSES
            if not (
                len(sums) == len(labels) == len(labels if logits is None else logits)
                and ((labels >= REFUSED) & (labels < classes)).all()
                and heading.names <= len(manifest.class_names)
                and answers.width <= (heading.classes or 0)
            ):
                raise ValueError(f"the answers of turn {at} do not fit its probes or its classes")
        yield Turn(heading.time, sums, answers, heading.classes, heading.names, error)
    if arrays:
        raise ValueError("the transcript holds more than the turns' answers")


def _checked(array: NDArray[Any], kind: type, dimensions: int) -> NDArray[Any]:
    if not (array.dtype == kind and array.ndim == dimensions and np.isfinite(array).all()):
        raise ValueError("the transcript has an array of the wrong kind")
    return array
