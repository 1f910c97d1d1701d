"""Which tokens of a text are scored: the second half of each chunk, as in llama.cpp, or a chat's replies."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, takewhile, zip_longest
from pathlib import Path

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.progress import log
from ggufsmith.data.calibration import TELLING_RUN, Calibration, all_seen, reply_key
from ggufsmith.data.chunks import Ids, TextEncoder, cut, gathered, too_short, with_bos
from ggufsmith.data.records import Record, Text, read_records
from ggufsmith.data.sampling import spread, thinned
from ggufsmith.data.texts import Sample
from ggufsmith.tokenizer.chat import PICTURES, Chat, Message, render_chat


def shared_start(rows: list[list[int]]) -> int:
    """How many tokens they all begin with."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))))


def find_reply(encoder: TextEncoder, chat: Chat, index: int, ids: list[int]) -> slice | None:
    """A reply is the tokens that change when it is replaced, and the token that ends its turn.

    Rendering a chat's beginning would not find it: many templates write the last turn differently.
    """
    tokenizer, calls = encoder.tokenizer, chat.messages[index].get("tool_calls")
    # A template may refuse a tool's result that follows no call, so then a user speaks in its place.
    after: list[Message] = [{"role": "user", "content": "?"}] if calls else [*chat.messages[index + 1 :]]
    others = [
        encoder.chat(
            replace(chat, messages=[*chat.messages[:index], {"role": "assistant", "content": word}, *after])
        )
        for word in ("A", "z")
    ]
    start = shared_start([ids, *others])
    if start == len(ids) or others[0] == others[1]:  # the template leaves it out
        return None
    if calls:
        stop = next((at + 1 for at in range(start, len(ids)) if ids[at] in tokenizer.ending_ids), len(ids))
    else:
        stop = len(ids) - shared_start([each[start:][::-1] for each in (ids, *others)])
        ends = [
            token in tokenizer.stop_ids
            or (token >= 0 and tokenizer.vocabulary.types[token] == TokenType.CONTROL)
            for token in ids[stop : stop + 2]  # some templates put a space first
        ]
        stop += ends.index(True) + 1 if any(ends) else 0
    return slice(max(start, 1), stop) if stop > max(start, 1) else None


_LOOKED_AT = 64  # records, to tell whether a text that is read in order is rendered chats
_SHORTEST_CHUNK = 4  # tokens, as for --context


@dataclass(frozen=True, slots=True)
class Passage:
    """Tokens that are run from an empty cache, and those among them whose prediction is `scored`. A chat has
    its rendered `text`, and its `exchanges`: the chat up to each reply that is scored whole. Where a
    checkpoint reads other tokens, those are its `original`, with the same ones scored."""

    tokens: Ids
    scored: Sequence[slice]
    text: str | None = None
    original: "Passage | None" = None
    exchanges: Sequence[Chat] = ()


