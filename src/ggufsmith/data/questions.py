"""A chat's replies as questions: each with its prompt, and the reply that is expected."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.files import is_table, text_files
from ggufsmith.data.records import read_placed_records, read_records, read_running_text
from ggufsmith.data.replies import find_reply
from ggufsmith.tokenizer.chat import Chat
from ggufsmith.tokenizer.detokenizer import spelled_out
from ggufsmith.tokenizer.encoder import Tokenizer

_OTHER_TEXTS = "For plain text use `perplexity`. For a benchmark, name its format, as with --hellaswag."


@dataclass(frozen=True)
class Question:
    """A prompt, and the reply that a chat expects.

    `reply` has the tokens that are expected after the `prompt`, with any that ends the turn, and `expected`
    is their text. For a prompt alone, `reply` is empty and `expected` is None.
    """

    prompt: list[int]
    reply: list[int]
    expected: str | None


def reply_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    return spelled_out(tokenizer.vocabulary, (id for id in ids if id not in tokenizer.ending_ids)).strip()


def _ask(encoder: TextEncoder, exchange: Chat) -> Question:
    """The question for the last message of a chat, with the prompt that `generate` gives it."""
    prompt = encoder.chat(exchange.prompt, prompt_reply=True)
    if not exchange.ends_in_a_reply:
        return Question(prompt, [], None)
    last = len(exchange.messages) - 1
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


def _file_prompts(path: Path) -> Iterator[Chat]:
    """A table's chats and strings, or each line of a plain text that is not blank."""
    if is_table(path):
        for place, record in read_placed_records(path):
            yield record if isinstance(record, Chat) else replace(Chat.asking(record), place=place)
        return
    lines = "".join(read_running_text(path)).split("\n")
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield replace(Chat.asking(line.strip()), place=f"{path}, line {number}")


def read_prompts(path: Path) -> list[Chat]:
    """The chats of a file or folder, with each text as a chat that asks it."""
    return [prompt for file in text_files(path) for prompt in _file_prompts(file)]


def read_exchanges(encoder: TextEncoder, path: Path, *, has_reference: bool) -> list[Chat]:
    """Each chat of a file or folder, up to each of its replies.

    Where no chat ends in a reply and there is a reference to compare with, they are the prompts instead.
    """
    if not encoder.tokenizer.vocabulary.templates:
        raise InputError("the model has no chat template", _OTHER_TEXTS)
    records = read_prompts(path) if has_reference else read_records(path)
    chats = [record for record in encoder.fitted(records) if isinstance(record, Chat)]
    if has_reference and not any(chat.ends_in_a_reply for chat in chats):
        exchanges = chats
        log.info(f"{path} has no replies, so it is read as {len(exchanges):,} prompts")
    else:
        exchanges = [chat.up_to(i + 1) for chat in chats for i in chat.replies if chat.is_answer(i)]
    if not exchanges:
        hint = f"To compare the replies to prompts alone, give the original with --reference. {_OTHER_TEXTS}"
        raise InputError(f"{path} has no chat with a reply", _OTHER_TEXTS if has_reference else hint)
    return exchanges
