"""Runs steps on this machine, one at a time, in a child process.

A step that crashes or runs out of memory takes no other step with it.
"""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import asdict

from ggufsmith.base.child_process import Child, ChildStoppedError
from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.batch.steps import Failure, Step


class Runner:
    """A child process for steps. `on_log` takes the level and the text of whatever a step logs."""

    def __init__(self, on_log: Callable[[int, str], object], env: Mapping[str, str] | None = None) -> None:
        flags = ["--progress"] if progress_is_shown() else []
        self._child = Child("ggufsmith.batch.child", *flags, env=env)
        self._on_log = on_log

    def run(self, step: Step) -> Failure | None:
        try:
            failure = self._child.ask(asdict(step), self._on_log)
        except ChildStoppedError as stopped:
            return Failure(
                f"its process {stopped}",
                "If the system ran out of memory, lower --memory. Running the job again resumes it.",
            )
        return Failure(*failure) if failure else None

    def close(self) -> None:
        self._child.close()


class Local(Runner):
    def __init__(self) -> None:
        super().__init__(log.log)
        self._ready: list[tuple[int, Step]] = []

    def submit(self, step: Step, rank: int) -> None:
        heapq.heappush(self._ready, (rank, step))

    def next_result(self) -> tuple[str, Failure | None]:
        _, step = heapq.heappop(self._ready)
        log.info(step.name)
        return step.name, self.run(step)
