"""Runs a command: its notes, errors and exit codes."""

import logging
import sys
from importlib import import_module

import click

from ggufsmith.base.errors import GgufsmithError, explain
from ggufsmith.base.progress import log, show_progress
from ggufsmith.cli.options import SETTINGS
from ggufsmith.cli.printing import printable

# The module of each command that may take less time to run than all commands take to import.
_QUICK_COMMANDS = {
    "inspect": "inspecting",
    "tokenize": "tokenizing",
    "split": "files",
    "merge": "files",
    "edit": "files",
}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        click.echo(printable(f"{kind}: {record.getMessage()}"), err=True)


def load_commands(first: list[str]) -> click.Group:
    """The commands, or only the one that the `first` argument names if that is a quick one."""
    name = first[0] if first else ""
    if name in _QUICK_COMMANDS:
        module = import_module(f"ggufsmith.cli.{_QUICK_COMMANDS[name]}")
        return click.Group(commands=[getattr(module, name)], context_settings=SETTINGS)
    from ggufsmith.cli.commands import commands

    return commands


def run(commands: click.Group) -> None:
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
