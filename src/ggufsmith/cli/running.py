"""Runs a command: its notes, errors and exit codes."""

import gc
import logging
import sys

import click

from ggufsmith.base.errors import GgufsmithError, explain
from ggufsmith.base.progress import log, show_progress
from ggufsmith.cli.options import SETTINGS
from ggufsmith.cli.printing import printable


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        click.echo(printable(f"{kind}: {record.getMessage()}"), err=True)


def load_commands(first: list[str]) -> click.Group:
    """Importing them all takes longer than `inspect` takes to run."""
    if first == ["inspect"]:
        from ggufsmith.cli.inspecting import inspect

        return click.Group(commands=[inspect], context_settings=SETTINGS)
    from ggufsmith.cli.commands import commands

    return commands


def run(commands: click.Group) -> None:
    gc.freeze()  # what the imports made is never garbage, and scanning it takes a tenth of a short command
    log.addHandler(_Notes())
    log.setLevel(logging.INFO)
    try:
        with show_progress():
            commands.main(prog_name="ggufsmith")
    except (GgufsmithError, MemoryError, OSError) as error:
        message, hint = explain(error)
        click.echo(printable(f"error: {message}"), err=True)
        if hint:
            click.echo(printable(f"hint: {hint}"), err=True)
        sys.exit(getattr(error, "exit_code", 1))
