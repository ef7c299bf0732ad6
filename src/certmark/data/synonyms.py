"""Other names for classes that are named as ImageNet's are: "tench, Tinca tinca", or n01440764."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from certmark.errors import InputError, needing_extra

_IMAGENET_CLASSES = 1000


def places_by_other_names(names: Collection[str], known: Sequence[str]) -> dict[str, int]:
    """The place in `known` of each of `names` that is a synonym or the WordNet id of one class."""
    if len(known) >= _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", name) for name in names):
        return _by_wordnet_id(names, known) if names else {}
    places = defaultdict(set)
    for place, description in enumerate(known):
        for synonym in description.split(","):
            places[_plain(synonym)].add(place)
    found = {name: sorted(places[_plain(name)]) for name in names}
    for name, among in found.items():
        if len(among) > 1:
            raise InputError(
                f"the class {name!r} could be the model's class {among[0]} or {among[1]}; "
                "name the classes by number, or give --classes with names that differ"
            )
    return {name: among[0] for name, among in found.items() if among}


def _plain(name: str) -> str:
    return name.strip().replace("_", " ").casefold()


def _by_wordnet_id(ids: Collection[str], known: Sequence[str]) -> dict[str, int]:
    with needing_extra("timm", "matching WordNet ids to class names"):
        from timm.data import ImageNetInfo

    usual = ImageNetInfo().label_descriptions(as_dict=True)
    if list(usual.values()) == list(known):  # two of the classes are both called "crane"
        return {each: place for place, each in enumerate(usual) if each in ids}
    return {each: known.index(usual[each]) for each in ids if known.count(usual.get(each)) == 1}
