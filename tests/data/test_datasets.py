from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data_files import LABELS, PETS, PHOTOS, holds, read
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader

from certmark import InputError

PAIRS = data.TensorDataset(torch.from_numpy(PHOTOS), torch.tensor(LABELS))
PICTURES = [*map(Image.fromarray, PHOTOS)]


class Items(data.Dataset):
    def __init__(self, items, **attributes):
        self.items = list(items)
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


class Stream:
    """What is used of a streamed Hugging Face data set, which is no Dataset of PyTorch's."""

    def __init__(self, labels):
        self.labels, self.features = labels, {"photo": None, "pet": SimpleNamespace(names=PETS)}

    def __iter__(self):
        return ({"photo": p, "pet": y} for p, y in zip(PICTURES, self.labels, strict=True))


def as_tensors(items):
    pictures, labels = zip(*items, strict=True)
    return {"pixel_values": torch.tensor(np.stack(pictures)), "labels": torch.tensor(labels)}


def image_folder(names, **more):
    numbers = {name: at for at, name in enumerate(names)}
    items = zip(PICTURES, LABELS, strict=True)
    return Items(items, classes=names, class_to_idx=numbers, samples=[], **more)


@pytest.mark.parametrize(
    "given",
    [
        DataLoader(PAIRS, 4),
        DataLoader(PAIRS, 4, shuffle=True, drop_last=True),
        DataLoader(PAIRS, None, shuffle=True),
        DataLoader(PAIRS, 2, sampler=data.WeightedRandomSampler([1] * 6, 3)),
        DataLoader(PAIRS, batch_sampler=[[5, 1], [0, 2, 4], [3]]),
        DataLoader(image_folder(PETS), 4, shuffle=True, collate_fn=as_tensors),
        Items({"id": 7, "Image": image, "label": label} for image, label in PAIRS),
        image_folder(PETS),
        Stream(LABELS),
        {"train": PAIRS, "validation": Stream(LABELS), "test": Stream([-1] * 6)},
        [*zip(PICTURES, LABELS, strict=True)],
    ],
    ids=range(11),
)
def test_every_image_comes_once_and_in_the_data_sets_order(given):
    assert holds(read(given), PHOTOS, LABELS)


def test_a_loader_over_some_of_the_images_gives_just_those():
    loader = DataLoader(PAIRS, 2, sampler=data.SubsetRandomSampler([5, 0, 3]), drop_last=True)
    assert holds(read(loader), PHOTOS[[0, 3, 5]], [0, 1, 2])

    class Moving(data.Sampler):
        rows = iter(range(6))

        def __iter__(self):
            yield next(self.rows)

    with pytest.raises(InputError, match="other images in each pass"):
        read(DataLoader(PAIRS, sampler=Moving()))


def test_a_data_sets_class_names_meet_the_models():
    for given in Stream(LABELS), DataLoader(data.Subset(image_folder(PETS), range(6))):
        assert read(given).class_names == tuple(PETS)
        assert read(given, class_names=("cat", "ant", "bée")).labels.tolist() == [1, 1, 2, 2, 0, 0]
    assert read(image_folder(PETS, target_transform=abs)).class_names is None
    with pytest.raises(InputError, match="number their classes differently"):
        read(image_folder(PETS) + image_folder(["bée", "cat", "dog"]))


def test_pil_pictures_of_any_size_and_mode_are_brought_to_the_models():
    pictures = [Image.new("L", (9, 5), 102), Image.new("CMYK", (3, 4), (153, 153, 153, 0))]
    assert holds(read(pictures, shape=(3, 4, 4)), np.full((2, 4, 4, 3), 102), None)


def test_items_without_an_image_are_refused_with_their_keys():
    with pytest.raises(InputError, match="keys scan, mask; name one image"):
        read(Items([{"scan": PHOTOS[0], "mask": PHOTOS[1]}]))
