"""Which thefts a key's mark is expected to outlast, in words."""

from certmark.watermark.key import Arrays
from certmark.watermark.parts import Parts, has_learnt, has_patterns, has_probes, has_weight_coins

IN_THE_FILE = "in a copy's file, even one that was tuned, pruned, quantised or given other classes"


def outlook(arrays: Arrays) -> str:
    private, patterns, learnt = has_probes(arrays), has_patterns(arrays), has_learnt(arrays)
    broad = private and Parts.of(arrays).broad is not None
    shows = {
        IN_THE_FILE: has_weight_coins(arrays),
        "in the answers of a copy that was tuned or given other classes, though a thief who turns "
        "away or unlearns odd images can hide it there": patterns,
        "in the scores of a copy that keeps its last layer": learnt and not patterns,
        "in the scores of a model that was trained on its scores, if you give verify other images "
        "of the task as --images": learnt and not broad,
        "to private probes, which a URL is sent only with --send-private, in a copy that was tuned "
        "or pruned" + ", or a model that was trained on its labels" * broad: private,
    }
    fails = {
        "in the answers of a copy with a new last layer": not patterns,
        "in a model that was distilled from it": not (learnt or broad),
        "more than faintly in a model that was trained on its labels alone": learnt and not broad,
    }
    will, will_not = ("; ".join(filter(each.get, each)) for each in (shows, fails))
    return f"the mark will show {will}" + f". It is not expected to show {will_not}" * bool(
        will_not
    )
