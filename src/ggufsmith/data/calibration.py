"""The chunks that calibration runs, drawn from all of the user's data, and a memory of what they hold."""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, count, islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.errors import InputError
from ggufsmith.data.chunks import Chunks, Ids, TextEncoder, gathered, too_short, with_bos
from ggufsmith.data.files import PIECE
from ggufsmith.data.image_files import image_digest
from ggufsmith.data.records import Record, Text, read_records
from ggufsmith.data.sampling import record_size, spread, thinned
from ggufsmith.data.texts import Coverage
from ggufsmith.tokenizer.chat import IMAGES, Chat, render_chat

TELLING_RUN = 64  # tokens: texts that share so many in a row are the same text
_HELD_OUT = 5  # one part in so many, of data that serves for validation too
_LONG_CHAT = 4 * PIECE  # characters


class TooShortToDivideError(InputError):
    """What is left of a text, once a fifth is held out, fills no chunk."""


def reply_keys(chat: Chat) -> dict[int, str]:
    """The key of each reply, by its index. A reply is known by its chat up to there."""
    keys = {}
    digest = hashlib.sha256()
    for index, message in enumerate(chat.messages):
        images = [image_digest(image) for image in message.get(IMAGES, ())]
        digest.update(repr((message["role"], message.get("tool_calls"), images)).encode())
        digest.update(hashlib.sha256(message["content"].encode()).digest())
        if message["role"] == "assistant":
            keys[index] = digest.hexdigest()
    return keys


