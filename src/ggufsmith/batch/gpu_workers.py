"""Runs steps side by side on this machine's GPUs, through a Dask cluster that lies within this process.

Whoever reaches a Dask port can run any code, and a machine with many GPUs often has many users. So the
scheduler and the workers are threads that talk through queues. A worker only waits for its child process,
which performs the steps and ends when this process does.
"""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import dask
import distributed
from distributed.comm import inproc

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.base.machine import Resources
from ggufsmith.base.progress import log
from ggufsmith.batch.gpu_groups import gpu_groups, share_of
from ggufsmith.batch.local import Runner
from ggufsmith.batch.steps import Failure, Step

_EXTENSION = "ggufsmith"
_DASK_SETTINGS: dict[str, object] = {
    # Dask always starts web servers. These settings leave them without any page.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # A job that was suspended, or that is uploading, keeps its cluster.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.idle-timeout": None,
    # Dask assigns a step when it is submitted, and stealing then moves it to a worker that is free.
    "distributed.scheduler.work-stealing": True,
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.worker.profile.enabled": False,
}


class _StepProcess:
    """One worker's child process, with its GPUs and its `share` of the threads and the memory."""

    def __init__(self, device: str, share: Mapping[str, int], job_memory: int) -> None:
        self._device = device
        self._share = share
        self._job_memory = job_memory
        self._subject = device
        self._runner = Runner(self._log, shows_progress=False)  # bars of several processes would overlap
        self.close = self._runner.close

    def _log(self, level: int, text: str) -> None:
        log.log(level, f"{self._subject}: {text}")

    def open_gpus(self) -> Failure | None:
        return self._runner.open_gpus(self._device)

    def run(self, step: Step) -> Failure | None:
        self._subject = step.title
        self._log(logging.INFO, f"started on {self._device}")
        arguments = {**step.arguments, **self._share, "device": self._device}
        failure = self._runner.run(replace(step, arguments=arguments, job_memory=self._job_memory))
        self._log(logging.INFO, "failed" if failure else "done")
        return failure


def _own_process() -> _StepProcess:
    process: _StepProcess = distributed.get_worker().extensions[_EXTENSION]
    return process


def _open_gpus() -> Failure | None:
    return _own_process().open_gpus()


def _run(step: Step) -> Failure | None:
    return _own_process().run(step)


def _start_cluster(workers: int) -> Any:
    # Dask would put the machine's address in the names of its queues, and look for a route to the internet
    # to learn that address.
    inproc.global_manager._ip = inproc.global_manager._ip or "127.0.0.1"
    local_cluster: Any = distributed.LocalCluster
    with dask.config.set(_DASK_SETTINGS):
        return local_cluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=False,
            protocol="inproc://",
            memory_limit=0,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )


class GpuWorkers(ExitStack):
    """That many workers, which divide the `machine` among them. Each runs one step at a time."""

    def __init__(self, machine: Resources, workers: int) -> None:
        super().__init__()
        self._names: dict[Any, str] = {}  # of the steps, by their futures
        try:
            self._start(machine, workers)
        except BaseException:
            self.close()
            raise

    def _start(self, machine: Resources, workers: int) -> None:
        devices = gpu_groups(machine.device, workers)
        share = share_of(machine, workers)

        dask_log = logging.getLogger("distributed")
        self.callback(dask_log.setLevel, dask_log.level)
        dask_log.setLevel(logging.CRITICAL)  # the cluster is ours, and its notes would mean nothing to a user
        cluster = self.enter_context(_start_cluster(len(devices)))
        connect: Any = distributed.Client
        self._client = self.enter_context(connect(cluster, set_as_default=False))
        as_completed: Any = distributed.as_completed
        self._ended = as_completed(loop=self._client.loop)

        openings = []
        for worker, device in zip(cluster.workers.values(), devices, strict=True):
            process = _StepProcess(device, share, machine.memory_budget)
            worker.extensions[_EXTENSION] = process
            self.callback(process.close)  # before the cluster closes, which waits for the running steps
            openings.append(self._client.submit(_open_gpus, workers=[worker.address], pure=False))

        # A worker whose GPU does not work would be free all the time, and so would take and fail most steps.
        for device, opening in zip(devices, openings, strict=True):
            if failure := opening.result():
                raise GgufsmithError(f"{device} cannot be used: {failure.message}", failure.hint)

    def submit(self, step: Step, rank: int) -> None:
        future = self._client.submit(_run, step, priority=-rank, pure=False)
        self._names[future] = step.name
        self._ended.add(future)

    def next_result(self) -> tuple[str, Failure | None]:
        future = next(self._ended)
        return self._names.pop(future), future.result()
