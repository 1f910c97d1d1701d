"""Generates docs/reference/options.md from the commands and their option groups. `make docs` runs it."""

import re
from pathlib import Path

import click

from ggufsmith.cli.commands import commands

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "options.md"

INTRODUCTION = """\
# Options

<!-- `make docs` generates this page from the commands. Change the options' help in the source, and not here. -->

This page lists every option of every command, in the groups that `--help` shows. [Commands](commands.md) explains how they behave.
Each command's [Python function](python.md) takes the options as keywords, with underscores for hyphens. Where a keyword has another name, the option's row gives it.
A repeatable option takes a list in Python. Every command also takes `--json`, which prints the result as one JSON object."""

BENCHMARK_FLAGS = "hellaswag", "winogrande", "multiple_choice"


def cell(text):
    return text.replace("|", "\\|")


def python_note(option):
    if option.name in BENCHMARK_FLAGS:
        return f'In Python: `evaluate_tasks(kind="{option.name.replace("_", "-")}")`.'
    keywords = {flag[2:].replace("-", "_") for flag in option.opts if flag.startswith("--")}
    return "" if keywords == {option.name} else f"In Python: `{option.name}`."


def row(option, context):
    flags, _ = option.get_help_record(context)
    default = option.get_default(context)
    if option.is_flag:
        default = option.opts[0] if default is True else None
    notes = [
        re.sub(r"(\S*<\w+>\S*?)(?=\.?(\s|$))", r"`\1`", option.help),
        f"Default: `{default}`." if isinstance(default, str | int | float) else "",
        "Repeatable." if option.multiple else "",
        "Required." if option.required else "",
        python_note(option),
    ]
    return f"| `{cell(flags)}` | {cell(' '.join(filter(None, notes)))} |"


def command_section(name, command, first_use):
    """`first_use` has the command under which each group of options was listed first."""
    context = click.Context(command, info_name=name)
    yield f"## {name}"
    usage = " ".join(["ggufsmith", name, *command.collect_usage_pieces(context)])
    yield f"{command.help} The usage is `{usage}`, and the Python function is `{command.function.__name__}`."
    repeated = []
    for title, options in command.sections(context).items():
        if title == "General":
            continue
        rows = "\n".join(row(option, context) for option in options)
        first = first_use.setdefault((title, rows), name)
        if first == name or title == "Main options":
            yield f"| {title.lower()} | meaning |\n|---|---|\n{rows}"
        else:
            repeated.append(f'"{title}" of [`{first}`](#{first})')
    if repeated:
        yield f"`{name}` also takes these groups of options: {', '.join(repeated)}."


def options_page():
    first_use = {}
    sections = (
        part
        for name, command in commands.commands.items()
        for part in command_section(name, command, first_use)
    )
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(options_page(), encoding="utf-8")
