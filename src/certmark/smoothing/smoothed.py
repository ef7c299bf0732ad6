"""The smoothed classifier that `certify` proves things about, and `predict` and `serve` run."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from certmark.data.images import Images, Indices, Shape
from certmark.errors import InputError, RunError
from certmark.models.canaries import (
    Expectation,
    fixed_canaries,
    half_precision_in,
    telling_canaries,
)
from certmark.models.client import Client
from certmark.models.conversion import read_graph_with, save_graph
from certmark.models.loading import as_classifier
from certmark.models.runtimes.denoised import for_noise
from certmark.noise import Sampler, SplitSampler, sampler_for
from certmark.process_group import ALONE, ProcessGroup
from certmark.settings.smoothing import CertifySettings, ServeSettings, Smoothing
from certmark.smoothing.certificates import Canaries
from certmark.smoothing.counters import VoteCounter, counter_for, votes_at_once
from certmark.smoothing.description import Description, describe
from certmark.smoothing.engine import Job, Standing, sample_all
from certmark.smoothing.forms import BaseClient, Form, in_precision
from certmark.stats.stopping import Verdict

TELLING = 16
"""Canaries that are made from the job's own images. After each verdict they are sent again: half
of them if the model gives scores, which show more than labels do."""

_FIXED = 24
_SECONDS_UNCHECKED = 10  # where queries are free


class ModelChanged(RunError):
    """Its answers to the canaries did, so some of the latest votes are another model's."""


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def set_up(settings: Smoothing, queries: int | None) -> tuple[BaseClient, Sampler]:
    """The base classifier and the noise that the settings name. Nothing is asked yet."""
    model = as_classifier(settings.model, settings.device, base=settings.base)
    if (noise := model.noise_or_own(settings.noise)) is None:
        raise InputError(
            "the model was not made by `harden`, so it names no noise; give --noise gaussian:SIGMA"
        )
    model = for_noise(model, noise, settings.precision)
    denoises = model.runtime.front and model.runtime.front.diffusion  # which took the precision
    certifies = isinstance(settings, CertifySettings | ServeSettings)
    form = Form(None if denoises else settings.precision, certifies=certifies, given=model)
    runtime = (model := in_precision(model, form.precision, noise)).runtime
    is_local = runtime.graph is not None or runtime.module is not None
    if settings.device.startswith("cuda") and is_local and not runtime.on_gpu:
        raise InputError(
            f"--device {settings.device}: graphs and int8 models run only on the CPU; leave out "
            "--device, or give the float model as file.py:factory, timm:NAME or hf:NAME, with "
            "a hardened file as its --weights"
        )
    return BaseClient(model, queries, form), sampler_for(noise)


def queries_for_checks(client: Client, dimension: int, images: int) -> int:
    """The most canaries that a run on so many images sends."""
    return _FIXED + TELLING * (1 + images) + sum(_batch_sizes(votes_at_once(client, dimension)))


def _batch_sizes(largest: int) -> list[int]:
    """Doubling, as an endpoint's requests grow, and enough to send every canary again."""
    sizes = [1]
    while sizes[-1] < largest or sum(sizes) < _FIXED + TELLING:
        sizes.append(min(largest, 2 * sizes[-1]))
    return sizes


