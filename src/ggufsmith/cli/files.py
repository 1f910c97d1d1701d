"""The commands that check a GGUF file or rewrite it."""

from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.cli.options import command, flag, model, show
from ggufsmith.pipeline.files import edit_model, merge_model, split_model
from ggufsmith.pipeline.options import GROUPS
from ggufsmith.pipeline.verify import verify_model

output = click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="The file or folder to write. Default: the model's name, in the current folder.",
)


@command(verify_model, *GROUPS)
@model
@click.option(
    "--reference", metavar="MODEL", help="Also compare the file with the model that it was made from."
)
@click.option(
    "--llama-cpp",
    metavar="FOLDER",
    help="Also run the file in this build of llama.cpp, and compare the results.",
)
def verify(as_json: bool, **options: Any) -> None:
    """Check a GGUF file for what llama.cpp would refuse or misread."""
    result = verify_model(**options)
    show(result, as_json)
    if failed := [check for check in result.checks if check.status == "failed"]:
        more = f" (and {len(failed) - 1} more)" if failed[1:] else ""
        raise GgufsmithError(
            f"{options['model']} failed: {failed[0].detail}{more}",
            "Try a newer llama.cpp."
            if failed[0].check.startswith("llama.cpp")
            else "Convert the model again, or correct its metadata with `edit`.",
        )


@command(split_model, *GROUPS)
@model
@output
@click.option("--split-max-tensors", type=int, metavar="N", help="Write shards of at most this many tensors.")
def split(as_json: bool, **options: Any) -> None:
    """Write a GGUF file as shards."""
    show(split_model(**options), as_json)


@command(merge_model, *GROUPS)
@model
@output
def merge(as_json: bool, **options: Any) -> None:
    """Join shards into one GGUF file, given any of them."""
    show(merge_model(**options), as_json)


@command(edit_model, *GROUPS)
@model
@click.option("-o", "--output", metavar="OUT", help="The file or folder for the changed copy.")
@flag("--in-place", "Replace the file itself, once the changed copy is complete.")
@click.option("--remove", multiple=True, metavar="KEY", help="Remove a metadata key.")
def edit(as_json: bool, **options: Any) -> None:
    """Change a GGUF file's metadata, and leave its tensors as they are."""
    show(edit_model(**options), as_json)
