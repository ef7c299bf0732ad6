"""Ten recipients, each of whom fine-tunes their copy; pairs who average theirs; and early stopping.

python benchmarks/tracing.py DATA FOLDER

The owner is that of benchmarks/watermark.py. A second run goes on from what FOLDER holds.
"""

import argparse
import copy
import itertools
import tempfile
from pathlib import Path

from watermark import trained

import certmark
from certmark.attacks.table import ATTACKS
from certmark.attacks.thief import Thief
from certmark.models.storage import save_model
from certmark.rendering.numbers import p_value_text
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import Parts


def shown(name, model, key, **options):
    found = certmark.verify(model, key, labels_only=True, **options)
    print(name, found.recipients, p_value_text(found.log10_p), found.queries, sep="\t", flush=True)
    return found.recipients


def averaged(first, second):
    model, other = certmark.load_model(first), certmark.load_model(second).module.state_dict()
    module, state = copy.deepcopy(model.module), model.module.state_dict()
    module.load_state_dict({name: (state[name] + other[name]) / 2 for name in state})
    return model.with_module(module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--owner-images", type=int, default=40_000)
    parser.add_argument("--holders", type=int, default=10)
    given = parser.parse_args()
    train, test = (certmark.load_data(given.data, split) for split in ("train", "test"))
    data = {"train": train.subset(slice(given.owner_images)), "test": test}
    owner, key = trained(given.folder, data, "lenet", 100), given.folder / "recipients.key"
    numbers = range(1, given.holders + 1)
    copies = {f"holder {n}": given.folder / f"holder-{n}.safetensors" for n in numbers}
    for seed, (name, path) in enumerate(copies.items()):
        if not path.exists():
            made = certmark.mark(owner, data, key=key, out=path, recipient=name, seed=0)
            print(name, made.accuracy_before, made.accuracy_after, flush=True)
        if not (tuned := path.with_suffix(".tuned.safetensors")).exists():
            third = data["train"].subset(slice(seed % 3, None, 3))
            with tempfile.TemporaryDirectory() as scratch:
                means = third, third, None, test, "lenet", 0, seed, "auto", Path(scratch), third
                surrogate = ATTACKS["fine-tune"].run(Thief(certmark.load_model(path), *means))
            save_model(surrogate.model, tuned)

    right, has_reserve = 0, Parts.of(open_key(key).arrays).reserve is not None
    for name, path in copies.items():
        tuned = path.with_suffix(".tuned.safetensors")
        right += shown(f"{name}, fine-tuned", tuned, key) == (name,)
        if has_reserve:
            shown(f"{name}, fine-tuned, reserve", tuned, key, reserve=True)
        shown(f"{name}, fine-tuned, early", tuned, key, stop_early=True)
        shown(f"{name}, untouched, early", path, key, stop_early=True)
    print(right, "of", len(copies), "traced to their holder alone")
    pairs = list(itertools.combinations(copies, 2))
    named = [shown(pair, averaged(*map(copies.get, pair)), key) for pair in pairs]
    both = sum(set(found) == set(pair) for found, pair in zip(named, pairs, strict=True))
    third = sum(bool(set(found) - set(pair)) for found, pair in zip(named, pairs, strict=True))
    print(f"of {len(pairs)} averaged pairs, {both} name both and no other; {third} name a third")


if __name__ == "__main__":
    main()
