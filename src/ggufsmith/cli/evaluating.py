"""The `evaluate` and `acceptance` commands, and their results as text."""

import shutil
import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import click

from ggufsmith.base.errors import OptionError
from ggufsmith.cli.measuring import cache_type
from ggufsmith.cli.options import MissedGate, command, flag, mmproj, model, show
from ggufsmith.cli.printing import acceptance_rows, printable, reply_counts, table
from ggufsmith.data.tasks import FORMATS
from ggufsmith.evaluate.gate import Gate
from ggufsmith.evaluate.score import Accuracy, ChangedReply, Metrics, Replies
from ggufsmith.pipeline.acceptance import measure_acceptance
from ggufsmith.pipeline.evaluate import evaluate_replies, evaluate_tasks
from ggufsmith.pipeline.options import GROUPS

_MOST_SHOWN = 20
_MOST_LINES = 16


def _column(heading: str, text: str, width: int) -> list[str]:
    rows = [row for line in text.split("\n") for row in textwrap.wrap(printable(line), width) or [""]]
    return [heading, "-" * width, *rows[:_MOST_LINES], *(["…"] if rows[_MOST_LINES:] else [])]


def _side_by_side(changed: ChangedReply) -> str:
    texts = {"expected": changed.expected, "original": changed.reference_reply, "this file": changed.reply}
    shown = {heading: text for heading, text in texts.items() if text is not None}
    width = max(20, shutil.get_terminal_size((120, 0)).columns // len(shown) - 2)
    columns = [_column(heading, text, width) for heading, text in shown.items()]
    prompt = " ".join(changed.prompt.split())
    title = f"{changed.place}: {prompt[:200]}{'…' if prompt[200:] else ''}"
    return f"{printable(title)}\n{table(zip_longest(*columns, fillvalue=''))}"


def _replies_text(found: Replies) -> Iterator[str]:
    changed = found.changed or ()
    if not changed:
        ending = "."
    elif found.identical is not None:
        ending = ":"
    else:
        ending = "; these are not:"
    yield reply_counts(found) + ending
    yield from map(_side_by_side, changed[:_MOST_SHOWN])
    if rest := changed[_MOST_SHOWN:]:
        yield f"And {len(rest)} more, which --json lists."


def _accuracy_text(found: Accuracy) -> str:
    rows = [
        ("tasks", f"{found.tasks:,} of {found.kind}"),
        ("accuracy", f"{found.accuracy:.2%} ± {found.accuracy_error:.2%}"),
    ]
    if found.reference_accuracy is not None:
        rows.append(("original", f"{found.reference_accuracy:.2%} ± {found.reference_accuracy_error:.2%}"))
        rows.append(("difference", f"{found.difference:+.2%} ± {found.difference_error:.2%}"))
    return table(rows)


@command(evaluate_replies, *GROUPS)
@model
@click.option("-f", "--file", required=True, metavar="FILE", help="Chats, or a benchmark's tasks.")
@click.option("--reference", metavar="MODEL", help="The original, to compare with.")
@click.option("-n", "--tokens", type=int, help="The most in a reply. Default: 256, or twice those expected.")
@click.option("--min-expected", type=float, metavar="SHARE", help="Exit with 3 if fewer are as expected.")
@click.option("--max-changed", type=int, metavar="N", help="Exit with 3 if more differ from the original's.")
@flag("--hellaswag", "The file has HellaSwag's tasks, as llama-perplexity takes them.")
@flag("--winogrande", "The same, for Winogrande.")
@flag("--multiple-choice", "The same, for its binary files of ARC, MMLU and others.")
@click.option(
    "--tasks", type=int, metavar="N", help="A sample. Default: 400 of HellaSwag, and all of others."
)
@cache_type
@mmproj
def evaluate(as_json: bool, tasks: int | None, **options: Any) -> None:
    """Count the replies to chats that are as expected, or score a benchmark."""
    kinds = [kind for kind in FORMATS if options.pop(kind.replace("-", "_"))]
    gate = Gate(None, options.pop("min_expected"), options.pop("max_changed"))
    if kinds:
        others = [f"--{name}" for name in ("tokens", "mmproj") if options.pop(name) is not None]
        if unfit := [*(f"--{kind}" for kind in kinds[1:]), *gate.flags, *others]:
            raise OptionError(f"--{kinds[0]} and {unfit[0]} exclude each other", "Give one.")
        return show(evaluate_tasks(kind=kinds[0], tasks=tasks, **options), as_json, _accuracy_text)
    if tasks is not None:
        raise OptionError("--tasks is for a benchmark", "Add --hellaswag, --winogrande or --multiple-choice.")
    if gate.max_changed is not None and options["reference"] is None:
        raise OptionError("--max-changed compares with the original", "Give it with --reference.")
    found = evaluate_replies(**options)
    show(found, as_json, lambda found: "\n\n".join(_replies_text(found)))
    if miss := gate.miss(Metrics(replies=found)):
        raise MissedGate(miss, "Try a larger file, or calibrate on chats like these.")
    return None


@command(measure_acceptance, *GROUPS)
@model
@click.option("--drafter", metavar="MODEL", help="Default: the model's own MTP layers.")
@click.option("--reference", metavar="MODEL", help="The original drafter, to compare with.")
@click.option("-f", "--file", "text", metavar="TEXT", help="Default: the built-in text.")
@click.option("--chunks", metavar="N", help="Of 512 tokens, or `all`. Default: 8.")
def acceptance(as_json: bool, **options: Any) -> None:
    """Measure how often a model accepts its drafter's token."""
    show(measure_acceptance(**options), as_json, lambda found: table(acceptance_rows(found)))
