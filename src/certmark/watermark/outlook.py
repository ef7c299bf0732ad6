"""Which thefts a key's mark is expected to outlast, in words."""

from certmark.watermark.key import Arrays
from certmark.watermark.parts import Parts, has_learnt, has_patterns, has_probes, has_weight_coins

IN_THE_FILE = "in a copy's file, even one that was tuned, pruned, quantised or given other classes"


def outlook(arrays: Arrays) -> str:
    private, patterns, learnt = has_probes(arrays), has_patterns(arrays), has_learnt(arrays)
    broad = private and Parts.of(arrays).broad is not None
    shows = {
        IN_THE_FILE: has_weight_coins(arrays),
        "in the answers of a copy that was tuned or given other classes. A thief can hide it there "
        "by tuning it very hard, by refusing odd images, or by training the copy to be unsure of "
        "them": patterns,
        "in the scores of a copy that keeps its last layer": learnt and not patterns,
        "in the scores of a model that was trained on its scores. For that, give verify other "
        "images of the task as --images": learnt and not broad,
        "to private probes in a copy that was tuned or pruned"
        + ", or in a model that was trained on its labels" * broad
        + ". A URL is sent those only with --send-private": private,
    }
    fails = {
        "in the answers of a copy with a new last layer": not patterns,
        "in a model that was distilled from it": not (learnt or broad),
        "more than faintly in a model that was trained on its labels alone": learnt and not broad,
    }
    will = ". The mark will also show ".join(filter(shows.get, shows))
    will_not = (f". It is not expected to show {each}" for each in filter(fails.get, fails))
    return f"the mark will show {will}{''.join(will_not)}"
