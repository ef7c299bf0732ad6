"""`--estimate`: what a long job would cost, from a brief rehearsal of each of its stages."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    seconds: float
    queries: int
    """Images that the job would give the model. Training on its weights counts for none."""
    megabytes: int | None
    """The peak of the whole process's memory. None where the system does not tell it."""
    untimed_queries: int = 0
    """Those of a model that may charge for an answer. `seconds` leaves out its time for them."""
    notes: tuple[str, ...] = ()
