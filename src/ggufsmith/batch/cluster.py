"""Runs steps on a dask.distributed cluster whose workers share this machine's storage."""

import logging
import os
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.machine import Resources, cache_folder
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.batch.gpu_groups import GpuUsers, gpu_groups
from ggufsmith.batch.local import Runner
from ggufsmith.batch.steps import Failure, Step
from ggufsmith.cache.store import size_limit

try:
    import distributed
except ImportError as error:
    raise UnsupportedError(
        "--scheduler needs Dask", "Install it: pip install 'ggufsmith[cluster]'"
    ) from error

_CONNECTING_SECONDS = 10
_AGAIN = "Running the job again resumes it."
_GPU_USERS = GpuUsers()  # on a worker


def run_on_worker(step: Step, cache: dict[str, str]) -> tuple[Failure | None, list[tuple[int, str]]]:
    """A worker with several threads runs as many steps at once, which share its processors and memory.

    They also share the GPUs that --device lists, which are those of the worker's machine.
    """
    state = distributed.get_worker().state
    machine = Resources(device=step.arguments["device"])
    declared = [amount for name, amount in state.total_resources.items() if name.lower() == "memory"]
    share = int(declared[0] if declared else machine.memory_budget) // state.nthreads
    defaults = {"threads": max(1, machine.thread_count // state.nthreads), "memory": max(share, step.memory)}
    # Dask's setting makes every large array a call to the system.
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"} | cache
    notes: list[tuple[int, str]] = []
    runner = Runner(lambda *note: notes.append(note), env, shows_progress=True)
    groups = gpu_groups(machine.device, state.nthreads)
    with _GPU_USERS.least_used(groups) as device, closing(runner):
        arguments = defaults | step.arguments | {"device": device}
        return runner.run(replace(step, arguments=arguments)), notes


class Cluster:
    """A step asks for those of the resources `memory` and `GPU` that any worker declares. It fails when no
    worker that could take it has been there for `patience` seconds, since Dask would keep it for ever."""

    def __init__(self, address: str, patience: float) -> None:
        connect: Any = distributed.Client
        try:
            self._client = connect(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {error}",
                "Give the address that `dask scheduler` printed, such as tcp://127.0.0.1:8786.",
            ) from error
        self._patience = patience
        self._steps: dict[str, tuple[Step, int]] = {}
        self._futures: dict[str, tuple[Any, dict[str, int]]] = {}
        self._waiting_since: dict[str, float] = {}
        self._cache = {
            "GGUFSMITH_CACHE": str(cache_folder("").absolute()),
            "GGUFSMITH_CACHE_LIMIT": str(size_limit()),
        }

    def close(self) -> None:
        with distributed.utils.silence_logging_cmgr(
            logging.CRITICAL
        ):  # a traceback, if the scheduler is gone
            self._client.close()

    def submit(self, step: Step, rank: int) -> None:
        self._steps[step.name] = step, rank

    def _send(self, step: Step, rank: int, workers: list[dict[str, float]]) -> None:
        needs = {"memory": step.memory, "gpu": int(step.gpu)}
        asked = {
            name: needs[name.lower()] for worker in workers for name in worker if needs.get(name.lower())
        }
        future = self._client.submit(
            run_on_worker, step, self._cache, resources=asked, priority=-rank, pure=False
        )
        self._futures[step.name] = future, asked

    def _stranded(self, name: str, workers: list[dict[str, float]]) -> Failure | None:
        asked = self._futures[name][1] if name in self._futures else {}
        if any(all(worker.get(key, 0) >= amount for key, amount in asked.items()) for worker in workers):
            self._waiting_since.pop(name, None)
            return None
        needs = [
            format_size(n) + " of memory" if key.lower() == "memory" else "a GPU" for key, n in asked.items()
        ]
        worker = f"worker with {' and '.join(needs)}" if needs else "worker"
        if name not in self._waiting_since:
            log.info(f"{name} is waiting for a {worker}")
        if time.monotonic() - self._waiting_since.setdefault(name, time.monotonic()) < self._patience:
            return None
        return Failure(f"no {worker} came in {self._patience:g} s", f"Start one, or raise --wait. {_AGAIN}")

    def _outcome(self, name: str) -> Failure | None:
        try:
            failure, notes = self._futures[name][0].result()
        except distributed.KilledWorker:
            return Failure("each worker that took it died", f"Give the workers more memory. {_AGAIN}")
        except Exception as error:  # Dask passes on whatever went wrong, there or on the way
            return Failure(
                f"the cluster failed: {error!r}", f"Is ggufsmith installed on the workers? {_AGAIN}"
            )
        for level, text in notes:
            log.log(level, f"{name}: {text}")
        log.info(f"{name}: {'failed' if failure else 'done'}")
        return failure  # type: ignore[no-any-return]

    def _workers(self) -> list[dict[str, float]]:
        """What each declares."""
        found = self._client.scheduler_info(n_workers=-1) if self._client.status == "running" else None
        return [worker["resources"] for worker in found["workers"].values()] if found else []

    def _ended(self) -> tuple[str, Failure | None] | None:
        for name, (future, _) in self._futures.items():
            if future.done():
                return name, self._outcome(name)
        if self._client.status != "running":
            return next(iter(self._steps)), Failure("the scheduler is gone", f"Start it. {_AGAIN}")
        workers = self._workers()
        for name, (step, rank) in self._steps.items():
            if workers and name not in self._futures:
                self._send(step, rank, workers)
            if failure := self._stranded(name, workers):
                return name, failure
        return None

    def next_result(self) -> tuple[str, Failure | None]:
        while True:
            with suppress(OSError):  # the scheduler's connection; the client's status will tell
                if ended := self._ended():
                    del self._steps[ended[0]]
                    self._futures.pop(ended[0], None)  # which withdraws it
                    return ended
            time.sleep(0.2)
