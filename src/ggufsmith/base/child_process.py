"""A Python child process that answers requests, in lines of JSON over its standard input and output.

The child's side imports this module too, so what not every child needs is imported where it is used.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subprocess import Popen


class ChildStoppedError(Exception):
    """The child ended before it replied. A negative `code` is the signal that ended the child."""

    def __init__(self, code: int) -> None:
        super().__init__(f"was ended by signal {-code}" if code < 0 else f"exited with {code}")
        self.code = code


class Child:
    """The parent's side: `python -m module arguments`, which the next request starts if it is not running.

    A child in its `own_session` gets no signals from the terminal, even while it starts.
    """

    def __init__(
        self, module: str, *arguments: str, env: Mapping[str, str] | None = None, own_session: bool = False
    ) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._env = env
        self._own_session = own_session
        self._process: Popen[str] | None = None

    def ask(self, request: object, on_log: Callable[[int, str], object] | None = None) -> Any:
        """Gives the reply to a request. `on_log` takes the level and text of what the child logs."""
        if self._process is None:
            import subprocess

            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=self._env,
                start_new_session=self._own_session,
            )
        try:
            return _exchange(self._process, request, on_log)
        except BaseException:
            self.close()  # or the reply to an interrupted request would answer the next request
            raise

    def close(self) -> None:
        """Kills the child, closes its pipes and waits for it."""
        if self._process is None:
            return
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            self._process = None


def _plain(value: object) -> object:
    """What JSON has in place of a value that it cannot hold, such as the bytes in a table's message."""
    return dict(value) if isinstance(value, Mapping) else str(value)


def _exchange(process: "Popen[str]", request: object, on_log: Callable[[int, str], object] | None) -> Any:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        print(json.dumps(request, default=_plain), file=process.stdin, flush=True)
    for line in process.stdout:
        if not line.endswith("\n"):  # the child died while it wrote
            break
        message = json.loads(line)
        if "reply" in message:
            return message["reply"]
        if on_log:
            on_log(*message["log"])
    raise ChildStoppedError(process.wait())


class Parent:
    """The child's side. It takes over standard output, so that whatever else is printed goes to stderr."""

    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def serve(self, answer: Callable[[Any], object], *, interruptible: bool = False) -> None:
        """Replies to each request until the parent closes the pipe, or dies.

        An `interruptible` child then ends at once, in the middle of any request. That takes a thread.
        """
        for line in _lines_or_exit() if interruptible else sys.stdin:
            self._send({"reply": answer(json.loads(line))})

    def log(self, level: int, text: str) -> None:
        self._send({"log": [level, text]})

    def _send(self, message: Mapping[str, object]) -> None:
        self._pipe.write(f"{json.dumps(message)}\n")
        self._pipe.flush()


def _lines_or_exit() -> Iterator[str]:
    """The lines of standard input. A thread reads them, and ends the process when the input closes."""
    from queue import SimpleQueue

    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        yield lines.get()
