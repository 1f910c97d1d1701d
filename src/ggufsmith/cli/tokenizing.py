"""The `tokenize` command. It is apart from the others so that it can start without them."""

from typing import Any

import click

from ggufsmith.cli.options import command, model, revision, show
from ggufsmith.pipeline.tokenize import tokenize_file


@command(tokenize_file)
@model
@click.option(
    "-f",
    "--file",
    "text",
    required=True,
    metavar="TEXT",
    help="The text to tokenize: a UTF-8 file, taken byte for byte.",
)
@click.option("--special/--no-special", default=True, help="Add BOS and EOS, and parse control tokens.")
@revision
def tokenize(as_json: bool, **options: Any) -> None:
    """Print the token ids that llama.cpp gives a text."""
    show({"ids": tokenize_file(**options)}, as_json, lambda result: " ".join(map(str, result["ids"])))
