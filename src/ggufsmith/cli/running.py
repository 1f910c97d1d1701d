"""Runs a command: its notes, errors and exit codes."""

import logging
import os
import sys
from importlib import import_module

import click

from ggufsmith.base.errors import GgufsmithError, explain
from ggufsmith.base.progress import log, show_progress
from ggufsmith.base.system import host
from ggufsmith.base.tables import printable
from ggufsmith.cli.options import SETTINGS
from ggufsmith.cli.printing import spell_out_what_streams_lack

# The module of each command that may take less time to run than all commands take to import.
_QUICK_COMMANDS = {
    "inspect": "inspecting",
    "tokenize": "tokenizing",
    "split": "files",
    "merge": "files",
    "edit": "files",
}


def _say(kind: str, text: str) -> None:
    click.echo(printable(f"{kind}: {host.readable(text)}"), err=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        _say(kind, record.getMessage())


def load_commands(first: list[str]) -> click.Group:
    """The commands, or only the one that the `first` argument names if that is a quick one."""
    name = first[0] if first else ""
    if name in _QUICK_COMMANDS:
        module = import_module(f"ggufsmith.cli.{_QUICK_COMMANDS[name]}")
        return click.Group(commands=[getattr(module, name)], context_settings=SETTINGS)
    from ggufsmith.cli.commands import commands

    return commands


def run(commands: click.Group) -> None:
    spell_out_what_streams_lack()
    # On Windows the Hub's cache usually has no links, which costs a model's one download nothing.
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")
    log.addHandler(_Notes())
    log.setLevel(logging.INFO)
    try:
        with show_progress():
            # On Windows, click would expand a `*` or a `%NAME%` in any argument, even in a prompt.
            commands.main(prog_name="ggufsmith", windows_expand_args=False)
    except (GgufsmithError, MemoryError, OSError) as error:
        message, hint = explain(error)
        _say("error", message)
        if hint:
            _say("hint", hint)
        sys.exit(getattr(error, "exit_code", 1))
