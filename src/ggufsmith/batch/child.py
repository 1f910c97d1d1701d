"""The child process that performs a job's steps for local.py. It never outlives a run that is killed."""

import logging
import sys
from contextlib import nullcontext
from typing import Any

from ggufsmith.base.child_process import Parent
from ggufsmith.base.errors import explain
from ggufsmith.base.progress import log, show_progress
from ggufsmith.batch.actions import perform
from ggufsmith.batch.steps import Step


class _LogToParent(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.log(record.levelno, record.getMessage())


def _perform(fields: dict[str, Any]) -> tuple[str, str] | None:
    """Performs the step with those fields, and gives the message and the hint of any failure."""
    try:
        with show_progress() if "--progress" in sys.argv else nullcontext():
            perform(Step(**fields))
    except Exception as error:
        return explain(error)
    return None


def main() -> None:
    parent = Parent()
    log.addHandler(_LogToParent(parent))
    log.setLevel(logging.INFO)
    parent.serve(_perform, interruptible=True)


if __name__ == "__main__":
    main()
