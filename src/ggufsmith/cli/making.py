"""The commands that write a model or an imatrix."""

from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.cli import printing
from ggufsmith.cli.options import (
    activations,
    choice,
    command,
    common,
    context,
    converting,
    flag,
    force,
    model,
    parse_special,
    running,
    seed,
    show,
    threads,
    together,
)
from ggufsmith.pipeline.convert import convert_model
from ggufsmith.pipeline.imatrix import compute_imatrix
from ggufsmith.pipeline.options import EFFORTS
from ggufsmith.pipeline.quantize import quantize_model


class MissedGate(GgufsmithError):
    """A result is worse than was asked for."""

    exit_code = 3


@command
@model
@click.option(
    "-t", "--type", "--preset", "preset", metavar="PRESET", help="As in llama-quantize. Default: Q4_K_M."
)
@click.option("--size", metavar="SIZE", help="Make the best file of at most this size, such as 4.5GB.")
@click.option("--bpw", type=float, metavar="BITS", help="The same, in bits per weight.")
@click.option("--fit", metavar="SIZE", help="The same, for this much memory with the KV cache and headroom.")
@click.option("--context", type=int, metavar="N", help="The tokens of KV cache for --fit. Default: 4096.")
@click.option("--recipe", metavar="FILE", help="Take the types from a recipe, or from another GGUF file.")
@click.option("--save-recipe", metavar="FILE", help="Write the types as a recipe, even in a dry run.")
@click.option(
    "--effort",
    type=click.Choice(EFFORTS, case_sensitive=False),
    help="How hard to round. Default: balanced, or fast with --imatrix.",
)
@click.option("--imatrix", metavar="FILE", help="Use this imatrix, and do not calibrate.")
@click.option(
    "--calibration", multiple=True, metavar="FILE", help="A text, or `none`. Default: the model's own."
)
@click.option(
    "--chunks", metavar="N", help="Of 512 tokens, or `all`. Default: 32 to calibrate, 8 to validate."
)
@click.option("--validation-chunks", metavar="N", help="In place of --chunks, for validation.")
@click.option(
    "--tensor-type", "tensor_types", multiple=True, metavar="REGEX=TYPE", help="The first match wins."
)
@click.option("--output-tensor-type", metavar="TYPE", help="The type of the output head.")
@click.option("--token-embedding-type", metavar="TYPE", help="The type of the embeddings.")
@flag("--leave-output-tensor", "Keep output.weight as it is.")
@flag("--pure", "Give every matrix the preset's base type.")
@flag("--strict", "Refuse a width that its type cannot hold.")
@flag("--allow-requantize", "Accept an input that is already quantized.")
@click.option("--text", metavar="FILE", help="The text to validate on. Default: the model's own.")
@click.option("--validate/--no-validate", default=True, help="Measure the file against the original.")
@click.option("--max-kld", type=float, metavar="X", help="Exit with 3 if the KL divergence is higher.")
@flag("--dry-run", "Print each tensor's type and the file's size, and write no model.")
@together(parse_special, converting, activations, seed, running, common)
def quantize(as_json: bool, **options: Any) -> None:
    """Calibrate, quantize and validate a model."""
    file = quantize_model(**options)
    show(file, as_json, printing.model_file_text)
    if file.validation and file.passed is False:
        raise MissedGate(
            f"the KL divergence is {file.validation.kld:.6f}, above --max-kld {options['max_kld']:g}",
            "The file was kept. For a closer one, allow a larger size or use --effort best.",
        )


@command
@model
@choice("--type", ["auto", "f32", "f16", "bf16", "q8_0"], "auto keeps the checkpoint's own.")
@flag("--adapter-only", "Write a LoRA adapter for llama.cpp's --lora, and do not merge it.")
@together(converting, threads, common)
def convert(as_json: bool, **options: Any) -> None:
    """Write a model as a GGUF file, without calibration."""
    show(convert_model(**options), as_json, printing.model_file_text)


@command
@click.argument("inputs", nargs=-1, required=True, metavar="MODEL...")
@click.option("-o", "--output", required=True, metavar="OUT", help="A name in .dat selects the older form.")
@click.option("-f", "--file", "texts", multiple=True, metavar="TEXT", help="Default: the model's own text.")
@click.option("--chunks", metavar="N", help="Default: the whole text, or 32 of the model's own.")
@flag("--process-output", "Cover the output head too.")
@together(context, parse_special, activations, force, seed, running, common)
def imatrix(as_json: bool, **options: Any) -> None:
    """Measure a model's importance matrix, merge imatrix files, or both."""
    show(compute_imatrix(**options), as_json, printing.imatrix_text)
