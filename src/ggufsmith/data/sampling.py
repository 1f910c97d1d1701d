"""Even samples of data of any size, in one pass and in memory that does not grow with it."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, Protocol, TypeVar

from ggufsmith.tokenizer.chat import IMAGES, Chat, Message

_BLOCK = 32  # characters for each token of a chunk, so that a block holds a few chunks
_FEWEST_BLOCKS = 64
_IMAGE = 2048  # characters that one counts for


class HasText(Protocol):
    @property
    def text(self) -> str: ...


R = TypeVar("R", bound=HasText | Chat)


@dataclass(frozen=True)
class Thinned(Generic[R]):
    """The records that are kept of some data, in `runs` that follow each other. They are that `share` of the
    data's characters."""

    runs: list[list[R]]
    share: float = 1


def message_size(message: Message) -> int:
    """The characters that a message counts for."""
    return len(message["content"]) + 1 + _IMAGE * len(message.get(IMAGES, ()))


def record_size(record: HasText | Chat) -> int:
    """The characters that a record counts for."""
    return sum(map(message_size, record.messages)) if isinstance(record, Chat) else len(record.text)


def _blocks(records: Iterable[R], least: int) -> Iterator[tuple[list[R], int]]:
    """Runs of records that have at least that many characters, and their sizes."""
    block: list[R] = []
    size = 0
    for record in records:
        block.append(record)
        size += record_size(record)
        if size >= least:
            yield block, size
            block = []
            size = 0
    if block:
        yield block, size


def thinned(records: Iterable[R], chunks: int | None, context: int, seed: int) -> Thinned[R]:
    """Enough records for that many chunks, or else all. It keeps blocks at even steps, and doubles the step
    whenever there are too many."""
    if chunks is None:
        return Thinned([list(records)])
    coin = random.Random(seed)
    most = max(2 * chunks, _FEWEST_BLOCKS)
    kept: dict[int, tuple[list[R], int]] = {}
    step = 1
    first = 0
    total = 0
    for index, (block, size) in enumerate(_blocks(records, _BLOCK * max(context, 512))):
        total += size
        if index % step == first:
            kept[index] = block, size
        if len(kept) > most:
            if coin.random() < 0.5:
                first += step
            step *= 2
            kept = {index: entry for index, entry in kept.items() if index % step == first}
    if step == 1:
        return Thinned([[record for block, _ in kept.values() for record in block]])
    return Thinned([block for block, _ in kept.values()], sum(size for _, size in kept.values()) / total)


def spread(size: int, seed: int) -> Iterator[int]:
    """Every index below `size`, in an order whose every beginning is spread evenly over them: van der
    Corput's sequence, shifted by the seed."""
    bits = size.bit_length()
    shift = random.Random(seed).getrandbits(48)
    seen: set[int] = set()
    for number in count():
        if len(seen) == size:
            return
        place = (int(f"{number:0{bits}b}"[::-1], 2) << (48 - bits)) + shift
        index = (place % (1 << 48) * size) >> 48
        if index not in seen:
            seen.add(index)
            yield index
