"""The options that commands share."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import click

from ggufsmith.cli import printing
from ggufsmith.pipeline.options import CONTEXT, DEVICES

SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110}

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


class Strict(click.Command):
    """click would take the last of an option that is given twice, and drop the first in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for option, times in Counter(self.make_parser(ctx).parse_args([*args])[2]).items():
            if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                advice = " For several files, list them in a `batch` job." if option.name == "preset" else ""
                raise click.UsageError(
                    f"{option.opts[0]} is given {times} times, and takes one value.{advice}", ctx
                )
        return super().parse_args(ctx, args)


command = click.command(cls=Strict)


def together(*options: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def flag(name: str, help: str) -> Decorator:
    return click.option(name, is_flag=True, help=help)


def choice(name: str, choices: list[str], help: str) -> Decorator:
    return click.option(name, type=click.Choice(choices, case_sensitive=False), default=choices[0], help=help)


def show(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    click.echo(printing.as_json(result) if as_json else as_text(result))


model = click.argument("model")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
common = together(
    click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model."),
    json_flag,
)
threads = click.option("--threads", type=int, metavar="N", help="Default: one for each processor.")
force = flag("--force", "Replace an existing output.")
seed = click.option("--seed", type=int, default=0, help="For the text that the model writes.")
context = click.option("--context", type=int, default=CONTEXT, help="Tokens in a chunk.")
parse_special = click.option(
    "--parse-special/--no-parse-special",
    default=None,
    help="Read control tokens in a text as such. Default: where it holds rendered chats.",
)
activations = choice("--activations", ["int8", "float"], "int8 rounds them as llama.cpp does on a CPU.")
cache_type = choice("--cache-type", ["f16", "f32", "q8_0", "q4_0"], "The type of keys and values.")
machine = together(
    threads,
    choice("--device", list(DEVICES), "Where the model runs. auto takes a GPU that works."),
    click.option("--memory", metavar="SIZE", help="Such as 8GiB. Default: three quarters of the machine's."),
)
running = together(
    click.option("--lora", multiple=True, metavar="FILE[:SCALE]", help="A GGUF adapter to apply."),
    click.option("--override-kv", multiple=True, metavar="KEY=TYPE:VALUE", help="Set a metadata key."),
    click.option("--rope-freq-base", type=float, metavar="X", help="Override RoPE's base."),
    click.option("--rope-freq-scale", type=float, metavar="X", help="Multiply positions by this."),
    machine,
)
editing = together(
    click.option("--name", metavar="NAME", help="The name that programs show for the model."),
    click.option("--set", "metadata", multiple=True, metavar="KEY=[TYPE:]VALUE", help="Set a metadata key."),
    click.option("--chat-template", metavar="FILE", help="A Jinja file, in place of the model's template."),
)
split_max_size = click.option(
    "--split-max-size", metavar="SIZE", help="Write shards of at most this size, such as 48GB."
)
modelfile = flag("--modelfile", "Write an Ollama Modelfile beside the output.")
converting = together(
    click.option(
        "-o", "--output", metavar="OUT", help="A file or folder. Default: <Model>-<TYPE>.gguf here."
    ),
    click.option("--base", metavar="MODEL", help="For an adapter. Default: the base that it names."),
    click.option("--split-rule", metavar="NAME", help="llama.cpp's word-split rule, if not recognised."),
    click.option(
        "--accept-difference",
        "accept_differences",
        multiple=True,
        metavar="NAME",
        help="Write the file, though it cannot express this setting.",
    ),
    flag("--pad-embeddings", "Add rows for tokens that have none."),
    click.option("--mtp/--no-mtp", default=True, help="Keep the layers for multi-token prediction."),
    editing,
    split_max_size,
    modelfile,
    force,
)