class Smoothed:
    """Randomized smoothing of a base classifier, which is checked to be one that it holds for.

    Up to `TELLING` of the `examples` go into canaries. A resumed run gives the `earlier`
    classifier, and any `graph` that it made.
    """

    def __init__(
        self,
        client: Client,
        sampler: Sampler,
        shape: Shape,
        examples: Images | None = None,
        graph: bytes | None = None,
        earlier: Description | None = None,
        group: ProcessGroup = ALONE,
    ) -> None:
        self.notes: list[str] = []
        self.sampler, self.shape, self._counter = sampler, shape, list[VoteCounter]()
        form = client.form if isinstance(client, BaseClient) else Form()
        self._refuse_unprovable(client, form.precision or client.runtime.precision)
        form = replace(form, earlier=earlier, graph=graph, group=group)
        self.client = form.of(client, sampler, shape, self.notes)
        # These alone settle how outputs are read, so the classifier is the same on any data.
        parts = [self.client.fresh(fixed := fixed_canaries(shape))]
        self._canaries = fixed
        if examples is not None:
            telling = telling_canaries(examples.batch(slice(TELLING)), TELLING)
            self._canaries = np.concatenate([fixed, telling])
            parts.append(self.client.fresh(telling))
        self.expected = Expectation(parts[0].join(parts), self.client.runtime.tolerance)

        precision = self.client.runtime.precision
        if half := half_precision_in(self.expected.answers):  # as under autocast
            self._refuse_unprovable(client, shown := str(half).removeprefix("torch."))
            precision = shown if precision == "float32" else precision
        source = (
            None if self.client.runtime.graph == client.runtime.graph else client.runtime.sha256
        )
        self.description: Description = describe(
            self.client.model, sampler, shape, precision, source
        )
        if earlier is not None and earlier.instruction_set is None:  # older files do not say
            self.description = self.description.model_copy(update={"instruction_set": None})
        self.notes += self.description.caveats(self.client.model)
        budgeted = client if client.pays else self.client
        self._check_batches(votes_at_once(budgeted, self._canaries[0].size))
        self.client.runtime.hold_batch_size()

    def artefact(self, path: Path | None = None) -> Path | None:
        """A file of the graph that runs: the model's own if it has one, or else a new one."""
        model = self.client.model
        if model.runtime.graph is None:
            return None
        own = (each for each in model.files[:1] if read_graph_with(each, model.runtime.sha256))
        return next(own, None) or save_graph(model.runtime.graph, path)

    def answers_like(self, stored: Canaries) -> bool:
        if len((now := self.expected.answers).labels) != len(stored.labels):
            return False
        return Expectation(stored.like(now), self.client.runtime.tolerance).met_by(now)

    def sample(self, jobs: Iterable[Job], most_draws: int) -> Iterator[tuple[int, Verdict]]:
        """Each job's place and verdict, as it finishes."""
        standings = self.standings(jobs, most_draws)
        return ((each.place, each.verdict) for each in standings if each.votes is None)

    def standings(
        self, jobs: Iterable[Job], most_draws: int, each: int = 1, deadline: float = math.inf
    ) -> Iterator[Standing]:
        """Each is held back until the canaries show that its votes were this model's.

        They are sent once for every job: when it ends, or sooner by the share of `each` drawn.
        """
        standings = sample_all(jobs, self._fastest_counter(most_draws), deadline)
        if self.client.runtime.graph is not None:
            yield from standings
            return
        held, shares, work, checked = dict[int, Standing](), Counter[int](), 0, time.monotonic()
        for standing in standings:
            held[standing.place] = standing
            share = each if standing.votes is None else min(standing.draws, each - 1)
            work, shares[standing.place] = work + share - shares[standing.place], share
            overdue = not self.client.pays and time.monotonic() > checked + _SECONDS_UNCHECKED
            if work >= each or overdue:
                yield from self._vouched_for(held)
                work, checked = work % each, time.monotonic()
        yield from self._vouched_for(held)

    def _vouched_for(self, held: dict[int, Standing]) -> list[Standing]:
        count = len(self._canaries)
        latest = np.arange(count - TELLING // (1 if self.expected.labels_only else 2), count)
        if held and not self._answers_as_expected(latest):
            raise ModelChanged(
                "the model's answers changed during the run, so nothing can be proved about it"
            )
        return [held.pop(place) for place in list(held)]

    def _refuse_unprovable(self, client: Client, precision: str) -> None:
        if client.runtime.mixes_images:
            raise InputError(
                "dynamic quantisation makes each answer depend on the rest of its batch, which "
                "voids a certificate; quantise statically, with `certmark export --int8`"
            )
        remote = client.runtime.address is not None
        if isinstance(self.sampler, SplitSampler) and (remote or precision.endswith("16")):
            raise InputError(
                "splitting noise has no α, so every single vote must be repeatable, and "
                f"{'a server' if remote else precision} can tip one by how it is batched; "
                f"give --noise uniform:{self.sampler.noise.sigma:g}, or a local float32 model"
            )

    def _fastest_counter(self, most_draws: int) -> VoteCounter:
        if not self._counter:
            counter = counter_for(self.client, self.sampler, self.shape)
            if counter.batch_size > votes_at_once(self.client, self._canaries[0].size):
                self._check_batches(counter.batch_size)
            self._counter.append(counter)
        return self._counter[0]

    def _check_batches(self, largest: int) -> None:
        """In every size of batch up to that of the votes, and each time in other company."""
        sent = 0
        for size in _batch_sizes(largest):
            sent += size
            if not self._answers_as_expected(np.arange(-sent, size - sent)[::-1]):
                raise RunError(
                    "the model's answer for an image changes from call to call, or depends on the "
                    f"rest of its batch (here of {size}), so nothing can be proved about it"
                    + "; a smaller --request-size may help"
                    * bool(self.client.runtime.address)
                )

    def _answers_as_expected(self, rows: Indices) -> bool:
        rows = rows % len(self._canaries)
        return self.expected.met_by(self.client.fresh(self._canaries[rows], whole=True), rows)
