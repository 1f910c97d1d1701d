"""The entry point. It imports little, so that a signal is in its hands from the start."""

import gc
import os
import signal
import sys
from types import FrameType

from ggufsmith.base.system import host


class _Stopped(BaseException):
    """A signal, as an exception that removes partial files on its way out."""


def _leave(number: int, frame: FrameType | None = None) -> None:
    os.write(2, b"stopped\n")
    os._exit(128 + number)  # without waiting for a download's threads


def main() -> None:
    received = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise _Stopped

    heeded = [number for number in host.STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    for number in heeded:
        signal.signal(number, _leave)  # there is nothing to remove yet
    gc.disable()  # what imports make is never garbage, and scanning it takes a fifth of a short command
    from ggufsmith.cli.running import load_commands, run

    commands = load_commands(sys.argv[1:2])
    gc.freeze()
    gc.enable()
    try:
        for number in heeded:
            signal.signal(number, stop)
        run(commands)
    finally:
        if received:  # a library that is being imported may have made another error of it
            _leave(received[0])
        gc.freeze()  # Python would spend a quarter of a second on collecting torch's objects as it exits
