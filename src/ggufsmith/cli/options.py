"""Makes a command from its function, with the options that groups declare for that function's parameters."""

from collections import Counter
from collections.abc import Callable
from inspect import signature
from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.base.options import Option, options_of
from ggufsmith.base.system import host
from ggufsmith.cli import printing
from ggufsmith.cli.help import GENERAL, MAIN, PUBLISHING, DocumentedCommand, SectionOption

SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110}

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]


class MissedGate(GgufsmithError):
    """A result is worse than was asked for."""

    exit_code = 3


class Strict(DocumentedCommand):
    """click would take the last of an option that is given twice, and drop the first in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for option, times in Counter(self.make_parser(ctx).parse_args([*args])[2]).items():
            if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                raise click.UsageError(f"{option.opts[0]} is given {times} times, and takes one value.", ctx)
        return super().parse_args(ctx, args)


def _derived(option: Option, default: Any, section: str) -> click.Option:
    names = [*option.flags, option.name]
    if option.scalars == [bool]:
        if default is not False:
            names[0] = f"{names[0]}/--no-{names[0][2:]}"
        return SectionOption(names, section=section, is_flag=True, default=default, help=option.help)
    type = click.Choice(option.choices, case_sensitive=False) if option.choices else option.scalars[-1]
    return SectionOption(
        names,
        section=section,
        type=type,
        default=default or None if option.is_list else default,
        multiple=option.is_list,
        metavar=option.metavar,
        help=option.help,
    )


def command(function: Callable[..., object], *groups: type[Any]) -> Callable[[Callback], click.Command]:
    """An option that the command declares itself takes the place of a group's. Each command has --json."""

    def make(callback: Callback) -> click.Command:
        name = callback.__name__.removesuffix("_command")  # which keeps a name apart from Python's own
        made = click.command(name, cls=Strict)(callback)
        made.function = function
        parameters = signature(function).parameters
        lacking = parameters.keys() - {own.name for own in made.params}
        made.params += [
            _derived(option, parameters[name].default, group.title)
            for group in groups
            for name, option in options_of(group).items()
            if name in lacking
        ]
        json_help = "Print the result as one JSON object."
        made.params.append(
            SectionOption(["--json", "as_json"], section=GENERAL, is_flag=True, help=json_help)
        )
        return made

    return make


def flag(name: str, help: str, section: str = MAIN) -> Decorator:
    return click.option(name, cls=SectionOption, section=section, is_flag=True, help=help)


def choice(name: str, choices: list[str], help: str) -> Decorator:
    return click.option(name, type=click.Choice(choices, case_sensitive=False), default=choices[0], help=help)


def show(result: Any, as_json: bool, as_text: Callable[[Any], str] = str) -> None:
    click.echo(printing.as_json(result) if as_json else as_text(result))


def models(name: str) -> Decorator:
    """An argument that takes several models, which may be given by wildcards."""
    return click.argument(
        name,
        nargs=-1,
        required=True,
        metavar="MODEL...",
        callback=lambda context, parameter, given: host.expand_wildcards(given),
    )


model = click.argument("model")
revision = click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model.")
delete_uploaded = flag(
    "--delete-uploaded", "Upload each file once it is finished, and then delete it here.", PUBLISHING
)
mmproj = click.option("--mmproj", metavar="FILE", help="The projector for images. Default: the model's own.")
