"""The names that a class goes by. "n01440764 tench, Tinca tinca" has an id and two synonyms."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from certmark.errors import needing_extra

WORDNET_ID = r"n\d{8}"
_IMAGENET_CLASSES = 1000


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems store them as one."""
    return unicodedata.normalize("NFC", name)


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case, or in how accents are stored."""
    return composed(name).casefold()


def _plain(name: str) -> str:
    name = name_key(name).replace("_", " ").strip()
    return name.lstrip("0") or "0" if name.isdecimal() else name


def aliases(name: str) -> set[str]:
    parts = re.split(rf"^({WORDNET_ID})[ -]", name)
    return {_plain(each) for each in (name, *parts, *parts[-1].split(",")) if each}


def class_places(names: Iterable[str], known: Sequence[str]) -> dict[str, list[int]]:
    """Each place in `known` that a name could mean. The exact spelling wins: "A" is not "a"."""
    exact, loose = defaultdict(list), defaultdict(list)
    for place, name in enumerate(known):
        exact[composed(name)].append(place)
        for alias in aliases(name):
            loose[alias].append(place)
    return {
        name: exact[composed(name)]
        or loose[_plain(name)]
        or loose[_plain(re.sub(r"^\d+[ ._-]+(?=\D)", "", name))]  # "0 cat", as in a numbered list
        for name in names
    }


def places_with_wordnet(names: Iterable[str], known: Sequence[str]) -> dict[str, list[int]]:
    """`class_places`, in which ImageNet's ids also find classes that are named only in words."""
    places = class_places(names, known)
    ids = [name for name in places if re.fullmatch(WORDNET_ID, name) and not places[name]]
    if not ids or len(known) < _IMAGENET_CLASSES or re.match(WORDNET_ID, known[-1]):
        return places
    with needing_extra("timm", "matching WordNet ids to names, unless --classes lists the ids,"):
        from timm.data import ImageNetInfo

    usual = ImageNetInfo().label_descriptions(as_dict=True)
    descriptions = list(usual.values())
    # TensorFlow's models have a background class before the thousand.
    for place, (each, words) in enumerate(usual.items(), len(known) == _IMAGENET_CLASSES + 1):
        if each in ids and aliases(words) & aliases(known[place]):
            places[each] = [place]
        elif each in ids and descriptions.count(words) == 1:  # a bird and a machine are "crane"
            places[each] = [at for at, name in enumerate(known) if name == words]
    return places
