"""The commands for many files at once, and for the cache that they share."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError, listing
from ggufsmith.base.sizes import format_size
from ggufsmith.batch.results import Batch, BatchFile
from ggufsmith.batch.run import run_batch
from ggufsmith.cli.options import MissedGate, command, delete_uploaded, flag, models, show
from ggufsmith.cli.printing import printable, table
from ggufsmith.data.texts import CONTEXT, VALIDATION_CHUNKS
from ggufsmith.evaluate.score import Metrics, figure_cells
from ggufsmith.pipeline.cache import ACTIONS, CacheContents, manage_cache
from ggufsmith.pipeline.compare import Comparison, compare_models
from ggufsmith.pipeline.options import GROUPS
from ggufsmith.runtime.needs import Needs


def _named_table(rows: list[dict[str, str]]) -> str:
    headings = [*dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row)]
    return table([headings, *([row.get(heading, "") for heading in headings] for row in rows)])


def _batch_row(file: BatchFile) -> dict[str, str]:
    row = {"model": file.model, "file": file.path.name if file.path else file.name}
    remark = ""
    if file.same_as:
        remark = f" (same as {file.same_as})"
    elif file.reused:
        remark = " (made before)"
    row["status"] = file.status + remark
    return row | (figure_cells(file.size, file.bpw, Metrics.within(file)) if file.size else {})


def _batch_text(batch: Batch) -> Iterator[str]:
    yield _named_table([*map(_batch_row, batch.files)])
    failed: dict[tuple[str, str | None, str | None], list[str]] = {}
    for file in (file for file in batch.files if file.error):
        failed.setdefault((file.model, file.error, file.hint), []).append(file.name)
    for (model, error, hint), names in failed.items():
        said = printable(f"{model} {listing(names)} failed: {error}")
        yield f"{said}\n  {printable(hint)}" if hint else said
    samples = {file.model: file.sample for file in batch.files if file.sample}
    for model, sample in samples.items():
        yield printable(f"The figures of {model} are from a sample of the text: {sample}.")
    if any(file.status == "planned" for file in batch.files):
        yield f"This needs {Needs(batch.disk, batch.memory, batch.seconds)}."
    if batch.uploaded:
        yield printable(f"Uploaded to {', '.join(batch.uploaded)}.")
    if batch.uploads:
        yield "\n".join(["To publish:", *map(printable, batch.uploads)])


def report_batch(result: Batch, as_json: bool, *, dry_run: bool) -> None:
    show(result, as_json, lambda result: "\n\n".join(_batch_text(result)))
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
@click.option("--wait", type=int, metavar="SECONDS", help="For a worker of the cluster. Default: 1800.")
@flag("--dry-run", "List the files and what they need, and make nothing.")
@flag("--upload", "Send each folder to its repository on the Hub.")
@delete_uploaded
@flag("--force", "Replace files that no job made, or that were changed since.")
def batch(as_json: bool, **options: Any) -> None:
    """Make all files of a job, in folders that are ready to publish."""
    report_batch(run_batch(**options), as_json, dry_run=options["dry_run"])


def _comparison_text(comparison: Comparison) -> str:
    rows = [{"file": m.name} | figure_cells(m.size, m.bpw, Metrics.within(m)) for m in comparison.models]
    notes = [("measured on", comparison.text)]
    if score := comparison.models[0].validation:
        notes = [
            ("original's perplexity", f"{score.reference_ppl:.4f}"),
            ("measured on", f"{score.tokens:,} tokens of {comparison.text}, {score.activations} activations"),
            ("plot", str(comparison.plot)),
        ]
    if replies := comparison.models[0].replies:
        notes.insert(
            1, ("original's replies", f"{replies.reference_expected} of {replies.replies} as expected")
        )
    if comparison.sample:
        notes.append(("sample", str(comparison.sample)))
    return f"{_named_table(rows)}\n\n{table(notes)}"


@command(compare_models, *GROUPS)
@models("models")
@click.option("--reference", required=True, metavar="MODEL", help="The original. It runs once.")
@click.option("-f", "--file", "texts", multiple=True, metavar="TEXT", help="Default: the built-in text.")
@click.option(
    "-o", "--output", metavar="PLOT", help="A .png, .svg or .pdf. Default: <Model>-comparison.png here."
)
@click.option("--chunks", default=str(VALIDATION_CHUNKS), metavar="N", help="Of --context tokens, or `all`.")
@click.option("--context", type=int, default=CONTEXT, help="Tokens in a chunk.")
def compare(as_json: bool, **options: Any) -> None:
    """Measure files against one original, in a table and a plot."""
    show(compare_models(**options), as_json, _comparison_text)


def _cache_text(contents: CacheContents) -> Iterator[str]:
    if contents.entries:
        yield _named_table(
            [
                {
                    "kind": entry.kind,
                    "size": format_size(entry.size),
                    "last used": f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}",
                    "model": entry.model,
                }
                for entry in contents.entries
            ]
        )
    if removed := contents.removed:
        yield f"removed {format_size(sum(entry.size for entry in removed))}"
    yield printable(
        f"{contents.folder} holds {format_size(contents.size)} of at most {format_size(contents.limit)}"
    )


@command(manage_cache)
@click.argument("action", type=click.Choice(ACTIONS, case_sensitive=False), default="list")
@click.option("--max-size", metavar="SIZE", help="What prune keeps. Default: GGUFSMITH_CACHE_LIMIT, or 50GB.")
def cache(as_json: bool, **options: Any) -> None:
    """List the cached results, or remove those least recently used."""
    show(manage_cache(**options), as_json, lambda contents: "\n\n".join(_cache_text(contents)))
