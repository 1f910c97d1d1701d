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
from typing import TYPE_CHECKING, Any, TextIO

from ggufsmith.base.system import host

if TYPE_CHECKING:
    from subprocess import Popen


class ChildStoppedError(Exception):
    """The child ended before it replied. A negative `code` is the signal that ended the child."""

    def __init__(self, code: int) -> None:
        super().__init__(f"was ended by signal {-code}" if code < 0 else f"exited with {code}")
        self.code = code


class ChildMemoryError(Exception):
    """The child took more memory than it may, and was killed."""


class Child:
    """The parent's side: `python -m module arguments`, which the next request starts if it is not running.

    A child in its `own_session` gets no signals from the terminal, even while it starts. One that takes
    more than `most_memory` bytes is killed.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        own_session: bool = False,
        most_memory: int | None = None,
    ) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._env = env
        self._own_session = own_session
        self._most_memory = most_memory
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
                **(host.OWN_SESSION if self._own_session else {}),
            )
        try:
            return _exchange(self._process, request, on_log, self._watch_memory)
        except BaseException:
            self.close()  # or the reply to an interrupted request would answer the next request
            raise

    def _watch_memory(self) -> None:
        if self._most_memory and self._process and _memory_of(self._process.pid) > self._most_memory:
            raise ChildMemoryError

    def close(self) -> None:
        """Kills the child, closes its pipes and waits for it."""
        if self._process is None:
            return
        self._process.kill()
        with suppress(OSError), self._process:  # a broken pipe, which Windows calls an invalid argument
            self._process = None


def _plain(value: object) -> object:
    """What JSON has in place of a value that it cannot hold, such as the bytes in a table's message."""
    return dict(value) if isinstance(value, Mapping) else str(value)


def _memory_of(pid: int) -> int:
    """The bytes that a process and its children hold. A Windows venv's Python starts the real one."""
    import psutil

    with suppress(psutil.Error):  # it has just ended
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0


def _exchange(
    process: "Popen[str]",
    request: object,
    on_log: Callable[[int, str], object] | None,
    meanwhile: Callable[[], None],
) -> Any:
    from ggufsmith.base.waiting import interruptibly

    assert process.stdin and process.stdout
    with suppress(OSError):  # the child has ended, which reading shows
        print(json.dumps(request, default=_plain), file=process.stdin, flush=True)
    while line := interruptibly(process.stdout.readline, meanwhile):
        if not line.endswith("\n"):  # the child died while it wrote
            break
        message = json.loads(line)
        if "reply" in message:
            return message["reply"]
        if on_log:
            on_log(*message["log"])
    raise ChildStoppedError(process.wait())


class Parent:
    """The child's side. It takes over standard input and output. Whatever else is printed goes to stderr."""

    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        # On Windows, a library that looks at standard input as it loads would wait for its reader.
        self._requests = os.fdopen(os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def serve(self, answer: Callable[[Any], object], *, interruptible: bool = False) -> None:
        """Replies to each request until the parent closes the pipe, or dies.

        An `interruptible` child then ends at once, in the middle of any request. That takes a thread.
        """
        for line in _lines_or_exit(self._requests) if interruptible else self._requests:
            self._send({"reply": answer(json.loads(line))})

    def log(self, level: int, text: str) -> None:
        self._send({"log": [level, text]})

    def _send(self, message: Mapping[str, object]) -> None:
        self._pipe.write(f"{json.dumps(message)}\n")
        self._pipe.flush()


def _lines_or_exit(requests: TextIO) -> Iterator[str]:
    """The lines of the requests. A thread reads them, and ends the process when their pipe closes."""
    from queue import SimpleQueue

    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in requests:
            lines.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        yield lines.get()
