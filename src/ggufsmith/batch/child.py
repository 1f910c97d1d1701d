"""The process that performs steps. It reads one from each line of its input, and answers in lines of JSON.

It ends at once when its input closes, so that it never outlives a run that is killed.
"""

import json
import logging
import os
import queue
import signal
import sys
import threading
from contextlib import nullcontext

from ggufsmith.base.errors import explain
from ggufsmith.base.progress import log, show_progress
from ggufsmith.batch.actions import perform
from ggufsmith.batch.steps import Step


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent decides
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)

    def answer(**message: object) -> None:
        print(json.dumps(message), file=answers, flush=True)

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            answer(note=[record.levelno, record.getMessage()])

    log.addHandler(Notes())
    log.setLevel(logging.INFO)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            with show_progress() if "--progress" in sys.argv else nullcontext():
                perform(Step(**json.loads(lines.get())))
        except Exception as error:
            answer(failure=explain(error))
        else:
            answer(failure=None)


if __name__ == "__main__":
    main()
