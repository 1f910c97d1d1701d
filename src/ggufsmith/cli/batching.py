"""The commands for many files at once, and for the cache that they share."""

from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError, listing
from ggufsmith.batch.results import Batch
from ggufsmith.batch.run import run_batch
from ggufsmith.cli.help import PUBLISHING
from ggufsmith.cli.options import MissedGate, command, delete_uploaded, flag, models, show
from ggufsmith.data.texts import CONTEXT, VALIDATION_CHUNKS
from ggufsmith.pipeline.cache import ACTIONS, manage_cache
from ggufsmith.pipeline.compare import compare_models
from ggufsmith.pipeline.options import GROUPS


def report_batch(result: Batch, as_json: bool, *, dry_run: bool) -> None:
    show(result, as_json)
    names = {
        status: [f"{file.model} {file.name}" for file in result.files if file.status == status]
        for status in ("failed", "rejected")
    }
    if names["failed"]:
        raise GgufsmithError(
            f"{listing(names['failed'])} failed", "Mend that, and run the job again for the rest."
        )
    if names["rejected"] and not dry_run:
        raise MissedGate(
            f"{listing(names['rejected'])} missed a gate", "Such files are kept in <Model>.rejected."
        )


@command(run_batch, *GROUPS)
@click.argument("job", metavar="JOB.toml")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, which shares this storage.")
@click.option(
    "--wait", type=int, metavar="SECONDS", help="How long to wait for a worker of the cluster. Default: 1800."
)
@flag("--dry-run", "List the files and what they need, and make nothing.")
@flag("--upload", "Send each folder to its repository on the Hub.", PUBLISHING)
@delete_uploaded
@flag("--force", "Replace files that no job made, or that were changed since.")
def batch(as_json: bool, **options: Any) -> None:
    """Make all files of a job, in folders that are ready to publish."""
    report_batch(run_batch(**options), as_json, dry_run=options["dry_run"])


@command(compare_models, *GROUPS)
@models("models")
@click.option(
    "--reference", required=True, metavar="MODEL", help="The original model, which runs once for all files."
)
@click.option(
    "-f",
    "--file",
    "texts",
    multiple=True,
    metavar="TEXT",
    help="Text, chats or prompts to measure on. Default: the built-in text.",
)
@click.option(
    "-o",
    "--output",
    metavar="PLOT",
    help="The plot to write, as .png, .svg or .pdf. Default: <Model>-comparison.png.",
)
@click.option(
    "--chunks", default=str(VALIDATION_CHUNKS), metavar="N", help="How many chunks to use, or `all`."
)
@click.option("--context", type=int, default=CONTEXT, help="The number of tokens in a chunk.")
def compare(as_json: bool, **options: Any) -> None:
    """Measure files against one original, in a table and a plot."""
    show(compare_models(**options), as_json)


@command(manage_cache)
@click.argument("action", type=click.Choice(ACTIONS, case_sensitive=False), default="list")
@click.option(
    "--max-size", metavar="SIZE", help="How much `prune` keeps. Default: GGUFSMITH_CACHE_LIMIT, or 50GB."
)
def cache(as_json: bool, **options: Any) -> None:
    """List the cached results, or remove those least recently used."""
    show(manage_cache(**options), as_json)
