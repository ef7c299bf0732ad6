"""What every job that learns from a black box checks before it pays for anything."""

from dataclasses import dataclass
from pathlib import Path

from certmark.data.holdout import divide
from certmark.data.images import Images
from certmark.data.loading import FOR_TRAINING, DataLike
from certmark.data.provenance import training_record
from certmark.devices import choose_device
from certmark.distillation.transfer import FEWEST_QUERIES, Order
from certmark.errors import InputError, require_at_least
from certmark.files import PathLike, check_output
from certmark.models.accuracy import check_labels
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.storage import OWN_SUFFIXES

_USUAL_QUERIES = 50_000
_USUAL_PER_IMAGE = 50
_FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Setup:
    order: Order
    out: Path | None
    test: Images | None
    """Labelled images to measure on."""
    record: tuple[str, ...]
    """Of the user's images, by which `certify` can recognise them."""

    @property
    def job(self) -> tuple[object, ...]:
        """What a checkpoint depends on, besides the answers and the course."""
        order = self.order
        return order.box.identity, order.real and order.real.fingerprint, order.shape, order.seed


def set_up(
    model: ModelLike,
    *,
    queries: int | None,
    out: PathLike | None,
    images: DataLike | None,
    data: DataLike | None,
    split: str | None,
    ledger: PathLike | None,
    seed: int | None,
    device: str,
) -> Setup:
    require_at_least("--queries", queries, FEWEST_QUERIES)
    box = as_classifier(model, device)
    path = None if out is None else check_output(out, suffixes=OWN_SUFFIXES, inputs=box.files)
    ledger = ledger or (path and path.with_name(path.name + ".ledger"))
    ledger_path = check_output(ledger, inputs=[path, *box.files]) if ledger else None
    real, test, record = _open_images(box, images, data, split)
    shape = real.shape if real else box.spec.input_shape
    if shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --images")
    usual = _USUAL_QUERIES
    if real:
        usual = max(len(real), min(usual, _USUAL_PER_IMAGE * len(real)))
    order = Order(box, real, shape, queries or usual, ledger_path, seed, choose_device(device))
    return Setup(order, path, test, record)


def _open_images(
    box: Classifier, images: DataLike | None, data: DataLike | None, split: str | None
) -> tuple[Images | None, Images | None, tuple[str, ...]]:
    """The images to ask about, labelled ones to measure on, and the record of the former."""
    real = whole = test = None
    if data is not None:
        division = divide(box.open_data(data), split if images is None else None)
        real, whole = division.train, division.whole
        check_labels(box, whole)
        check_labels(box, division.held_out)
        test = division.held_out if division.held_out.labels is not None else None
    if images is not None:
        real = whole = box.open_data(images, labels=False).load(split, FOR_TRAINING).cached()
    if real is None or whole is None:
        return None, None, ()
    real = real.distinct()  # or a held-out image could have a twin that is trained on
    if len(real) < _FEWEST_IMAGES:
        raise InputError(
            f"too little data: {real.name} has {len(real)} different images to ask about; "
            f"give at least {_FEWEST_IMAGES}, or none to use procedural ones"
        )
    if test and test.shape != real.shape:
        raise InputError(f"{test.name} and {real.name} differ in shape")
    # Read now, so that a damaged picture is found before anything is paid for.
    return real, (test and test.cached().distinct(besides=real)) or None, training_record(whole)