@dataclass(frozen=True)
class Calibration:
    """The chunks that calibrate a model.

    Only a given text has a `coverage`. `replies` has the key of each that the chunks hold.
    """

    chunks: Chunks = field(default_factory=list)
    coverage: Coverage | None = None
    replies: frozenset[str] = frozenset()

    @cached_property
    def _bytes(self) -> bytes:
        return np.array(self.chunks, np.int64).tobytes()

    def saw(self, ids: Ids) -> bool:
        """Whether it holds these tokens or, of more than a telling run, any such run."""
        last = max(0, len(ids) - TELLING_RUN)
        runs = (ids[start : start + TELLING_RUN] for start in (*range(0, last, TELLING_RUN // 2), last))
        return any(run.astype(np.int64).tobytes() in self._bytes for run in runs)


def all_seen(paths: Sequence[Path]) -> InputError:
    return InputError(
        f"calibration uses all that {', '.join(map(str, paths))} has to validate on",
        "Give other data to validate on. Or give one file for both, and a fifth of it is held out.",
    )


@dataclass(frozen=True, slots=True)
class _Excerpt:
    """A piece of a long chat as its template prints it. The first `starts` the chat, and all have the keys of
    all its `replies`."""

    text: str
    starts: bool
    replies: tuple[str, ...]


def _long_chats_in_pieces(encoder: TextEncoder, records: Iterable[Record]) -> Iterator[Record | _Excerpt]:
    """The records, with each long chat cut up, so that a sample can take a part of it."""
    for record in records:
        if isinstance(record, Text) or record.images or record_size(record) <= _LONG_CHAT:
            yield record
            continue
        replies = tuple(reply_keys(record).values())
        text = render_chat(encoder.tokenizer.vocabulary, record, prompt_reply=False)
        for start in range(0, len(text), PIECE):
            yield _Excerpt(text[start : start + PIECE], start == 0, replies)


@dataclass(frozen=True)
class _Tokens:
    """Tokens that follow each other. Where they are `chats`, `ends` says where each stops."""

    ids: NDArray[np.integer]
    chats: Sequence[Chat | _Excerpt] = ()
    ends: Sequence[int] = ()

    def chats_in(self, start: int, stop: int) -> Sequence[Chat | _Excerpt]:
        return self.chats[bisect_right(self.ends, start) : bisect_left(self.ends, stop) + 1]


def _pooled(streams: Sequence[_Tokens]) -> _Tokens:
    tops = accumulate((len(stream.ids) for stream in streams), initial=0)
    ends = [top + end for top, stream in zip(tops, streams, strict=False) for end in stream.ends]
    chats = [chat for stream in streams for chat in stream.chats]
    return _Tokens(np.concatenate([np.empty(0, np.intc), *(stream.ids for stream in streams)]), chats, ends)


def _encoded_chats(encoder: TextEncoder, run: Iterable[Record | _Excerpt]) -> Iterator[_Tokens]:
    """Each chat of a run. A long chat's pieces are joined again, so that they have the whole's tokens."""
    chats: list[Chat | list[_Excerpt]] = []
    for record in run:
        if isinstance(record, Chat):
            chats.append(record)
        elif isinstance(record, _Excerpt):
            if record.starts or not chats or isinstance(chats[-1], Chat):
                chats.append([record])
            else:
                chats[-1].append(record)
    for chat in chats:
        if isinstance(chat, Chat):
            ids = encoder.chat(chat)
            yield _Tokens(np.array(ids, np.int64), [chat], [len(ids)])
        else:
            ids = encoder.rendered("".join(excerpt.text for excerpt in chat))
            yield _Tokens(np.array(ids, np.int64), chat[:1], [len(ids)])


def _streams(encoder: TextEncoder, runs: list[list[Record | _Excerpt]]) -> Iterator[_Tokens]:
    """The tokens of each run's texts, and then those of its chats."""
    texts = [[record for record in run if isinstance(record, Text)] for run in runs]
    parse = encoder.parses(chain.from_iterable(texts))
    for run, own_texts in zip(runs, texts, strict=True):
        yield _Tokens(gathered(encoder.texts(own_texts, parse)))
        yield _pooled([*_encoded_chats(encoder, run)])


def _replies_in(chats: Iterable[Chat | _Excerpt]) -> frozenset[str]:
    distinct = {id(chat): chat for chat in chats}.values()  # a chat may fill many chunks
    keys = (reply_keys(chat).values() if isinstance(chat, Chat) else chat.replies for chat in distinct)
    return frozenset(chain.from_iterable(keys))


def _without_held_out(records: Iterable[Record]) -> Iterator[Record]:
    numbers = count()
    return (record for record in records if isinstance(record, Text) or next(numbers) % _HELD_OUT != 1)


def _chunk_starts(
    streams: Iterable[_Tokens], context: int, seed: int, hold_out: bool
) -> list[tuple[_Tokens, int]]:
    """The stream and the offset of each chunk, in the order in which the chunks are taken."""
    starts = [(s, start) for s in streams for start in range(0, len(s.ids) - context + 1, context)]
    order = [starts[index] for index in spread(len(starts), seed)]
    plain = [index for index, (stream, _) in enumerate(order) if hold_out and not stream.chats]
    held = set(plain[len(plain) - math.ceil(len(plain) / _HELD_OUT) :])
    return [start for index, start in enumerate(order) if index not in held]


def read_calibration(
    encoder: TextEncoder,
    paths: Sequence[Path],
    context: int,
    most: int | None,
    seed: int,
    *,
    hold_out: bool = False,
) -> Calibration:
    """The calibration chunks, taken from the texts in turn. Texts that are shorter than a chunk are pooled.

    With `hold_out`, a fifth of the chats and of the chunks of text are left for validation.
    """
    by_text = []
    short = []
    available = 0.0
    estimated = False
    tokens = 0
    for path in paths:
        records = encoder.fitted(read_records(path))
        if hold_out:
            records = _without_held_out(records)
        sample = thinned(_long_chats_in_pieces(encoder, records), most, context, seed)
        streams = [*_streams(encoder, sample.runs)]
        short += [stream for stream in streams if len(stream.ids) < context]
        by_text.append(_chunk_starts(streams, context, seed, hold_out))
        found = sum(len(stream.ids) for stream in streams)
        tokens += found
        estimated |= sample.share < 1
        available += found / context / sample.share if sample.share < 1 else len(by_text[-1])
    by_text.append(_chunk_starts([_pooled(short)], context, seed, hold_out))
    starts = [*islice(filter(None, chain.from_iterable(zip_longest(*by_text))), most)]
    if not starts and hold_out and tokens:
        raise TooShortToDivideError(
            f"{', '.join(map(str, paths))} is too short to be divided between calibration and validation",
            "Give a longer text, or drop --text.",
        )
    if not starts:
        raise too_short(paths, tokens - len(paths) * len(encoder.tokenizer.prefix), context)
    chunks = with_bos(encoder.tokenizer, np.stack([s.ids[start : start + context] for s, start in starts]))
    chats = (chat for stream, start in starts for chat in stream.chats_in(start, start + context))
    return Calibration(
        chunks.tolist(),
        Coverage(len(chunks), round(available) + len(by_text[-1]), estimated),
        _replies_in(chats),
    )
