"""Runs steps on this machine, one at a time, in a process of their own: one that runs out of memory or
crashes takes no other with it."""

import heapq
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict

from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.batch.steps import Failure, Step


class Runner:
    """`note` takes the level and the text of whatever a step logs."""

    def __init__(self, note: Callable[[int, str], object], env: Mapping[str, str] | None = None) -> None:
        self._note, self._env = note, env
        self._child: subprocess.Popen[str] | None = None

    def run(self, step: Step) -> Failure | None:
        flags = ["--progress"] if progress_is_shown() else []
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", "-m", "ggufsmith.batch.child", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._env,
        )
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(step)), file=child.stdin, flush=True)
        for message in (json.loads(line) for line in child.stdout or () if line.endswith("\n")):
            if "note" not in message:
                return Failure(*message["failure"]) if message["failure"] else None
            self._note(*message["note"])
        code = child.wait()
        self.close()
        return Failure(
            "its process " + (f"was ended by signal {-code}" if code < 0 else f"exited with {code}"),
            "If the system ran out of memory, lower --memory. Running the job again resumes it.",
        )

    def close(self) -> None:
        if self._child:
            self._child.kill()
            with suppress(BrokenPipeError), self._child:  # closes its pipes, and waits for it
                self._child = None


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
