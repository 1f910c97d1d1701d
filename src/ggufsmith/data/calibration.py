"""The chunks that calibration runs, drawn from all of the user's data, and a memory of what they hold."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, count, islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import InputError
from ggufsmith.base.records import key_of
from ggufsmith.data.chunks import Chunks, Ids, TextEncoder, gathered, too_short, with_bos
from ggufsmith.data.records import Record, Text, read_records
from ggufsmith.data.sampling import spread, thinned
from ggufsmith.data.texts import Coverage
from ggufsmith.tokenizer.chat import Chat

TELLING_RUN = 64  # tokens: texts that share so many in a row are the same text
_HELD_OUT = 5  # one part in so many, of data that serves for validation too


def reply_key(chat: Chat, index: int) -> str:
    """A reply is known by its chat up to there."""
    turns = [(m["role"], m["content"], str(m.get("tool_calls"))) for m in chat.messages[: index + 1]]
    return key_of(turns, [*map(file_digest, chat.pictures)])


@dataclass(frozen=True)
class Calibration:
    """Only a given text has a `coverage`. `replies` has the key of each that the chunks hold."""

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


@dataclass(frozen=True)
class _Tokens:
    """Tokens that follow each other. Where they are `chats`, `ends` says where each stops."""

    ids: NDArray[np.integer]
    chats: Sequence[Chat] = ()
    ends: Sequence[int] = ()

    def chats_in(self, start: int, stop: int) -> Sequence[Chat]:
        return self.chats[bisect_right(self.ends, start) : bisect_left(self.ends, stop) + 1]


def _pooled(streams: Sequence[_Tokens]) -> _Tokens:
    tops = accumulate((len(stream.ids) for stream in streams), initial=0)
    ends = [top + end for top, stream in zip(tops, streams, strict=False) for end in stream.ends]
    chats = [chat for stream in streams for chat in stream.chats]
    return _Tokens(np.concatenate([np.empty(0, np.intc), *(stream.ids for stream in streams)]), chats, ends)


def _streams(encoder: TextEncoder, runs: list[list[Record]]) -> Iterator[_Tokens]:
    parse = encoder.parses(chain.from_iterable(runs))
    for run in runs:
        yield _Tokens(gathered(encoder.texts(run, parse)))
        chats = [record for record in run if isinstance(record, Chat)]
        encoded = [np.array(encoder.chat(chat), np.int64) for chat in chats]
        yield _pooled([_Tokens(ids, [chat], [len(ids)]) for chat, ids in zip(chats, encoded, strict=True)])


def _without_held_out(records: Iterable[Record]) -> Iterator[Record]:
    numbers = count()
    return (record for record in records if isinstance(record, Text) or next(numbers) % _HELD_OUT != 1)


def _places(streams: Iterable[_Tokens], context: int, seed: int, hold_out: bool) -> list[tuple[_Tokens, int]]:
    """Of the chunks, in the order in which they are taken."""
    places = [(s, start) for s in streams for start in range(0, len(s.ids) - context + 1, context)]
    order = [places[index] for index in spread(len(places), seed)]
    plain = [index for index, (stream, _) in enumerate(order) if hold_out and not stream.chats]
    held = set(plain[len(plain) - math.ceil(len(plain) / _HELD_OUT) :])
    return [place for index, place in enumerate(order) if index not in held]


def read_calibration(
    encoder: TextEncoder,
    paths: Sequence[Path],
    context: int,
    most: int | None,
    seed: int,
    *,
    hold_out: bool = False,
) -> Calibration:
    """The texts take turns, and those shorter than a chunk are pooled. With `hold_out`, a fifth of the chats
    and of the chunks of text are left for validation."""
    turns, short, available, estimated, tokens = [], [], 0.0, False, 0
    for path in paths:
        records = encoder.fitted(read_records(path))
        sample = thinned(_without_held_out(records) if hold_out else records, most, context, seed)
        streams = [*_streams(encoder, sample.runs)]
        short += [stream for stream in streams if len(stream.ids) < context]
        turns.append(_places(streams, context, seed, hold_out))
        tokens += (found := sum(len(stream.ids) for stream in streams))
        estimated |= sample.share < 1
        available += found / context / sample.share if sample.share < 1 else len(turns[-1])
    turns.append(_places([_pooled(short)], context, seed, hold_out))
    places = [*islice(filter(None, chain.from_iterable(zip_longest(*turns))), most)]
    if not places and hold_out and tokens:
        raise InputError(
            f"{', '.join(map(str, paths))} is too short to be divided between calibration and validation",
            "Give a longer text, or drop --text.",
        )
    if not places:
        raise too_short(paths, tokens - len(paths) * len(encoder.tokenizer.prefix), context)
    chunks = with_bos(encoder.tokenizer, np.stack([s.ids[start : start + context] for s, start in places]))
    chats = (chat for stream, start in places for chat in stream.chats_in(start, start + context))
    return Calibration(
        chunks.tolist(),
        Coverage(len(chunks), round(available) + len(turns[-1]), estimated),
        frozenset(reply_key(chat, index) for chat in chats for index in chat.replies),
    )
