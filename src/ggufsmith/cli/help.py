"""The layout of --help: examples first, and then the options or the commands in groups."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from ggufsmith.cli.examples import EXAMPLES

MAIN = "Main options"
PUBLISHING = "Publishing"
GENERAL = "General"
_FEWEST_IN_A_SECTION = 3  # fewer options than this join the main ones
_COMMAND_SECTIONS = {
    "Make files": ("quantize", "convert", "imatrix", "batch"),
    "Measure a model": ("evaluate", "compare", "perplexity", "passkey", "acceptance"),
    "Run a model": ("generate", "embed", "rerank", "tokenize"),
    "Check or change a GGUF file": ("inspect", "verify", "edit", "split", "merge"),
    "About this installation": ("list", "doctor", "cache"),
}


class SectionOption(click.Option):
    """An option that --help lists under the heading `section`. Any other option is a main one."""

    def __init__(self, *args: Any, section: str, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.section = section


def _write_examples(name: str, formatter: click.HelpFormatter) -> None:
    """Each command stays on one line, so that it can be pasted."""
    with formatter.section("Examples"):
        for purpose, arguments in EXAMPLES[name]:
            formatter.write(f"  # {purpose}\n  ggufsmith {arguments}\n")


def _help_row(option: click.Parameter, ctx: click.Context) -> tuple[str, str]:
    flags, text = option.get_help_record(ctx) or ("", "")
    return flags, f"{text}  [repeatable]" if option.multiple else text


def _write_options(
    title: str, options: Iterable[click.Parameter], ctx: click.Context, formatter: click.HelpFormatter
) -> None:
    with formatter.section(title):
        formatter.write_dl([_help_row(option, ctx) for option in options])


class DocumentedCommand(click.Command):
    """A command that passes its options to the API's `function`."""

    function: Callable[..., object]

    def sections(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        """The options by heading, in the order of --help."""
        sections: dict[str, list[click.Option]] = {MAIN: []}
        for option in self.params:
            if isinstance(option, click.Option):
                sections.setdefault(getattr(option, "section", MAIN), []).append(option)
        for title in [*sections]:
            if title not in (MAIN, GENERAL) and len(sections[title]) < _FEWEST_IN_A_SECTION:
                sections[MAIN] += sections.pop(title)
        if help_option := self.get_help_option(ctx):
            sections[GENERAL].append(help_option)
        titles = sorted(sections, key=lambda title: title in (PUBLISHING, GENERAL))
        return {title: sections[title] for title in titles if sections[title]}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_examples(self.name or "", formatter)
        for title, options in self.sections(ctx).items():
            _write_options(title, options, ctx, formatter)


class Commands(click.Group):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_examples("", formatter)
        for title, names in _COMMAND_SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:<10}", self.commands[name].help or "") for name in names])
        _write_options("Options", self.get_params(ctx), ctx, formatter)
