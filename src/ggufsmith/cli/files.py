"""The commands that check a GGUF file or rewrite it."""

from collections import defaultdict
from itertools import groupby
from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.cli import printing
from ggufsmith.cli.options import command, flag, model, show
from ggufsmith.pipeline.files import edit_model, merge_model, split_model
from ggufsmith.pipeline.options import GROUPS
from ggufsmith.pipeline.verify import TensorDeviation, Verification, verify_model

_MOST_FINDINGS = 12

output = click.option(
    "-o", "--output", metavar="OUT", help="A file or folder. Default: the model's name, here."
)


def _verification_text(result: Verification) -> str:
    """The first findings of each check and, of the tensors, the worst of each type."""
    checks = []
    for check, findings in groupby(result.checks, lambda finding: finding.check):
        rows = [(check, str(finding.status), finding.detail or "") for finding in findings]
        checks += rows[:_MOST_FINDINGS]
        if rest := rows[_MOST_FINDINGS:]:
            checks.append((check, "", f"and {len(rest)} more, which --json lists"))
    text = printing.table(checks)
    by_type: dict[str, list[TensorDeviation]] = defaultdict(list)
    for tensor in result.tensors:
        by_type[tensor.type].append(tensor)
    worsts = [("type", "tensors", "largest error", "plain rounding", "in")]
    for type, group in by_type.items():
        worst = max(group, key=lambda tensor: tensor.error)
        worsts.append(
            (type, f"{len(group):7}", f"{worst.error:13.2%}", f"{worst.expected:14.2%}", worst.name)
        )
    return f"{text}\n\n{printing.table(worsts)}" if by_type else text


@command(verify_model, *GROUPS)
@model
@click.option("--reference", metavar="MODEL", help="Also compare it with the model that it was made from.")
@click.option("--llama-cpp", metavar="FOLDER", help="Also run it in this build, and compare the results.")
def verify(as_json: bool, **options: Any) -> None:
    """Check a GGUF file for what llama.cpp would refuse or misread."""
    result = verify_model(**options)
    show(result, as_json, _verification_text)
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
    show(split_model(**options), as_json, printing.model_file_text)


@command(merge_model, *GROUPS)
@model
@output
def merge(as_json: bool, **options: Any) -> None:
    """Join shards into one GGUF file, given any of them."""
    show(merge_model(**options), as_json, printing.model_file_text)


@command(edit_model, *GROUPS)
@model
@click.option("-o", "--output", metavar="OUT", help="The file or folder for the changed copy.")
@flag("--in-place", "Replace the file itself, once the changed copy is complete.")
@click.option("--remove", multiple=True, metavar="KEY", help="Remove a metadata key.")
def edit(as_json: bool, **options: Any) -> None:
    """Change a GGUF file's metadata, and leave its tensors as they are."""
    show(edit_model(**options), as_json, printing.model_file_text)
