"""The commands that run a model to see how good it is."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.base.tables import printable
from ggufsmith.cli import printing
from ggufsmith.cli.options import choice, command, flag, mmproj, model, show
from ggufsmith.data.files import is_table
from ggufsmith.data.sentences import POOLINGS
from ggufsmith.pipeline.embed import Embeddings, embed_texts
from ggufsmith.pipeline.generate import generate_text
from ggufsmith.pipeline.options import GROUPS
from ggufsmith.pipeline.passkey import measure_passkey
from ggufsmith.pipeline.perplexity import measure_perplexity
from ggufsmith.pipeline.rerank import rerank_passages
from ggufsmith.runtime.generating.samplers import Sampling


class TextPrinter:
    """The sequences in their order: each waits until those before it have ended."""

    def __init__(self, headed: bool) -> None:
        self._headed = headed
        self._current = 0
        self._begun = False
        self._waiting: dict[int, list[str | None]] = defaultdict(list)

    def __call__(self, index: int, text: str | None) -> None:
        self._waiting[index].append(text)
        while pieces := self._waiting.pop(self._current, None):
            heading = f"[{self._current + 1}]\n" if self._headed and not self._begun else ""
            self._begun = pieces[-1] is not None
            shown = "".join(c if c in "\n\t" else printable(c) for c in "".join(filter(None, pieces)))
            click.echo(heading + shown, nl=not self._begun)
            if not self._begun:
                self._current += 1


def _embeddings_text(result: Embeddings) -> str:
    """A line of numbers for each text or, with a reference, only how alike the embeddings are."""
    if result.similarity:
        return str(result)
    return "\n".join(" ".join(f"{value:.7g}" for value in row.tolist()) for row in result.embeddings)


cache_type = choice("--cache-type", ["f16", "f32", "q8_0", "q4_0"], "The type of the KV cache.")
chat = flag("--chat", "Ask through the model's chat template.")


@command(measure_perplexity, *GROUPS)
@model
@click.option(
    "-f", "--file", "text", metavar="TEXT", help="The text to score. In chats, only the replies are scored."
)
@click.option(
    "--chunks", metavar="N", help="How many chunks to score, from the start. Default: the whole text."
)
@click.option(
    "--context",
    type=int,
    metavar="N",
    help="The number of tokens in a chunk. Default: 512. Chats are scored whole.",
)
@click.option("--reference", metavar="MODEL", help="Also measure KL divergence from this model.")
@click.option("--kl-divergence-base", metavar="FILE", help="Write llama-perplexity's file of probabilities.")
@flag("--kl-divergence", "Read the file of --kl-divergence-base, in place of a text and a reference.")
@cache_type
@mmproj
def perplexity(as_json: bool, **options: Any) -> None:
    """Measure perplexity as llama.cpp does."""
    show(measure_perplexity(**options), as_json)


@command(embed_texts, *GROUPS)
@model
@click.option("-p", "--prompt", "texts", multiple=True, metavar="TEXT", help="A text to embed.")
@click.option("-f", "--file", metavar="FILE", help="A file with a text on each line, or with records.")
@click.option(
    "--pooling",
    type=click.Choice(POOLINGS, case_sensitive=False),
    help="How tokens are pooled. Default: as the file says, or else mean (encoder) or last (decoder).",
)
@click.option("--normalize/--no-normalize", default=True, help="Scale each embedding to length 1.")
@click.option("--context", type=int, metavar="N", help="Cut each text to this many tokens.")
@click.option("--reference", metavar="MODEL", help="Also measure cosine similarity to this model.")
def embed(as_json: bool, **options: Any) -> None:
    """Print an embedding of each text."""
    show(embed_texts(**options), as_json, _embeddings_text)


@command(rerank_passages, *GROUPS)
@model
@click.option("-q", "--query", required=True, metavar="TEXT", help="What the passages should answer.")
@click.option("-p", "--passage", "passages", multiple=True, metavar="TEXT", help="A passage to score.")
@click.option("-f", "--file", metavar="FILE", help="A file with a passage on each line, or with records.")
@click.option(
    "--context",
    type=int,
    metavar="N",
    help="Cut each passage, so that it has at most this many tokens with the query.",
)
@click.option("--reference", metavar="MODEL", help="Also measure how well this model's order is kept.")
def rerank(as_json: bool, **options: Any) -> None:
    """Score passages for a query, and print the best first."""
    show(rerank_passages(**options), as_json)


@command(generate_text, Sampling, *GROUPS)
@model
@click.option("-p", "--prompt", "prompts", multiple=True, metavar="TEXT", help="A prompt to continue.")
@click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    metavar="FILE",
    help="A text file that is one prompt, or a file of chats.",
)
@click.option(
    "--image", "images", multiple=True, metavar="FILE", help="An image to ask about. Implies --chat."
)
@mmproj
@click.option("-n", "--tokens", type=int, default=128, help="The most tokens to write for each prompt.")
@chat
@click.option("--system", metavar="TEXT", help="A system message. Implies --chat.")
@click.option("--stop", "stops", multiple=True, metavar="TEXT", help="End before this text or token.")
@flag("--ignore-eos", "Write on past the model's own stop tokens.")
@click.option(
    "--context", type=int, metavar="N", help="The context in tokens of each sequence. Default: 4096."
)
@click.option(
    "--context-shift/--no-context-shift", default=True, help="Drop old tokens when the context is full."
)
@click.option("--keep", type=int, default=4, help="How many tokens at the start a context shift never drops.")
@click.option("--load-state", metavar="FILE", help="Reuse the KV caches of the prompts in this state file.")
@click.option("--save-state", metavar="FILE", help="Write the prompts' KV caches to a state file.")
@flag("--show-cache", "Print which cells of the KV cache were in use at the end.")
@cache_type
def generate(as_json: bool, **options: Any) -> None:
    """Continue prompts, several at once."""
    given = len(options["prompts"]) + len(options["files"])
    headed = given > 1 or any(is_table(Path(file)) for file in options["files"])
    stream = {} if as_json else {"on_text": TextPrinter(headed)}
    result = generate_text(**options, **stream)
    if as_json:
        click.echo(printing.as_json(result))
    if errors := [sequence.error for sequence in result.sequences if sequence.error]:
        raise GgufsmithError(
            "; ".join(dict.fromkeys(errors)), "The other sequences are whole. Check --context."
        )


@command(measure_passkey, *GROUPS)
@model
@click.option("--reference", metavar="MODEL", help="Ask the original model too.")
@click.option(
    "--length",
    "--context",
    "lengths",
    type=int,
    multiple=True,
    help="A text's length in tokens. Default: 1024 and 4096.",
)
@click.option(
    "--depth",
    "depths",
    type=float,
    multiple=True,
    help="The key's place in the text, from 0 to 1. Default: 0.1, 0.5 and 0.9.",
)
@click.option(
    "--group-size", type=int, default=1, help="For self-extend: how many distant tokens share a position."
)
@click.option(
    "--group-width",
    type=int,
    default=512,
    help="For self-extend: how many nearby tokens keep their own positions.",
)
@chat
@cache_type
def passkey(as_json: bool, **options: Any) -> None:
    """Hide a key in a long text, and ask the model for it."""
    show(measure_passkey(**options), as_json)
