"""The thief marks the stolen model again, with a key of their own."""

from certmark.attacks.thief import Surrogate, Thief
from certmark.randomness import derive_seed, new_secret
from certmark.watermark.mark import mark


def overwrite(thief: Thief) -> Surrogate:
    # The owner's own --seed could give the thief related coins.
    seed = None if thief.seed is None else derive_seed(new_secret("thief", thief.seed))
    marked = mark(
        thief.model,
        thief.labelled,
        key=thief.scratch / "key",
        out=thief.scratch / "marked.safetensors",
        overwrite=True,
        max_loss=0.05,
        seed=seed,
        device=thief.device,
    )
    return Surrogate(marked.model)
