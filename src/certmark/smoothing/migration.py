"""Going on from a certificate file of version 1.

Its secret may have been read, so none of its noise is used again. Its radii were in the pixels of
the model's input, and are carried back to the caller's. It rounded a resized picture to 8 bits,
which can move it further than its radius, so such a row says nothing of the unrounded picture.
"""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from scipy.special import bdtr

from certmark.data.images import Images, Shape
from certmark.data.pictures import conversions, unrounded
from certmark.errors import reading
from certmark.files import write_atomically
from certmark.lazy import torch
from certmark.models.canaries import Expectation, fixed_canaries
from certmark.models.classifier import Classifier
from certmark.models.client import settled
from certmark.models.conversion import example_input, quietly, without_paths
from certmark.noise import GridSampler
from certmark.progress import log
from certmark.randomness import derive_seed, digest, new_secret
from certmark.smoothing.certificates import Certificate, Run, RunOfVersion1, Terms
from certmark.smoothing.smoothed import Smoothed

_FRESH_VOTES = 32
_FALSE_ALARM = 1e-6


def traced_graph(model: Classifier, shape: Shape) -> bytes | None:
    """Version 1 named a module by the hash of this graph, and did not save it."""
    from certmark.models.runtimes.pytorch import ScoresOnly, evaluating

    model, file = settled(model, fixed_canaries(shape)), io.BytesIO()
    assert model.reading is not None
    axes = {"images": {0: "batch"}, "scores": {0: "batch"}}
    with suppress(Exception), quietly(), evaluating(net := ScoresOnly(model.module, model.reading)):
        example = (example_input(model, shape),)
        names = {"input_names": ["images"], "output_names": ["scores"]}
        torch.onnx.export(net, example, file, dynamo=False, dynamic_axes=axes, **names)  # type: ignore[arg-type]
        return without_paths(onnx.load_model_from_string(file.getvalue()))
    return None


def queries_sent(path: Path) -> int:
    """Version 1 kept them in a file of their own, beside votes that new noise cannot use."""
    journal = path.with_name(f"{path.name}.queries")
    if not journal.exists():
        return 0
    with reading(journal, "a count of queries"):
        return int(journal.read_text())


def upgraded_run(old: RunOfVersion1, new: Run) -> Run:
    """The old terms, with what version 1 did not record, or named wrongly, taken from `new`."""
    now, mended = new.classifier, {"exported_from": new.classifier.exported_from}
    if now.sha256 is not None and now.sha256 == old.classifier.sha256:
        mended["precision"] = now.precision
    terms = {name: getattr(old, name) for name in (*Terms.model_fields, "started")}
    terms |= {"classifier": old.classifier.model_copy(update=mended), "version": 2}
    identifier = run_id(bytes.fromhex(old.secret))
    return Run(**terms, id=identifier, earlier_tag=old.tags[0], canaries=new.canaries)


def run_id(secret: bytes) -> str:
    return digest("run", secret)[:8].hex()


def is_same_model(
    old: RunOfVersion1, rows: list[Certificate], smoothed: Smoothed, images: Images
) -> bool:
    """Its canaries may show little, so a model with no hash must also vote as the rows say."""
    client, stored, now = smoothed.client, np.array(old.canary_scores), smoothed.expected.answers
    if client.runtime.sha256 is not None:
        return True
    assert client.model.reading is not None
    if stored.shape[1] == client.model.reading.width:
        expected = Expectation(client.model.reading.answers(stored), client.runtime.tolerance)
        if not expected.met_by(now[: len(stored)]):
            return False
    certified = [row for row in rows if row.prediction is not None]
    if not certified:
        return True
    chosen = [certified[at * len(certified) // _FRESH_VOTES] for at in range(_FRESH_VOTES)]
    clean = images.batch(np.array([row.index for row in chosen]))
    noisy = smoothed.sampler.one_each(clean, derive_seed(new_secret("migration", None)))
    kept = (client.fresh(noisy).labels == [row.prediction for row in chosen]).sum()
    chance = np.mean([row.probability for row in chosen])
    return bool(bdtr(kept, _FRESH_VOTES, chance) > _FALSE_ALARM)


def upgraded_rows(
    path: Path, old: RunOfVersion1, rows: list[Certificate], smoothed: Smoothed, images: Images
) -> list[Certificate]:
    """Those that are about today's classifier. `images` are as version 1 made them.

    The rest all go, whatever they say: to choose among them would give an image two chances.
    """
    images = images.subset(np.array([row.index for row in rows], np.int64))
    exact = unrounded(images) if isinstance(smoothed.sampler, GridSampler) else images
    found = zip(rows, exact.digests, conversions(exact), strict=True)
    kept = [row.carried(how, float(old.norm)) for row, now, how in found if row.image == now.hex()]
    if lost := len(rows) - len(kept):
        copy = path.with_name(f"{path.name}.{old.tags[0]}.old")
        write_atomically(copy, path.read_bytes(), private=True)
        message = "Certifying %d resized pictures again, without rounding; the old rows are in %s."
        log.warning(message, lost, copy)
    return kept
