"""Which tokens of a text are scored: the second half of each chunk, as in llama.cpp, or a chat's replies."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, groupby, islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.progress import log
from ggufsmith.data.calibration import TELLING_RUN, Calibration, all_seen, reply_keys
from ggufsmith.data.chunks import Ids, TextEncoder, beginning, cut, gathered, too_short, with_bos
from ggufsmith.data.records import Record, Text, read_records
from ggufsmith.data.replies import find_replies, sequel
from ggufsmith.data.sampling import message_size, spread, thinned
from ggufsmith.data.texts import Sample
from ggufsmith.tokenizer.chat import IMAGES, Chat, render_chat

_LOOKED_AT = 64  # records, to tell whether a text that is read in order is rendered chats
_SHORTEST_CHUNK = 4  # tokens, as for --context
_CHARACTERS_IN_A_TOKEN = 8  # more than ordinary text has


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


def _shortened(encoder: TextEncoder, chat: Chat, budget: int | None, longest: int) -> tuple[Chat, int]:
    """Enough of a chat for a `budget` of tokens, and how many of its first messages may be scored.

    A very long message keeps only what reaches past the `longest` context.
    """
    messages = chat.messages
    count = len(messages)
    if budget:
        sizes = enumerate(accumulate(map(message_size, messages)))
        enough = (index for index, size in sizes if size >= _CHARACTERS_IN_A_TOKEN * budget)
        count = next((index + 1 for index in enough if messages[index]["role"] == "assistant"), count)
    kept = []
    for message in [*messages[:count], *sequel(messages, count - 1)]:
        if IMAGES not in message:
            message = message | {"content": beginning(encoder.rendered, message["content"], longest)}
        kept.append(message)
    return replace(chat, messages=kept), count


@dataclass
class _Chooser:
    """Takes passages until they have a `budget` of tokens, or all. A chat is taken whole, unless it alone has
    more than that: it then ends with the reply that fills the budget.

    It counts the `chats` that it is shown, those that were `too_long` for the context, and what calibration
    had `seen`.
    """

    encoder: TextEncoder
    longest: int
    budget: int | None
    calibration: Calibration = field(default_factory=Calibration)
    chats: int = 0
    too_long: int = 0
    seen: int = 0
    took_part_of_a_chat: bool = False

    def passage(self, candidate: Chat | Ids) -> Passage | None:
        if isinstance(candidate, Chat):
            self.chats += 1
            return self._of_chat(candidate, self.budget)
        (passage,) = second_halves(with_bos(self.encoder.tokenizer, candidate[None]))
        is_seen = self.calibration.saw(passage.tokens[passage.scored[0]])
        self.seen += is_seen
        return None if is_seen else passage

    def _of_chat(self, whole: Chat, budget: int | None) -> Passage | None:
        chat, count = _shortened(self.encoder, whole, budget, self.longest)
        if chat.images:
            text = None
            ids = self.encoder.chat(chat)
        else:
            text = render_chat(self.encoder.tokenizer.vocabulary, chat, prompt_reply=False)
            ids = self.encoder.rendered(text)

        keys = reply_keys(whole) if self.calibration.replies else {}
        replies = []
        exchanges = []
        ends_early = False
        for index, reply in find_replies(self.encoder, chat, ids):
            if reply.start >= self.longest:
                break
            if index >= count:
                ends_early = True
                break
            is_long_and_seen = len(ids[reply]) >= TELLING_RUN and self.calibration.saw(np.array(ids[reply]))
            if is_long_and_seen or keys.get(index) in self.calibration.replies:
                self.seen += 1
            else:
                replies.append(reply)
                if whole.is_answer(index) and reply.stop <= self.longest:
                    exchanges.append(whole.up_to(index + 1))
            if self.budget and replies and self.budget <= reply.stop <= self.longest:
                ends_early = index < whole.replies[-1]
                break

        if ends_early and not replies:  # calibration saw the beginning, and perhaps not the rest
            return self._of_chat(whole, None)
        self.took_part_of_a_chat |= ends_early
        self.too_long += len(ids) > self.longest and not ends_early
        if not replies:
            return None
        tokens = np.array(ids[: min(self.longest, replies[-1].stop)])
        return Passage(tokens, replies, text, exchanges=exchanges)

    def fill(self, candidates: Iterable[Chat | Ids], paths: Sequence[Path]) -> list[Passage]:
        """The passages of the first candidates that make up the budget."""
        passages = []
        tokens = 0
        for passage in filter(None, map(self.passage, candidates)):
            passages.append(passage)
            tokens += len(passage.tokens)
            if self.budget and tokens >= self.budget:
                break
        names = ", ".join(map(str, paths))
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
    """A text's first chunks as llama-perplexity cuts them, before a BOS replaces each one's first token."""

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
    """A text's first passages, which fill `count` chunks. A chat is cut only past `longest` tokens."""
    records, parse = _in_order(encoder, path)
    rest = np.empty(0, np.intc)

    def candidates() -> Iterator[Chat | Ids]:
        nonlocal rest
        for is_text, run in groupby(records, lambda record: isinstance(record, Text)):
            if not is_text:
                yield from (record for record in run if isinstance(record, Chat))
                continue
            for piece in encoder.texts(run, parse):
                ids = np.concatenate([rest, np.array(piece, np.intc)])
                chunks = cut(ids, context)
                rest = ids[chunks.size :]
                yield from chunks.astype(np.int64)

    passages = _Chooser(encoder, longest, count and count * context).fill(candidates(), [path])
    if not passages:
        raise too_short([path], len(rest) - len(encoder.tokenizer.prefix), context)
    return passages


@dataclass
class _Census:
    """Counts what some texts have to score, as their records go by."""

    chats: int = 0
    replies: int = 0
    chunks: float = 0
    estimated: bool = False

    def counting(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if isinstance(record, Chat) and record.replies:
                self.chats += 1
                self.replies += len(record.replies)
            yield record

    def sample(self, passages: Sequence[Passage], *, by_replies: bool) -> Sample:
        if by_replies:
            used = sum(len(passage.scored) for passage in passages)
            counts = {"replies": self.replies, "chunks": round(self.chunks)}
        else:
            used = len(passages)
            counts = {"chats": self.chats, "chunks": round(self.chunks)}
        unit = " and ".join(unit for unit, count in counts.items() if count)
        return Sample(used, sum(counts.values()), unit, self.estimated)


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
    by_text: list[list[Chat | Ids]] = []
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
        by_text.append([found[index] for index in spread(len(found), seed)])

    candidates = [each for each in chain.from_iterable(zip_longest(*by_text)) if each is not None]
    if not any(isinstance(each, Chat) or len(each) == context for each in candidates):
        raise too_short(paths, tokens - len(paths) * len(encoder.tokenizer.prefix), context)
    chooser = _Chooser(encoder, longest, count and count * context, calibration)
    passages = chooser.fill(candidates, paths)
    return passages, census.sample(passages, by_replies=chooser.took_part_of_a_chat)
