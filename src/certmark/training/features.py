"""A network up to its last linear layer, and a new last layer for it."""

import numpy as np
import torch
from torch import Tensor, nn

from certmark.data.images import Images
from certmark.training.trainable import Learner, Trainable

_AT_ONCE = 16


class Features(Learner):
    """What the model's last linear layer is given, or else its logits."""

    def __init__(self, network: Trainable, images: Images) -> None:
        super().__init__(network, network.device)
        _, call = network.last_linear(sample := network.tensor(images.batch(slice(2))))
        fits = call is not None and call[1] and call[1][0].shape[:-1] == (len(sample),)
        self.last = [call[0]] if call and fits else []  # a list, so that it is registered once
        self.statistics: dict[str, Tensor] = {}
        """Of normalisation layers, in place of the model's own."""
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Each image's features, and then its logits."""
        return torch.cat(self._both(images), 1)

    def _both(self, images: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        hooks = [e.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for e in self.last]
        try:
            logits: Tensor = torch.func.functional_call(self.module, self.statistics, images)
        finally:
            for hook in hooks:
                hook.remove()
        return seen[-1] if seen else logits, logits

    @torch.no_grad()
    def of(self, images: Images) -> tuple[Tensor, Tensor]:
        """Their features and logits."""
        rows = np.array_split(np.arange(len(images)), -(-len(images) // _AT_ONCE))
        batches = (torch.from_numpy(images.batch(each)).to(self.device) for each in rows)
        features, logits = map(torch.cat, zip(*map(self._both, batches), strict=True))
        return features, logits


def linear_probe(features: Tensor, targets: Tensor, classes: int) -> nn.Linear:
    """Logistic regression on labels, or least squares on another model's logits."""
    centre = features.mean(0)
    scale = (features - centre).std().clamp_min(1e-12)
    inputs, layer = (features - centre) / scale, nn.Linear(len(centre), classes).to(centre.device)
    for each in layer.parameters():
        nn.init.zeros_(each)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    error = nn.functional.cross_entropy if targets.ndim == 1 else nn.functional.mse_loss

    def loss() -> Tensor:
        optimizer.zero_grad()
        errors = error(layer(inputs), targets.to(centre.device))
        (total := errors + 3e-3 * layer.weight.square().sum()).backward()
        return total

    optimizer.step(loss)
    layer.weight.data /= scale
    layer.bias.data -= layer.weight.data @ centre
    return layer
