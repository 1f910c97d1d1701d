"""Hides a number in a long text, and asks the model for it."""

import math
from dataclasses import dataclass

import torch

from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import Advance
from ggufsmith.runtime.decoder import PROMPT_BATCH, Decoder
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.tokenizer.chat import Chat, encode_chat
from ggufsmith.tokenizer.detokenizer import Detokenizer
from ggufsmith.tokenizer.encoder import Tokenizer

REPLY = 16  # tokens

# Model-written.
_OPENING = "Somewhere in the notes below is a pass key. Read them, and remember it.\n\n"
_FILLER = "The tide came in. The boats rose with it. Gulls stood on the wall. The tide went out again. "
_KEY = "The pass key is the number {0}. Keep it in mind: {0} is the pass key. "
_QUESTION = "\n\nWhat is the pass key?"
_ANSWER = "The pass key is the number"


def hiding(tokenizer: Tokenizer, key: int, length: int, depth: float, *, chat: bool) -> list[int]:
    """The longest prompt that leaves room for a reply in `length` tokens. `depth` is the share of the filler
    that comes before the key."""

    def prompt(count: int) -> list[int]:
        before = round(depth * count)
        text = _OPENING + _FILLER * before + _KEY.format(key) + _FILLER * (count - before) + _QUESTION
        if not chat:
            return tokenizer.prefix + tokenizer.encode(f"{text} {_ANSWER}")
        asked = encode_chat(tokenizer, Chat.asking(text), prompt_reply=True)
        return asked + tokenizer.encode(_ANSWER)

    least = len(prompt(0)) + REPLY
    if least > length:
        raise OptionError(f"a length of {length} is too short for the question", f"Use at least {least}.")
    count = (length - least) * 16 // (len(prompt(32)) - len(prompt(16))) + 1
    while len(ids := prompt(count)) + REPLY > length:
        count -= 1
    return ids


@dataclass(frozen=True)
class Grouping:
    """Self-extend (Jin et al., 2024). The last `width` to 2 * `width` tokens keep their distances. Before
    them, each `size` tokens share one position."""

    size: int
    width: int


def reply(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompt: list[int],
    length: int,
    grouping: Grouping,
    advance: Advance,
) -> str:
    """The likeliest tokens, one after another."""
    cache = KvCache(decoder.model, 1, length)
    grouped = 0
    size = grouping.size
    width = grouping.width
    batch = min(width, PROMPT_BATCH) if size > 1 else PROMPT_BATCH
    for start in range(0, len(prompt) - 1, batch):
        ids = prompt[:-1][start : start + batch]
        decoder.prefill(cache, 0, ids)
        if size > 1 and cache.next_position(0) >= grouped + 2 * width:
            cache.divide(0, size, grouped, grouped + width)
            cache.shift(0, width // size - width, grouped + width)
            grouped += width // size
        advance(len(ids))
    spell = Detokenizer(tokenizer.vocabulary)
    token = prompt[-1]
    text = ""
    for _ in range(REPLY):
        logits = decoder.step(cache, [0], torch.tensor([[token]]))[0].cpu().numpy()
        logits[[*tokenizer.vocabulary.suppressed]] = -math.inf
        token = int(logits.argmax())
        if token in tokenizer.ending_ids:
            break
        text += spell(token)
    return text
