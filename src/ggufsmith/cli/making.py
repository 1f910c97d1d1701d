"""The commands that write a model or an imatrix."""

from typing import Any

import click

from ggufsmith.base.options import take
from ggufsmith.batch.quantize import quantize_model
from ggufsmith.batch.results import Batch
from ggufsmith.cli.batching import report_batch
from ggufsmith.cli.help import PUBLISHING, SectionOption
from ggufsmith.cli.options import (
    MissedGate,
    choice,
    command,
    delete_uploaded,
    flag,
    mmproj,
    model,
    models,
    show,
)
from ggufsmith.data.texts import CONTEXT
from ggufsmith.evaluate.gate import Gate
from ggufsmith.evaluate.score import Metrics
from ggufsmith.pipeline.convert import CONVERT_TYPES, convert_model
from ggufsmith.pipeline.imatrix import compute_imatrix
from ggufsmith.pipeline.model_file import ModelFile
from ggufsmith.pipeline.options import GROUPS, OPTIONS


@command(quantize_model, *GROUPS)
@model
@click.option(
    *OPTIONS["preset"].flags,
    "preset",
    multiple=True,
    metavar="PRESET",
    help=f"{OPTIONS['preset'].help} Several make a folder to publish.",
)
@flag(
    "--ladder",
    "Make the usual sizes, or those of -t, with measured types, in a folder to publish.",
    PUBLISHING,
)
@flag("--upload", "Make a folder to publish, and send it to the Hub.", PUBLISHING)
@delete_uploaded
@click.option(
    "--repo",
    cls=SectionOption,
    section=PUBLISHING,
    metavar="OWNER/NAME",
    help="The repository on the Hub. Default: <Model>-GGUF.",
)
@click.option(
    "--private/--no-private",
    cls=SectionOption,
    section=PUBLISHING,
    default=None,
    help="Whether a new repository is private. Default: private, unless the source is public.",
)
def quantize(as_json: bool, **options: Any) -> None:
    """Calibrate, quantize and validate a model."""
    file: ModelFile | Batch = quantize_model(**options)
    if isinstance(file, Batch):
        report_batch(file, as_json, dry_run=options["dry_run"])
        return
    show(file, as_json)
    if file.passed is False:
        raise MissedGate(
            take(Gate, options).miss(Metrics.within(file)) or "",
            "The file was kept. For a closer one, allow a larger size or use --effort best.",
        )


@command(convert_model, *GROUPS)
@model
@choice(
    "--type",
    [*CONVERT_TYPES],
    "The tensors' type. auto keeps the precision. nvfp4 and f8_e4m3 need a checkpoint of that type.",
)
@flag("--adapter-only", "Write a LoRA adapter for llama.cpp's --lora, and do not merge it.")
def convert(as_json: bool, **options: Any) -> None:
    """Write a model as a GGUF file, without calibration."""
    show(convert_model(**options), as_json)


@command(compute_imatrix, *GROUPS)
@models("inputs")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="The imatrix to write. A name in .dat gets the older format.",
)
@click.option(
    "-f",
    "--file",
    "texts",
    multiple=True,
    metavar="TEXT",
    help="Text or chats to measure on. Default: the built-in text.",
)
@click.option(
    "--chunks",
    metavar="N",
    help="How many chunks to use. Default: all of a given text, or 32 of the built-in text.",
)
@flag("--process-output", "Measure the output head too.")
@click.option("--context", type=int, default=CONTEXT, help="The number of tokens in a chunk.")
@mmproj
def imatrix(as_json: bool, **options: Any) -> None:
    """Measure a model's importance matrix, merge imatrix files, or both."""
    show(compute_imatrix(**options), as_json)
