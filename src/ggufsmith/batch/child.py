"""The child process that performs a job's steps for local.py. It never outlives a run that is killed."""

import logging
import sys
from contextlib import nullcontext
from typing import Any

from ggufsmith.base.child_process import Parent
from ggufsmith.base.errors import explain
from ggufsmith.base.machine import Resources
from ggufsmith.base.progress import log, show_progress
from ggufsmith.batch.actions import perform
from ggufsmith.batch.steps import Step
from ggufsmith.kernels.device_names import listed_devices


class _LogToParent(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.log(record.levelno, record.getMessage())


def _open_gpus(device: str) -> None:
    from ggufsmith.runtime.backend import open_backend

    for gpu in listed_devices(device):
        with open_backend(Resources(device=gpu)):
            pass


def _answer(request: dict[str, Any]) -> tuple[str, str] | None:
    """Performs a step or opens GPUs, and gives the message and the hint of any failure."""
    try:
        with show_progress() if "--progress" in sys.argv else nullcontext():
            if "gpus" in request:
                _open_gpus(request["gpus"])
            else:
                perform(Step.of(request["step"]))
    except Exception as error:
        return explain(error)
    return None


def main() -> None:
    parent = Parent()
    log.addHandler(_LogToParent(parent))
    log.setLevel(logging.INFO)
    parent.serve(_answer, interruptible=True)


if __name__ == "__main__":
    main()
