"""The commands. Each passes its options, by name, to one public function."""

from collections.abc import Callable
from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.cli import printing
from ggufsmith.measure.sentences import POOLINGS
from ggufsmith.pipeline.convert import convert_model
from ggufsmith.pipeline.doctor import check_backends
from ggufsmith.pipeline.embed import embed_texts
from ggufsmith.pipeline.imatrix import compute_imatrix
from ggufsmith.pipeline.inspect import inspect_model
from ggufsmith.pipeline.options import CONTEXT, DEVICES, EFFORTS
from ggufsmith.pipeline.perplexity import measure_perplexity
from ggufsmith.pipeline.quantize import quantize_model
from ggufsmith.pipeline.tokenize import tokenize_file

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


class MissedGate(GgufsmithError):
    """A result is worse than was asked for."""


def _all(*options: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _flag(name: str, help: str) -> Decorator:
    return click.option(name, is_flag=True, help=help)


def _choice(name: str, choices: list[str], help: str) -> Decorator:
    return click.option(name, type=click.Choice(choices, case_sensitive=False), default=choices[0], help=help)


def _show(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    click.echo(printing.as_json(result) if as_json else as_text(result))


model = click.argument("model")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
common = _all(
    click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model."),
    json_flag,
)
threads = click.option("--threads", type=int, metavar="N", help="Default: one for each processor.")
force = _flag("--force", "Replace an existing output.")
seed = click.option("--seed", type=int, default=0, help="For the text that the model writes.")
context = click.option("--context", type=int, default=CONTEXT, help="Tokens in a chunk.")
activations = _choice("--activations", ["int8", "float"], "int8 rounds them as llama.cpp does on a CPU.")
running = _all(
    threads,
    _choice("--device", list(DEVICES), "Where the model runs. auto takes a GPU that works."),
    click.option("--memory", metavar="SIZE", help="Such as 8GiB. Default: three quarters of the machine's."),
)
converting = _all(
    click.option(
        "-o", "--output", metavar="OUT", help="A file or folder. Default: <Model>-<TYPE>.gguf here."
    ),
    click.option("--base", metavar="MODEL", help="For an adapter. Default: the base that it names."),
    click.option("--split-rule", metavar="NAME", help="llama.cpp's word-split rule, if not recognised."),
    _flag("--pad-embeddings", "Add rows for tokens that have none."),
    click.option("--mtp/--no-mtp", default=True, help="Keep the layers for multi-token prediction."),
    force,
)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110}
)
@click.version_option(package_name="ggufsmith")
def commands() -> None:
    """Turn a Hugging Face model into a quantized GGUF file, and measure what was lost.

    MODEL is a Hugging Face id, a checkpoint's or adapter's folder, or a GGUF file.
    """


@commands.command()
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
    "--chunks", type=int, metavar="N", help="Of 512 tokens. Default: 32 to calibrate, 8 to validate."
)
@click.option(
    "--tensor-type", "tensor_types", multiple=True, metavar="REGEX=TYPE", help="The first match wins."
)
@click.option("--output-tensor-type", metavar="TYPE", help="The type of the output head.")
@click.option("--token-embedding-type", metavar="TYPE", help="The type of the embeddings.")
@_flag("--leave-output-tensor", "Keep output.weight as it is.")
@_flag("--pure", "Give every matrix the preset's base type.")
@_flag("--strict", "Refuse a width that its type cannot hold.")
@_flag("--allow-requantize", "Accept an input that is already quantized.")
@click.option("--text", metavar="FILE", help="The text to validate on. Default: the model's own.")
@click.option("--validate/--no-validate", default=True, help="Measure the file against the original.")
@click.option("--max-kld", type=float, metavar="X", help="Exit with 3 if the KL divergence is higher.")
@_flag("--dry-run", "Print each tensor's type and the file's size, and write no model.")
@_all(converting, activations, seed, running, common)
def quantize(as_json: bool, **options: Any) -> None:
    """Calibrate, quantize and validate a model."""
    file = quantize_model(**options)
    _show(file, as_json, printing.model_file_text)
    if file.validation and file.passed is False:
        raise MissedGate(
            f"the KL divergence is {file.validation.kld:.6f}, above --max-kld {options['max_kld']:g}",
            "The file was kept. For a closer one, allow a larger size or use --effort best.",
        )


