"""The first layer of a pretrained student, which was made for other images than the job's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Shape

_FILTER_SIZE = 5


class Rescale(nn.Module):
    """Brings images to the size and the channels that a network takes.

    Averaging neighbours takes out much of the noise. A linear filter, which `fit` sets and no
    gradient changes, takes out more, so that pretrained features are of use from the first step.
    """

    filter: Tensor

    def __init__(self, given: Shape, wanted: Shape) -> None:
        super().__init__()
        self.given, self.wanted = given, wanted
        self.pool = max(1, min(round(given[at] / wanted[at]) for at in (1, 2)))
        self.register_buffer("filter", torch.zeros(wanted[0], given[0], *[_FILTER_SIZE] * 2))
        self.filter[:, :, _FILTER_SIZE // 2, _FILTER_SIZE // 2] = self._mixing()

    def _mixing(self) -> Tensor:
        given, wanted = self.given[0], self.wanted[0]
        return torch.eye(given) if given == wanted else torch.full((wanted, given), 1 / given)

    def _pooled(self, images: Tensor) -> Tensor:
        return functional.avg_pool2d(images, self.pool) if self.pool > 1 else images

    def forward(self, images: Tensor) -> Tensor:
        """Smaller images than it was made for come out smaller in proportion."""
        size = [round(images.shape[1 + at] * self.wanted[at] / self.given[at]) for at in (1, 2)]
        images = functional.conv2d(self._pooled(images), self.filter, padding=_FILTER_SIZE // 2)
        if [*images.shape[2:]] == size:
            return images
        return functional.interpolate(images, size, mode="bilinear")

    def fit(self, clean: Tensor, noisy: Tensor) -> None:
        """Wiener's filter: the one whose output for `noisy` is nearest to `clean`."""
        patches = functional.unfold(self._pooled(noisy), _FILTER_SIZE, padding=_FILTER_SIZE // 2)
        inputs = patches.mT.flatten(0, 1).cpu().double()
        targets = self._pooled(clean).flatten(2).mT.flatten(0, 1).cpu() @ self._mixing().T
        products = inputs.T @ inputs
        products += 1e-6 * len(inputs) * torch.eye(len(products))  # pixels may never vary
        solved = torch.linalg.solve(products, inputs.T @ targets.double())
        self.filter.copy_(solved.T.reshape(self.filter.shape))


def scaled(shape: Shape, side: int, channels: int) -> Shape:
    """The longer side becomes `side`."""
    height, width = (max(1, each * side // max(shape[1:])) for each in shape[1:])
    return channels, height, width
