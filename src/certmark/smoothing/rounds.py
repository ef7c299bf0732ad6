"""Going round the images of a certificate file, and saving what is proved as it improves."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

from scipy.special import ndtr, ndtri

from certmark.data.images import Batch, image_digest
from certmark.data.pictures import conversions
from certmark.errors import RunError
from certmark.process_group import ProcessGroup
from certmark.progress import log, progress
from certmark.smoothing.certificates import Certificate, CertificateFile, image_key
from certmark.smoothing.engine import Job, Standing
from certmark.smoothing.proofs import Proof, proof_of_reachable, rooms_for
from certmark.smoothing.sample import Sample
from certmark.smoothing.sharing import Keep, share_out
from certmark.smoothing.smoothed import Smoothed, now
from certmark.stats.radii.box import Rooms
from certmark.stats.stopping import Verdict, Votes, likely_draws
from certmark.stats.thresholds import with_thresholds

_WORK_PER_SAVE = 100  # so that saving takes a hundredth of the time, however large the file
_HELD_PIXELS = 2**26
_SECONDS_TO_FORECAST = 2
_LONG = 15 * 60


class Rounds:
    def __init__(
        self, file: CertificateFile, smoothed: Smoothed, data: Sample, norm: float
    ) -> None:
        self._file, self._smoothed, self._images, self._norm = file, smoothed, data.images, norm
        images, run = data.images, file.run
        self._places = {index: at for at, index in enumerate(data.places.tolist())}
        self._labels = [None] * len(images) if images.labels is None else images.labels.tolist()
        self._converted, self._files = conversions(images), images.files
        self._read = lru_cache(max(1, _HELD_PIXELS // images.dimension))(self._read_again)
        self._proof_to: Callable[[tuple[float, ...]], Proof] = cache(
            lambda radii: proof_of_reachable(
                smoothed.sampler, norm, images.dimension, radii, run.most_draws, run.alpha, run.box
            )
        )
        self._likely_draws, self._rooms = cache(self._draws_at), cache(self._rooms_of)
        self.indices, self._waiting = [*self._places], set(self.unfinished())

    def unfinished(self) -> list[int]:
        rows = self._file.rows
        return [index for index in self._places if index not in rows or not rows[index].finished]

    def abstention(self, index: int) -> Certificate:
        """The row of an image that has had no draw."""
        return self._row(Standing(index, Verdict(None, 0.0, 0), 0, ()))

    def run(self, group: ProcessGroup, deadline: float, indices: Sequence[int]) -> None:
        """Each image is run only once, since only the leader's rows show that it has been."""
        if unfinished := [index for index in indices if index in self._waiting]:
            self._waiting.difference_update(unfinished)
            share_out(unfinished, partial(self._work, deadline), self._file.add, group)

    def _work(self, deadline: float, indices: Sequence[int], keep: Keep) -> None:
        each, began = self._file.run.most_draws, time.monotonic()
        earlier = sum(self._file.rows[index].draws for index in indices)
        jobs = map(self._job, indices)
        latest, unsaved, due, shown, told = dict[int, Standing](), set[int](), began, 0, False

        def save() -> None:
            keep([self._row(latest[index]) for index in unsaved])
            unsaved.clear()

        with progress("Certifying, in percent", 100) as advance:
            try:
                for standing in self._smoothed.standings(jobs, len(indices) * each, each, deadline):
                    latest[standing.place] = standing
                    unsaved.add(standing.place)
                    if (start := time.monotonic()) < due:
                        continue
                    save()
                    due = start + _WORK_PER_SAVE * (time.monotonic() - start)
                    if (taken := start - began) < _SECONDS_TO_FORECAST:
                        continue
                    left = taken * self._work_left([*latest.values()], len(indices), earlier)
                    percent = int(100 * taken / (taken + min(left, max(0, deadline - start))))
                    advance(max(0, percent - shown))
                    shown = max(shown, percent)
                    if left > _LONG and deadline == math.inf and not told:
                        told = True
                        self._tell_of(left)
            finally:
                save()

    def _tell_of(self, seconds: float) -> None:
        ending = "Ctrl-C keeps what is proved, and " * (self._file.path is not None)
        message = "This may take %.1f hours. Each image gets a valid certificate early: %s%s."
        log.warning(message, seconds / 3600, ending, "--minutes M ends on time")

    def _work_left(self, standings: Sequence[Standing], images: int, earlier: int) -> float:
        """The draws still to come, as a multiple of those that this run has made."""
        drawn, expected = sum(each.draws for each in standings), 0
        for place, _, draws, votes in standings:
            if votes:
                top, count = sum(votes, Votes()).most_common(1)[0]
                score = round(min(5.0, float(ndtri(count / draws))), 1)
                right = self._labels[at := self._places[place]] in (None, top)
                draws = max(draws, self._likely_draws(self._needed(at), score, right))
            expected += draws
        return (expected * images / len(standings) - drawn) / max(1, drawn - earlier)

    def _draws_at(self, radii: tuple[float, ...], score: float, right: bool) -> int:
        return likely_draws(self._proof_to(radii).sample(0 if right else -1), float(ndtr(score)))

    def _needed(self, at: int) -> tuple[float, ...]:
        """A picture that was enlarged needs a larger radius at the model's input."""
        return tuple(self._converted[at].needed(r, self._norm) for r in self._file.run.radii or ())

    def _proof(self, at: int) -> Proof:
        return self._proof_to(self._needed(at))

    def _read_again(self, index: int) -> Batch:
        at = self._places[index]
        image: Batch = self._images.batch(slice(at, at + 1))[0]
        if image_digest(image) != self._images.digests[at]:
            raise RunError(f"image {index} of {self._images.name} changed during the run")
        return image

    def _rooms_of(self, index: int) -> Rooms | None:
        return rooms_for(self._proof(self._places[index]), partial(self._read, index))

    def _job(self, index: int) -> Job:
        run, row, at = self._file.run, self._file.rows[index], self._places[index]
        secret = bytes.fromhex(run.unfinished[image_key(index, row.image)])
        rule = with_thresholds(self._proof(at).sample(self._labels[at]), run.zeta, run.iota)
        return Job(index, partial(self._read, index), rule, secret, [*map(Votes, row.votes or ())])

    def _row(self, standing: Standing) -> Certificate:
        index, verdict, draws, votes = standing
        converted, run = self._converted[at := self._places[index]], self._file.run
        rooms = None if verdict.prediction is None else self._rooms(index)
        radius, bound = self._proof(at).radius(verdict, rooms)
        return Certificate(
            index=index,
            label=self._labels[at],
            prediction=verdict.prediction,
            radius=radius,
            bound=bound,
            draws=draws,
            probability=verdict.probability,
            image=self._images.digests[at].hex(),
            file=self._files[at] if self._files else None,
            run=run.tags[0],
            time=run.started and now(),
            votes=votes,
        ).carried(converted, self._norm)