@commands.command()
@model
@_choice("--type", ["auto", "f32", "f16", "bf16", "q8_0"], "auto keeps the checkpoint's own.")
@_flag("--adapter-only", "Write a LoRA adapter for llama.cpp's --lora, and do not merge it.")
@_all(converting, threads, common)
def convert(as_json: bool, **options: Any) -> None:
    """Write a model as a GGUF file, without calibration."""
    _show(convert_model(**options), as_json, printing.model_file_text)


@commands.command()
@click.argument("inputs", nargs=-1, required=True, metavar="MODEL...")
@click.option("-o", "--output", required=True, metavar="OUT", help="A name in .dat selects the older form.")
@click.option("-f", "--file", "texts", multiple=True, metavar="TEXT", help="Default: the model's own text.")
@click.option("--chunks", type=int, metavar="N", help="Default: the whole text, or 32 of the model's own.")
@_flag("--process-output", "Cover the output head too.")
@_all(context, force, seed, running, common)
def imatrix(as_json: bool, **options: Any) -> None:
    """Measure a model's importance matrix, merge imatrix files, or both."""
    _show(compute_imatrix(**options), as_json, printing.imatrix_text)


@commands.command()
@model
@click.option("-f", "--file", "text", metavar="TEXT", help="The text to score. Of chats, the replies.")
@click.option("--chunks", type=int, metavar="N", help="Default: the whole text.")
@click.option("--reference", metavar="MODEL", help="Also measure KL divergence from this model.")
@click.option("--kl-divergence-base", metavar="FILE", help="Write llama-perplexity's file of probabilities.")
@_flag("--kl-divergence", "Read that file instead, in place of a text and a reference.")
@_choice("--cache-type", ["f16", "f32", "q8_0", "q4_0"], "The type of keys and values.")
@_all(context, force, activations, running, common)
def perplexity(as_json: bool, **options: Any) -> None:
    """Measure perplexity as llama.cpp does."""
    _show(measure_perplexity(**options), as_json, printing.score_text)


@commands.command()
@model
@click.option("-p", "--prompt", "texts", multiple=True, metavar="TEXT", help="A text. May be repeated.")
@click.option("-f", "--file", metavar="FILE", help="A text on each line, or a .jsonl.")
@click.option(
    "--pooling",
    type=click.Choice(POOLINGS, case_sensitive=False),
    help="Default: the file's, else mean for an encoder and last for a decoder.",
)
@click.option("--normalize/--no-normalize", default=True, help="Scale each embedding to length 1.")
@click.option("--context", type=int, metavar="N", help="Cut each text to this many tokens.")
@click.option("--reference", metavar="MODEL", help="Also measure cosine similarity to this model.")
@_all(activations, running, common)
def embed(as_json: bool, **options: Any) -> None:
    """Print an embedding of each text."""
    _show(embed_texts(**options), as_json, printing.embeddings_text)


@commands.command()
@model
@click.option(
    "-f", "--file", "text", required=True, metavar="TEXT", help="A UTF-8 file, taken byte for byte."
)
@click.option("--special/--no-special", default=True, help="Add BOS and EOS, and parse control tokens.")
@common
def tokenize(as_json: bool, **options: Any) -> None:
    """Print the token ids that llama.cpp gives a text."""
    _show({"ids": tokenize_file(**options)}, as_json, lambda result: " ".join(map(str, result["ids"])))


@commands.command()
@_all(model, common)
def inspect(as_json: bool, **options: Any) -> None:
    """Print a model's metadata and tensors."""
    _show(inspect_model(**options), as_json, printing.inspection_text)


@commands.command()
@_flag("--bench", "Time the operations too.")
@_choice("--device", list(DEVICES), "auto checks every backend that is there.")
@_all(threads, json_flag)
def doctor(as_json: bool, **options: Any) -> None:
    """List the backends, and check their kernels on this machine."""
    diagnosis = check_backends(**options)
    _show(diagnosis, as_json, printing.diagnosis_text)
    if failed := [check.backend for check in diagnosis.checks if not check.ok]:
        raise GgufsmithError(
            f"{len(failed)} of the checks failed, on {' and '.join(dict.fromkeys(failed))}",
            "Use another --device, and report the output of `ggufsmith doctor --json`.",
        )
