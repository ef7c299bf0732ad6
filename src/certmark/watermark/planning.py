"""What a test sends beside the key's own probes: fresh images, and decoys."""

import numpy as np

from certmark.data.images import Images, Shape, to_levels
from certmark.data.loading import FOR_TRAINING, DataLike, open_data
from certmark.data.request import Request
from certmark.data.sampling import limited
from certmark.errors import InputError
from certmark.randomness import derive_seed
from certmark.settings.watermark import Querying
from certmark.watermark.key import Arrays, Key
from certmark.watermark.learnt import PROBES, Learnt
from certmark.watermark.parts import framing_of, require_public, single_probes
from certmark.watermark.patterns import Patterns
from certmark.watermark.public_looks import PatternTest
from certmark.watermark.scheme import Plan
from certmark.watermark.suspect import Levels, Suspect

_TELLING = 96


def plan_of(settings: Querying, key: Key, suspect: Suspect, test: str) -> Plan:
    """The `suspect` is given any decoys, and the plan what is left of the budget."""
    images = None
    if settings.images is not None:
        images = _fresh(settings.images, key.arrays, suspect)
    if settings.decoys is not None:
        suspect.require_private()
        per_probe = suspect.decoys_per_probe = settings.decoys_per_probe
        suspect.decoys = _decoys(settings.decoys, key, per_probe, test)
    return Plan(probes=suspect.room, images=images, check=settings.check)


def telling_probes(arrays: Arrays, private: bool = True, check: int = 1) -> list[Levels]:
    """Those on which two copies differ most."""
    patterns = Patterns.of(arrays)
    public = [PatternTest(patterns, Plan(check=check)).probes(0, _TELLING)] if patterns else []
    return single_probes(arrays) * private + public


def _opened(data: DataLike, shape: Shape, arrays: Arrays) -> Images:
    """Framed as the owner's were, or those would not be recognised."""
    request = Request(shape, resize=True, labels=False, framing=framing_of(arrays))
    return open_data(data, request).load(None, FOR_TRAINING)


def _fresh(data: DataLike, arrays: Arrays, suspect: Suspect) -> Images:
    if (learnt := Learnt.of(arrays)) is None:
        raise InputError("the key has no learnt coins, so it has no use for --images")
    images = limited(_opened(data, learnt.shape, arrays), PROBES)[0].cached()
    if not suspect.may_see_private:
        require_public(images, learnt.private, "--images", "give others, or --send-private")
    return images


def _decoys(data: DataLike, key: Key, per_probe: int, test: str) -> Images:
    if not (probes := telling_probes(key.arrays)):
        raise InputError(f"the scheme {key.scheme} cannot use decoys")
    _, channels, height, width = probes[0].shape
    images = _opened(data, (channels, height, width), key.arrays)
    # The owner's training images are the natural decoys, and the reserve is among them.
    own = {image.tobytes() for each in key.arrays.values() if each.ndim == 4 for image in each}
    # A rerun sends the same ones: new company could change an answer, or single the probes out.
    order = np.random.default_rng(derive_seed(key.commitment, test)).permutation(len(images))
    images = images.subset(order[: (per_probe + 1) * (len(own) + 2 * PROBES)])
    other = [image.tobytes() not in own for block in images.blocks() for image in to_levels(block)]
    return images.subset(np.flatnonzero(other))
