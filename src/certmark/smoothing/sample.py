"""The images that a run of `certify` or `predict` is about."""

from dataclasses import dataclass

import numpy as np

from certmark.data.images import Images, Indices
from certmark.data.loading import FOR_TESTING
from certmark.data.pictures import conversions, unrounded
from certmark.data.sampling import limited, sample_order
from certmark.errors import InputError
from certmark.models.client import Client
from certmark.noise import GridSampler, Sampler
from certmark.settings.smoothing import PredictSettings


@dataclass(frozen=True)
class Sample:
    rounded: Images
    """The whole split, as other jobs read it."""
    exact: Images
    """The same as the noise takes it: if it can, without rounding after a resize."""
    images: Images
    """Those of `exact` that `--limit` takes."""
    places: Indices

    @staticmethod
    def open(client: Client, sampler: Sampler, settings: PredictSettings) -> "Sample":
        rounded = client.model.open_data(settings.data).load(settings.split, FOR_TESTING)
        client.expect(rounded)
        exact = unrounded(rounded) if isinstance(sampler, GridSampler) else rounded
        images, places = limited(exact, settings.limit)
        if exact is rounded and any(each.needed(1, 1) == np.inf for each in conversions(images)):
            raise InputError(
                "splitting noise gives no radius for floats that are resized; round them to "
                "multiples of 1/255, or use uniform noise"
            )
        return Sample(rounded, exact, images, places)

    def first_in_sample(self, count: int) -> Indices:
        return np.sort(sample_order(self.exact)[: min(count, len(self.images))])

    def clean_labels(self, client: Client) -> Indices:
        client.check_labels(self.rounded)
        return client.labels(self.images)
