"""A chat's replies as questions: each with its prompt, and the reply that is expected."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.records import read_records
from ggufsmith.data.replies import find_reply
from ggufsmith.tokenizer.chat import Chat
from ggufsmith.tokenizer.detokenizer import spelled_out
from ggufsmith.tokenizer.encoder import Tokenizer


@dataclass(frozen=True)
class Question:
    """A prompt, and the reply that a chat expects.

    `reply` has the tokens that are expected after the `prompt`, with any that ends the turn, and `expected`
    is their text.
    """

    prompt: list[int]
    reply: list[int]
    expected: str


def reply_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    return spelled_out(tokenizer.vocabulary, (id for id in ids if id not in tokenizer.ending_ids)).strip()


def _ask(encoder: TextEncoder, exchange: Chat) -> Question:
    """The question for the last message of a chat, with the prompt that `generate` gives it."""
    last = len(exchange.messages) - 1
    prompt = encoder.chat(exchange.up_to(last), prompt_reply=True)
    whole = encoder.chat(exchange)
    follows = whole[: len(prompt)] == prompt
    reply = whole[len(prompt) :] if follows else whole[find_reply(encoder, exchange, last, whole) or slice(0)]
    stop = next((at + 1 for at, id in enumerate(reply) if id in encoder.tokenizer.ending_ids), None)
    expected = reply_text(encoder.tokenizer, reply[:stop])
    for call in exchange.messages[last].get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and str(function.get("name")) not in spelled_out(
            encoder.tokenizer.vocabulary, reply
        ):
            expected += json.dumps({"arguments": {}} | function, default=str)  # the template has no tools
    return Question(prompt, reply[:stop], expected)


def ask(encoder: TextEncoder, exchanges: Iterable[Chat]) -> list[Question]:
    """The question for each exchange. The beginning that a chat's exchanges share is tokenized once."""
    remembering = encoder.remembering()
    return [_ask(remembering, exchange) for exchange in exchanges]


def _exchanges(encoder: TextEncoder, path: Path) -> Iterator[Chat]:
    for record in encoder.fitted(read_records(path)):
        if isinstance(record, Chat):
            yield from (record.up_to(i + 1) for i in record.replies if record.is_answer(i))


def read_exchanges(encoder: TextEncoder, path: Path) -> list[Chat]:
    """Each chat of a file or folder, up to each of its replies."""
    exchanges = [*_exchanges(encoder, path)]
    if not exchanges:
        templated = bool(encoder.tokenizer.vocabulary.templates)
        raise InputError(
            f"{path} has no chat with a reply" if templated else "the model has no chat template",
            "For plain text use `perplexity`. For a benchmark, name its format, as with --hellaswag.",
        )
    return exchanges
