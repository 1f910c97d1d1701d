"""The entry point: notes, errors, signals and exit codes."""

import gc
import logging
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from ggufsmith.base.errors import GgufsmithError, explain
from ggufsmith.base.progress import log, show_progress
from ggufsmith.cli.options import SETTINGS
from ggufsmith.cli.printing import printable


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        click.echo(printable(f"{kind}: {record.getMessage()}"), err=True)


class _Stopped(BaseException):
    """A signal, as an exception that removes partial files on its way out."""

    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise _Stopped(number)


def _fail(message: str, hint: str, code: int = 1) -> NoReturn:
    click.echo(printable(f"error: {message}"), err=True)
    if hint:
        click.echo(printable(f"hint: {hint}"), err=True)
    sys.exit(code)


def _commands() -> click.Group:
    """Importing them all takes longer than `inspect` takes to run."""
    if sys.argv[1:2] == ["inspect"]:
        from ggufsmith.cli.inspecting import inspect

        return click.Group(commands=[inspect], context_settings=SETTINGS)
    from ggufsmith.cli.commands import commands

    return commands


def main() -> None:
    commands = _commands()
    gc.freeze()  # what the imports made is never garbage, and scanning it takes a tenth of a short command
    log.addHandler(_Notes())
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        with show_progress():
            commands.main(prog_name="ggufsmith")
    except (GgufsmithError, MemoryError, OSError) as error:
        _fail(*explain(error), getattr(error, "exit_code", 1))
    except _Stopped as stopped:
        click.echo("stopped", err=True)
        os._exit(128 + stopped.number)  # without waiting for a download's threads
