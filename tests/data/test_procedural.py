import pytest
import torch

from certmark.data.procedural import pictures
from certmark.data.variants import variants


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 28, 28), (3, 7, 33), (4, 70, 90)])
def test_any_shape_gives_varied_pictures_that_follow_from_the_seed(shape):
    first, again = (pictures(40, shape, torch.Generator().manual_seed(0)) for _ in range(2))
    children = variants(first, first.flip(0), torch.Generator().manual_seed(0))
    assert first.equal(again) and first.shape == children.shape == (40, *shape)
    assert min(len(each.flatten(1).unique(dim=0)) for each in (first, children)) > 10


def test_pictures_are_coarse_enough_to_survive_noise():
    images = pictures(300, (1, 28, 28), torch.Generator().manual_seed(0)) / 255
    coarse = torch.nn.functional.avg_pool2d(images, 4)
    assert coarse.var((2, 3)).mean() > 0.6 * images.var((2, 3)).mean()
