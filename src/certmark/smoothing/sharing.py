"""Splitting one run's images over the ranks of a process group. Only the leader keeps the rows."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from pydantic import TypeAdapter

from certmark.lazy import dist, torch
from certmark.process_group import ProcessGroup
from certmark.smoothing.certificates import Certificate

Keep = Callable[[list[Certificate]], None]

_ROWS = TypeAdapter(list[Certificate])


def share_out(
    indices: Sequence[int],
    work: Callable[[Sequence[int], Keep], None],
    keep: Keep,
    group: ProcessGroup,
) -> None:
    """Each rank works on its share of the indices. All their rows reach the leader's `keep`."""
    if group.store is None:
        work(indices, keep)
        return
    store = dist.PrefixStore(group.from_leader(secrets.token_hex), group.store)
    received = 0

    def arrivals() -> Iterator[Certificate]:
        nonlocal received
        while store.check([key := str(received + 1)]):
            received += 1
            yield from _ROWS.validate_json(store.get(key))
            store.delete_key(key)

    def pass_on(rows: list[Certificate]) -> None:
        if group.leads:
            keep([*rows, *arrivals()])
        elif rows:
            store.set(str(store.add("sent", 1)), _ROWS.dump_json(rows).decode())

    work(indices[group.rank :: group.size], pass_on)
    all_done = dist.all_reduce(torch.zeros(1), async_op=True)
    assert all_done is not None
    while not all_done.is_completed():
        pass_on([])
        time.sleep(0.05)
    pass_on([])
    all_done.wait()  # raises if a rank died
