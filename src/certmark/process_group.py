"""The process group that `torchrun` started for one job. Without it, a group of one."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

from certmark.errors import CertmarkError, InputError
from certmark.lazy import dist, torch

T = TypeVar("T")

_PATIENCE = timedelta(days=7)  # the others wait while the leader queries a slow black box


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    store: "dist.Store | None" = None

    @property
    def leads(self) -> bool:
        """Only the leader writes files, so machines need not share a disk."""
        return self.rank == 0

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does `work`. Everyone gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            token = _current.set(ALONE)  # the others are waiting, so `work` cannot share a job
            try:
                outcome = [work()]
            except CertmarkError as error:
                outcome = [error]
            finally:
                _current.reset(token)
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], CertmarkError):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def require_same(self, what: str, value: object) -> None:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        if any(each != value for each in values):
            raise InputError(f"the ranks of this run differ in their {what}")


ALONE = ProcessGroup()
_current = ContextVar("process group", default=ALONE)


def current_group() -> ProcessGroup:
    """A job asks once, as it starts, and passes the group on."""
    return _current.get()


@contextmanager
def distributed() -> Iterator[ProcessGroup]:
    """Under `torchrun`, the jobs called inside are shared by all ranks. Every rank must call them,
    in the same order, on the same model and data. Without `torchrun` this does nothing."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield ALONE
        return
    # Imported later, as DistributedDataParallel does, it keeps the group in default arguments. The
    # group's threads then outlive it, and can abort the process as Python exits.
    import_module("torch.distributed.nn.functional")
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    # torchrun keeps one store over its restarts, and the last attempt's entries are still there.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"certmark/{attempt}", store)
    backend = _backend(store, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    token = _current.set(ProcessGroup(rank, size, store))
    try:
        yield _current.get()
    finally:
        _current.reset(token)
        gc.collect()  # a network in a reference cycle would keep the group too
        dist.destroy_process_group()


def _backend(store: "dist.Store", rank: int, size: int) -> str:
    """Takes this rank's GPU. NCCL needs one for each rank; Gloo is slower, but lets them share."""
    gpu = "none"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    store.set(f"gpu/{rank}", gpu)
    gpus = {store.get(f"gpu/{each}") for each in range(size)} - {b"none"}
    return "cpu:gloo,cuda:nccl" if len(gpus) == size and dist.is_nccl_available() else "gloo"
