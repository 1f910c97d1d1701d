"""The `evaluate` and `acceptance` commands, and their results as text."""

from typing import Any

import click

from ggufsmith.base.errors import OptionError
from ggufsmith.base.options import take
from ggufsmith.cli.measuring import cache_type
from ggufsmith.cli.options import MissedGate, command, flag, mmproj, model, show
from ggufsmith.data.tasks import FORMATS
from ggufsmith.evaluate.gate import REPLY_GATES, Gate
from ggufsmith.evaluate.reply_results import Replies
from ggufsmith.evaluate.score import Metrics
from ggufsmith.pipeline.acceptance import measure_acceptance
from ggufsmith.pipeline.evaluate import evaluate_replies, evaluate_tasks
from ggufsmith.pipeline.options import GROUPS

_OF_REPLIES = *REPLY_GATES, "scorer", "tokens", "mmproj"


def _remedy(found: Replies, options: dict[str, Any]) -> str:
    if found.is_open_ended and options["max_worse"] is None:
        return "Open-ended replies rarely match word for word, so gate them with --max-worse."
    if found.cut_short and options["tokens"] is not None:
        return "Some replies were cut short, so raise -n. Otherwise try a larger file."
    return "Try a larger file, or calibrate on chats like these."


@command(evaluate_replies, *GROUPS)
@model
@click.option("-f", "--file", required=True, metavar="FILE", help="Chats, prompts, or a benchmark's tasks.")
@click.option("--reference", metavar="MODEL", help="The original model, to compare with.")
@click.option(
    "-n",
    "--tokens",
    type=int,
    help="The most tokens in a reply. Default: 256, or twice the expected reply if that is more.",
)
@flag("--hellaswag", "Read the file as HellaSwag's tasks, in llama-perplexity's format.")
@flag("--winogrande", "Read the file as Winogrande's tasks, in llama-perplexity's format.")
@flag("--multiple-choice", "Read the file as llama-perplexity's binary tasks, such as ARC or MMLU.")
@click.option(
    "--tasks",
    type=int,
    metavar="N",
    help="How many tasks to score. Default: 400 of HellaSwag, and all of the others.",
)
@cache_type
@mmproj
def evaluate(as_json: bool, tasks: int | None, **options: Any) -> None:
    """Judge a model's replies to chats, or score a benchmark."""
    kinds = [kind for kind in FORMATS if options.pop(kind.replace("-", "_"))]
    if kinds:
        others = [f"--{name.replace('_', '-')}" for name in _OF_REPLIES if options.pop(name) is not None]
        if unfit := [*(f"--{kind}" for kind in kinds[1:]), *others]:
            raise OptionError(f"--{kinds[0]} and {unfit[0]} exclude each other", "Give one.")
        show(evaluate_tasks(kind=kinds[0], tasks=tasks, **options), as_json)
        return
    if tasks is not None:
        raise OptionError("--tasks is for a benchmark", "Add --hellaswag, --winogrande or --multiple-choice.")
    found = evaluate_replies(**options)
    show(found, as_json)
    if found.passed is False:
        miss = take(Gate, options).miss(Metrics(replies=found)) or ""
        raise MissedGate(miss, _remedy(found, options))


@command(measure_acceptance, *GROUPS)
@model
@click.option("--drafter", metavar="MODEL", help="The drafter. Default: the model's own MTP layers.")
@click.option("--reference", metavar="MODEL", help="The original drafter, to compare with.")
@click.option(
    "-f", "--file", "text", metavar="TEXT", help="Text or chats to measure on. Default: the built-in text."
)
@click.option("--chunks", metavar="N", help="How many chunks of 512 tokens to use, or `all`. Default: 8.")
def acceptance(as_json: bool, **options: Any) -> None:
    """Measure how often a model accepts its drafter's token."""
    show(measure_acceptance(**options), as_json)
