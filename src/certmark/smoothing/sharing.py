"""Splitting one run's images over the ranks of a process group. Only the leader keeps the rows."""

import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import distributed as dist

from certmark.process_group import ProcessGroup
from certmark.smoothing.certificates import Certificate

Work = Callable[[Iterable[int], int | None], Iterator[Certificate]]
"""Takes the indices to certify, and the most that it may have under way at once."""


def share_out(indices: Sequence[int], work: Work, group: ProcessGroup) -> Iterator[Certificate]:
    """Every rank takes the next index when it has room. The leader yields everyone's rows."""
    if group.store is None:
        yield from work(indices, None)
        return
    store = dist.PrefixStore(group.from_leader(secrets.token_hex), group.store)
    received = 0

    def claimed() -> Iterator[int]:
        while (place := store.add("claimed", 1)) <= len(indices):
            yield indices[place - 1]

    def arrivals() -> Iterator[Certificate]:
        nonlocal received
        while group.leads and store.check([key := str(received + 1)]):
            received += 1
            yield Certificate.model_validate_json(store.get(key))
            store.delete_key(key)

    # An image's first look is small, so one batch of them could hold every other rank's share.
    for row in work(claimed(), math.ceil(len(indices) / (2 * group.size))):
        if group.leads:
            yield row
        else:
            store.set(str(store.add("sent", 1)), row.model_dump_json())
        yield from arrivals()
    all_done = dist.all_reduce(torch.zeros(1), async_op=True)
    assert all_done is not None
    while not all_done.is_completed():
        yield from arrivals()
        time.sleep(0.05)
    yield from arrivals()
    all_done.wait()  # raises if a rank died
