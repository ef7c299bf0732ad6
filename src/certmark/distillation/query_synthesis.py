"""Query synthesis by committee: choosing the next queries, at no cost in queries.

Two small students learn from all the answers so far. Candidates are bred from earlier images or
drawn afresh, and for each class the ones that the students disagree on most are asked about. For a
pretrained substitute, some candidates are crops of the user's photos, or some queries are steered.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from certmark.data.images import Images, Indices, image_digest
from certmark.data.procedural import pictures_in_blocks
from certmark.data.variants import variants
from certmark.distillation.crops import Crops
from certmark.distillation.steering import SHARE, UNTIL, Steering
from certmark.distillation.transfer_set import QueryImages, held_out
from certmark.models.answers import Answers
from certmark.models.architectures import build_for
from certmark.randomness import derive_seed
from certmark.training.loop import Forward, Schedule, fit
from certmark.training.supervised import imitation_loss
from certmark.training.trainable import Learner

# Chosen by the substitute's accuracy on Fashion-MNIST's training images, with none as queries.
_BATCH_SIZE = 64
_RATE = 3e-3
_BLOCK_PIXELS = 2**18
_PASSES = 2  # images that each student sees, for each new answer
_MOST_CATCHING_UP = 4000  # steps
_CANDIDATES = 3  # for each query
_FRESH_SHARE = 0.3
_PARENT_SHARE = 0.3
_SUITORS = 24
_VARIANTS_PER_IMAGE = 200
_SPARE_SHARE = 0.15


class QuerySynthesis:
    def __init__(
        self,
        asked: QueryImages,
        secret: bytes,
        device: torch.device,
        crops: Crops | None = None,
        steering: Steering | None = None,
    ) -> None:
        self._crops, self._steering = crops, steering
        self._asked, self._secret, self._device = asked, secret, device
        self._generator = torch.Generator()
        self._students: list[tuple[Learner, torch.optim.Optimizer]] = []
        self._classes = self._learnt = 0
        self._sureness = torch.empty(0)
        self._seen: set[bytes] = set()
        self._seen_up_to = 0
        _, channels, height, width = asked.shape
        self._shape = channels, height, width
        self._block = max(4, _BLOCK_PIXELS // (channels * height * width))

    def propose(self, answers: Answers | None, count: int) -> NDArray[np.uint8]:
        """Up to `count` more images, given `answers` to all the earlier ones."""
        known = 0 if answers is None else len(answers.labels)
        self._generator.manual_seed(derive_seed(self._secret, "round", known))
        if answers is None:
            return self._new_among(self._fresh(count), known).numpy()
        usable = torch.from_numpy(np.flatnonzero(~held_out(known, self._asked.real_count)))
        labels = torch.from_numpy(answers.labels)
        logits = None if answers.logits is None else torch.from_numpy(answers.logits)
        self._learn(usable, labels, logits)

        traits = labels[:, None].float() if logits is None else logits
        real = usable[usable < self._asked.real_count]
        wanted, groups = _CANDIDATES * count, []
        if known < _VARIANTS_PER_IMAGE * len(real):
            groups.append(self._from_photos(real, traits, answers, wanted))
            wanted = max(2, round(_SPARE_SHARE * wanted))
        fresh = max(1, round(_FRESH_SHARE * wanted))
        order = _by_turns(self._sureness[usable], labels[usable])
        parents = usable[order[: max(8, round(_PARENT_SHARE * len(usable)))]]
        candidates = torch.cat(
            [*groups, self._fresh(fresh), self._bred(parents, traits, wanted - fresh)]
        )

        first, second = (self._predict(student, candidates) for student, _ in self._students)
        dispute = ((first / 2).softmax(1) - (second / 2).softmax(1)).abs().sum(1)
        luck = torch.randn(len(dispute), generator=self._generator)
        merit = dispute / dispute.std().clamp_min(1e-9) + 0.3 * luck
        if groups:  # beside the user's images, others are only for classes that those lack
            merit[: len(groups[0])] += 100
        ranked = candidates[_by_turns(merit, (first + second).argmax(1))]
        if self._steering is not None and known < UNTIL:
            some = torch.randint(len(parents), (1 + int(SHARE * count),), generator=self._generator)
            targets = labels if logits is None else logits
            steered = self._steering.propose(usable, targets, parents[some], self._generator)
            ranked = torch.cat([steered, ranked])
        chosen = self._new_among(ranked, known)[:count]
        return chosen[torch.randperm(len(chosen), generator=self._generator)].numpy()

    def _from_photos(self, real: Tensor, traits: Tensor, answers: Answers, count: int) -> Tensor:
        if self._crops is None:
            return self._bred(real, traits, count)
        cut = torch.from_numpy(self._crops.propose(answers, count // _CANDIDATES))
        return torch.cat([cut, self._bred(real, traits, count - len(cut))])

    def _new_among(self, candidates: Tensor, known: int) -> Tensor:
        """A repeat teaches nothing, and blank pictures breed true. Tiny images may all be old."""
        for rows in torch.arange(self._seen_up_to, known).split(self._block):
            self._seen.update(map(image_digest, self._pixels(rows).numpy()))
        self._seen_up_to, firsts = known, dict[bytes, int]()
        for place, image in enumerate(candidates.numpy()):
            if (name := image_digest(image)) not in self._seen:
                firsts.setdefault(name, place)
        return candidates[list(firsts.values())] if firsts else candidates

    def _fresh(self, count: int) -> Tensor:
        return pictures_in_blocks(count, self._shape, self._generator, self._block)

    def _bred(self, parents: Tensor, traits: Tensor, count: int) -> Tensor:
        """Each parent is paired with the likest of a few others, by the black box's answers."""
        children = []
        draws = torch.randint(len(parents), (count, 1 + _SUITORS), generator=self._generator)
        for rows in parents[draws].split(self._block):
            distances = (traits[rows[:, 1:]] - traits[rows[:, :1]]).square().sum(2)
            partners = rows.gather(1, 1 + distances.argmin(1, keepdim=True))[:, 0]
            children.append(
                variants(self._pixels(rows[:, 0]), self._pixels(partners), self._generator)
            )
        return torch.cat(children)

    def _pixels(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._asked[rows.numpy()])

    def _inputs(self, pixels: Tensor) -> Tensor:
        return (pixels.to(self._device) / 255).contiguous(memory_format=torch.channels_last)

    def _predict(self, student: torch.nn.Module, pixels: Tensor) -> Tensor:
        with torch.no_grad():
            parts = [student.eval()(self._inputs(part)) for part in pixels.split(self._block)]
        return torch.cat(parts).cpu()

    def _learn(self, usable: Tensor, labels: Tensor, logits: Tensor | None) -> None:
        classes = max(2, int(labels.max()) + 1) if logits is None else logits.shape[1]
        if classes != self._classes:  # at the start, and when bare labels show a new class
            self._start(usable.numpy(), classes)
        steps = min(_MOST_CATCHING_UP, 1 + _PASSES * (len(labels) - self._learnt) // _BATCH_SIZE)

        def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
            outputs = forward(self._inputs(self._pixels(torch.from_numpy(rows))))
            if logits is None:
                return functional.cross_entropy(outputs, labels[rows].to(self._device))
            return imitation_loss(outputs, logits[rows].to(self._device), 4)

        schedule = Schedule(steps, _BATCH_SIZE, _RATE, hold=1 / 3)
        for number, (student, optimizer) in enumerate(self._students):
            seed = derive_seed(self._secret, "round", len(labels), number)
            fit(
                student,
                objective,
                usable.numpy(),
                schedule,
                task=None,
                seed=seed,
                optimizer=optimizer,
            )
        self._learnt = len(labels)

        new = torch.arange(len(self._sureness), len(labels))
        self._sureness = torch.cat([self._sureness, self._leads(new, labels, logits)])

    def _start(self, rows: Indices, classes: int) -> None:
        images, self._students = Images(self._asked, rows), []
        for number in range(2):
            seed = derive_seed(self._secret, "scout", number)
            student = Learner(build_for("small-cnn", images, classes, seed), self._device)
            optimizer = torch.optim.AdamW(student.parameters(), _RATE, fused=True)
            self._students.append((student, optimizer))
        self._classes, self._learnt = classes, 0

    def _leads(self, rows: Tensor, labels: Tensor, logits: Tensor | None) -> Tensor:
        """By how much each image's class beats the next. For bare labels, in a student's eyes."""
        if logits is None:
            student, parts = self._students[0][0], rows.split(self._block)
            scores = torch.cat([self._predict(student, self._pixels(part)) for part in parts])
        else:
            scores = logits[rows]
        own = labels[rows, None]
        return scores.gather(1, own)[:, 0] - scores.scatter(1, own, -torch.inf).amax(1)


def _by_turns(merit: Tensor, classes: Tensor) -> Tensor:
    """An order in which the classes take turns, each with its best first."""
    order = merit.argsort(descending=True)
    order = order[classes[order].argsort(stable=True)]
    starts = torch.searchsorted(classes[order], classes[order])
    return order[(torch.arange(len(order)) - starts).argsort(stable=True)]
