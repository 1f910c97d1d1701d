"""Runs steps on this machine, one at a time, in a child process.

A step that crashes or runs out of memory takes no other step with it.
"""

import heapq
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict

from ggufsmith.base.child_process import Child, ChildStoppedError
from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.batch.steps import Failure, Step


class _SharedChild(Child):
    """A child that one thread may close while another waits for its reply."""

    def __init__(self, *arguments: str, env: Mapping[str, str] | None) -> None:
        super().__init__("ggufsmith.batch.child", *arguments, env=env)
        self._closing = threading.Lock()

    def close(self) -> None:
        with self._closing:
            super().close()


class Runner:
    """A child process for steps. `on_log` takes the level and the text of whatever a step logs."""

    def __init__(
        self,
        on_log: Callable[[int, str], object],
        env: Mapping[str, str] | None = None,
        *,
        shows_progress: bool,
    ) -> None:
        flags = ["--progress"] if shows_progress else []
        self._child = _SharedChild(*flags, env=env)
        self._on_log = on_log
        self._is_closed = False

    def open_gpus(self, device: str) -> Failure | None:
        """Opens and checks each GPU that `device` lists, as the first step on them would."""
        return self._ask({"gpus": device})

    def run(self, step: Step) -> Failure | None:
        return self._ask({"step": asdict(step)})

    def _ask(self, request: Mapping[str, object]) -> Failure | None:
        if self._is_closed:  # a worker's thread may come with one more step
            return Failure("the job was stopped", "Running the job again resumes it.")
        try:
            failure = self._child.ask(request, self._on_log)
        except ChildStoppedError as stopped:
            return Failure(
                f"its process {stopped}",
                "If the system ran out of memory, lower --memory. Running the job again resumes it.",
            )
        if failure is None:
            return None
        self._child.close()  # after a fault on a GPU, all later work of that process would fail too
        return Failure(*failure)

    def close(self) -> None:
        self._is_closed = True
        self._child.close()


class Local(Runner):
    def __init__(self) -> None:
        super().__init__(log.log, shows_progress=progress_is_shown())
        self._ready: list[tuple[int, Step]] = []

    def submit(self, step: Step, rank: int) -> None:
        heapq.heappush(self._ready, (rank, step))

    def next_result(self) -> tuple[str, Failure | None]:
        _, step = heapq.heappop(self._ready)
        log.info(step.title)
        return step.name, self.run(step)
