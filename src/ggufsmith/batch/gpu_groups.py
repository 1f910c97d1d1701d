"""Divides a machine's GPUs, threads and memory among the steps that run on it at once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ggufsmith.base.machine import Resources, device_named
from ggufsmith.base.memory import UNLIMITED, MemoryBudget
from ggufsmith.kernels.device_names import listed_devices


def gpu_groups(device: str, steps_at_once: int) -> list[str]:
    """A value of --device for each step, or for each GPU if those are fewer. No two have a GPU in common."""
    gpus = listed_devices(device)
    count = min(steps_at_once, len(gpus))
    return [device_named(",".join(gpus[first::count])) for first in range(count)]


def share_of(machine: Resources, steps_at_once: int) -> dict[str, int]:
    """The options `threads` and `memory` for one of that many steps."""
    return {
        "threads": max(1, machine.thread_count // steps_at_once),
        "memory": machine.memory_budget // steps_at_once,
    }


@dataclass(frozen=True)
class _MemoryShare(MemoryBudget):
    """A step's share of the host's memory, beside a GPU that is used as under the job's `whole` budget."""

    whole: MemoryBudget = UNLIMITED

    def with_gpu(self, free: int, *, unified: bool, gpus: int = 1) -> MemoryBudget:
        return replace(self.whole.with_gpu(free, unified=unified, gpus=gpus), host=self.host)


def within_job(share: Resources, job_memory: int) -> Resources:
    """The resources of a step that has a `share` of a job's --memory.

    --memory also sizes a GPU's batches, and a file's last bits depend on those. So the GPU goes by the job's
    memory, which is the same however many steps share it.
    """
    resources = replace(share)
    whole = replace(share, memory=job_memory).working_memory
    resources.working_memory = _MemoryShare(share.working_memory.host, whole=whole)
    return resources


class GpuUsers:
    """Counts the steps that are using each GPU, for the threads of one worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: Counter[str] = Counter()

    @contextmanager
    def least_used(self, groups: list[str]) -> Iterator[str]:
        """Yields the group of GPUs that the fewest steps are using, and counts one more until the end."""
        with self._lock:
            group = min(groups, key=lambda each: self._users[each])
            self._users[group] += 1
        try:
            yield group
        finally:
            with self._lock:
                self._users[group] -= 1
