"""Small tasks and models whose right answers are known."""

import numpy as np
import torch
from scipy.stats import binom
from torch import nn

SIDE = 12

USER_CODE = '''
import torch
from torch import nn

class Net(nn.Module):
    """Calls `view`, drops out and keeps statistics, as users' models do."""

    def __init__(self, outputs=4):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8)
        self.hidden, self.drop = nn.Linear(288, 96), nn.Dropout(0.1)
        self.head = nn.Linear(96, outputs)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        return self.head(self.drop(self.hidden(x.view(x.size(0), -1)).relu()))

class OneLogit(Net):
    def __init__(self):
        super().__init__(1)

class OneProbability(OneLogit):
    def forward(self, x):
        return super().forward(x).sigmoid()[:, 0]
'''


def task(count, classes=4, seed=0, contrast=40):
    """uint8 NHW images, each a class's pattern under noise, and their labels."""
    patterns = np.random.default_rng(99).choice([-1, 1], (classes, 3, 3)).repeat(4, 1).repeat(4, 2)
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    images = 128 + contrast * patterns[labels] + random.normal(0, 50, (count, SIDE, SIDE))
    return images.clip(0, 255).astype(np.uint8), labels


def save_task(path, classes=4, train=1000, test=2000):
    (x_train, y_train), (x_test, y_test) = task(train, classes), task(test, classes, seed=1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


def floats(images):
    return torch.from_numpy(images).float()[:, None] / 255


def half_space(weights, distance, at=128 / 255):
    """Class 1 on the side of a plane that lies `distance` in L2 from the image filled with `at`."""
    weights = torch.as_tensor(weights, dtype=torch.float32).flatten()
    linear = nn.Linear(len(weights), 2)
    with torch.no_grad():
        linear.weight.copy_(torch.stack([0 * weights, weights]))
        linear.bias.copy_(torch.tensor([0, distance * weights.norm() - at * weights.sum()]))
    return nn.Sequential(nn.Flatten(), linear)


def grey(count, side=2):
    return np.full((count, side, side), 128, np.uint8)


def within(failures, trials, rate):
    """False when so many failures would be a one-in-10,000 event at this rate."""
    return failures <= binom.isf(1e-4, trials, rate)


class Counting:
    """A black box that counts the images it is sent, and can break down."""

    def __init__(self, model, breaks_after=None, error=KeyboardInterrupt):
        self.model, self.breaks_after, self.error, self.sent = model, breaks_after, error, 0

    def __call__(self, images):
        self.sent += len(images)
        if self.breaks_after is not None and self.sent > self.breaks_after:
            raise self.error
        return self.model(images)