def second_halves(chunks: Ids) -> list[Passage]:
    half = (slice(chunks.shape[-1] // 2 + 1, None),)
    return [Passage(chunk, half) for chunk in chunks]


@dataclass
class _Chooser:
    """Counts the `chats` that it is shown, those that were too long, and what calibration had seen."""

    encoder: TextEncoder
    longest: int
    calibration: Calibration = field(default_factory=Calibration)
    chats: int = 0
    too_long: int = 0
    seen: int = 0

    def passage(self, candidate: Chat | Ids) -> Passage | None:
        if isinstance(candidate, Chat):
            return self._of_chat(candidate)
        (passage,) = second_halves(with_bos(self.encoder.tokenizer, candidate[None]))
        is_seen = self.calibration.saw(passage.tokens[passage.scored[0]])
        self.seen += is_seen
        return None if is_seen else passage

    def _of_chat(self, chat: Chat) -> Passage | None:
        text = (
            None
            if chat.pictures
            else render_chat(self.encoder.tokenizer.vocabulary, chat, prompt_reply=False)
        )
        ids, replies = self.encoder.chat(chat) if text is None else self.encoder.rendered(text), []
        self.chats, self.too_long = self.chats + 1, self.too_long + (len(ids) > self.longest)
        exchanges = []
        for index in chat.replies:
            if PICTURES in chat.messages[index] or not (reply := find_reply(self.encoder, chat, index, ids)):
                continue
            if reply.start >= self.longest:
                break
            is_long_and_seen = len(ids[reply]) >= TELLING_RUN and self.calibration.saw(np.array(ids[reply]))
            if is_long_and_seen or reply_key(chat, index) in self.calibration.replies:
                self.seen += 1
            else:
                replies.append(reply)
                if chat.is_answer(index) and reply.stop <= self.longest:
                    exchanges.append(chat.up_to(index + 1))
        if not replies:
            return None
        return Passage(
            np.array(ids[: min(self.longest, replies[-1].stop)]), replies, text, exchanges=exchanges
        )

    def fill(
        self, candidates: Iterable[Chat | Ids], tokens: int | None, paths: Sequence[Path]
    ) -> list[Passage]:
        """Those that first make up so many tokens."""
        passages, total, names = [], 0, ", ".join(map(str, paths))
        for passage in filter(None, map(self.passage, candidates)):
            passages.append(passage)
            if tokens and (total := total + len(passage.tokens)) >= tokens:
                break
        if self.seen and not passages:
            raise all_seen(paths)
        if self.chats and not passages:
            raise InputError(
                f"no chat in {names} has a reply in its first {self.longest} tokens",
                'Only messages with the role "assistant" are scored.',
            )
        if self.seen:
            log.info(f"validation skips what calibration saw of {names}")
        if self.too_long:
            log.warning(
                f"{self.too_long} of {self.chats} chats are cut to the context of {self.longest} tokens"
            )
        return passages


def _in_order(encoder: TextEncoder, path: Path) -> tuple[Iterator[Record], bool]:
    records = encoder.fitted(read_records(path))
    first = [*islice(records, _LOOKED_AT)]
    return chain(first, records), encoder.parses(first)


def first_chunks(encoder: TextEncoder, path: Path, context: int, count: int | None) -> Ids:
    """As llama-perplexity cuts them, before a BOS takes the first place in each."""

    def refusing_chats(records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if isinstance(record, Chat):
                raise OptionError(
                    f"{path} has chats, but a base file scores the second "
                    "half of each chunk, and not replies",
                    "Use --reference in place of --kl-divergence-base.",
                )
            yield record

    records, parse = _in_order(encoder, path)
    ids = gathered(encoder.texts(refusing_chats(records), parse), count and count * context)
    if len(ids) < context:
        raise too_short([path], len(ids) - len(encoder.tokenizer.prefix), context)
    return cut(ids, context)[:count].astype(np.int64)


def first_passages(
    encoder: TextEncoder, path: Path, context: int, count: int | None, longest: int
) -> list[Passage]:
    """From the start, until they fill `count` chunks. A chat is cut only past `longest` tokens."""
    records, parse = _in_order(encoder, path)
    rest = np.empty(0, np.intc)

    def candidates() -> Iterator[Chat | Ids]:
        nonlocal rest
        for is_text, run in groupby(records, lambda record: isinstance(record, Text)):
            if not is_text:
                yield from (record for record in run if isinstance(record, Chat))
                continue
            for piece in encoder.texts(run, parse):
                chunks = cut(ids := np.concatenate([rest, np.array(piece, np.intc)]), context)
                rest = ids[chunks.size :]
                yield from chunks.astype(np.int64)

    if not (passages := _Chooser(encoder, longest).fill(candidates(), count and count * context, [path])):
        raise too_short([path], len(rest) - len(encoder.tokenizer.prefix), context)
    return passages


@dataclass
class _Census:
    """Counts what some texts have to score, as their records go by."""

    chats: int = 0
    chunks: float = 0
    estimated: bool = False

    def counting(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if isinstance(record, Chat) and record.replies:
                self.chats += 1
            yield record

    def sample(self, passages: Sequence[Passage]) -> Sample:
        counts = {"chats": self.chats, "chunks": self.chunks}
        unit = " and ".join(unit for unit, count in counts.items() if count)
        return Sample(len(passages), self.chats + round(self.chunks), unit, self.estimated)


def _chunks_of_whole(ids: NDArray[np.intc], context: int, path: Path, say_rest: bool) -> list[Ids]:
    """The chunks of a file's whole text. A text that fills no chunk is one short chunk."""
    if _SHORTEST_CHUNK <= len(ids) < context:
        return [ids.astype(np.int64)]
    if say_rest and len(ids) % context:
        log.info(f"the last {len(ids) % context} tokens of {path} fill no chunk, and are not scored")
    return [*cut(ids, context).astype(np.int64)]


def spread_passages(
    encoder: TextEncoder,
    paths: Sequence[Path],
    context: int,
    count: int | None,
    longest: int,
    seed: int,
    calibration: Calibration,
) -> tuple[list[Passage], Sample]:
    """Passages from all over the texts, which take turns, and how much of the texts they are.

    Nothing that `calibration` saw is scored.
    """
    census = _Census()
    turns: list[list[Chat | Ids]] = []
    tokens = 0
    for path in paths:
        kept = thinned(census.counting(encoder.fitted(read_records(path))), count, context, seed)
        parse = encoder.parses(chain.from_iterable(kept.runs))
        found: list[Chat | Ids] = []
        for run in kept.runs:
            ids = gathered(encoder.texts(run, parse))
            tokens += len(ids)
            if kept.share == 1:
                chunks = _chunks_of_whole(ids, context, path, say_rest=count is None)
                census.chunks += len(chunks)
            else:
                chunks = [*cut(ids, context).astype(np.int64)]
                census.chunks += len(ids) / context / kept.share
                census.estimated |= len(ids) > 0
            found += [record for record in run if isinstance(record, Chat)]
            found += chunks
        turns.append([found[index] for index in spread(len(found), seed)])

    candidates = [each for each in chain.from_iterable(zip_longest(*turns)) if each is not None]
    if not any(isinstance(each, Chat) or len(each) == context for each in candidates):
        raise too_short(paths, tokens - len(paths) * len(encoder.tokenizer.prefix), context)
    passages = _Chooser(encoder, longest, calibration).fill(candidates, count and count * context, paths)
    return passages, census.sample(passages)
