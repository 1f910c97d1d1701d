"""All commands. Each passes its options, by name, to one public function."""

from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.cli import batching, evaluating, files, inspecting, making, measuring, tokenizing
from ggufsmith.cli.help import Commands
from ggufsmith.cli.options import SETTINGS, command, flag, show
from ggufsmith.pipeline.doctor import check_backends
from ggufsmith.pipeline.options import GROUPS
from ggufsmith.pipeline.supported import KINDS, list_supported


@command(check_backends, *GROUPS)
@flag("--bench", "Time the operations too.")
@click.option(
    "--device",
    default="auto",
    metavar="DEVICE",
    help="The device to check. auto checks every available backend.",
)
def doctor(as_json: bool, **options: Any) -> None:
    """List the backends, and check their kernels on this machine."""
    diagnosis = check_backends(**options)
    show(diagnosis, as_json)
    if failed := [check.backend for check in diagnosis.checks if not check.ok]:
        raise GgufsmithError(
            f"{len(failed)} of the checks failed, on {' and '.join(dict.fromkeys(failed))}",
            "On a GPU, torch takes the place of a kernel that fails. "
            "Report the output of `ggufsmith doctor --json`.",
        )


@command(list_supported)
@click.argument("kind", type=click.Choice(KINDS, case_sensitive=False), default="all")
def list_command(as_json: bool, kind: str) -> None:
    """List the presets and the supported model families."""
    show(list_supported(kind), as_json)


@click.group(
    cls=Commands,
    commands=[
        making.quantize,
        making.convert,
        making.imatrix,
        batching.batch,
        batching.compare,
        evaluating.evaluate,
        evaluating.acceptance,
        measuring.perplexity,
        measuring.embed,
        measuring.rerank,
        measuring.generate,
        measuring.passkey,
        inspecting.inspect,
        files.verify,
        files.split,
        files.merge,
        files.edit,
        batching.cache,
        tokenizing.tokenize,
        doctor,
        list_command,
    ],
    context_settings=SETTINGS,
)
@click.version_option(package_name="ggufsmith")
def commands() -> None:
    """Turn a Hugging Face model into a quantized GGUF file, and measure what was lost.

    MODEL is a Hugging Face id, a checkpoint's or adapter's folder, or a GGUF file.
    `ggufsmith COMMAND --help` has a command's own examples and options.
    """
