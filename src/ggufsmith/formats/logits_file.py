"""llama-perplexity's --kl-divergence-base file: a text's tokens, then a model's log-probabilities at each
scored position, as 16-bit codes between a floor and the likeliest token's."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import InputFile, refuse_stand_in
from ggufsmith.base.outputs import atomic_output

Records = NDArray[np.void]
AppendLogits = Callable[[Floats], None]

DEPTH = 16  # in nats: the codes reach no further down, and llama.cpp's KL divergence stops there

_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3i")  # then the context, the vocabulary's size and the number of chunks
_AGAIN = "Write it again, with --kl-divergence-base and without --kl-divergence."


def _record(vocabulary: int) -> np.dtype[Any]:
    return np.dtype([("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", (vocabulary + vocabulary % 2,))])


def file_size(chunks: int, context: int, vocabulary: int) -> int:
    return _HEADER.size + chunks * (4 * context + (context - 1) // 2 * _record(vocabulary).itemsize)


@contextmanager
def logits_writer(
    path: Path, chunks: NDArray[np.int64], vocabulary: int, *, force: bool
) -> Iterator[AppendLogits]:
    """Takes the logits of the scored positions in order, as [positions, vocabulary]."""
    count, context = chunks.shape
    with atomic_output(path, file_size(count, context, vocabulary), force=force) as file:
        header = _HEADER.pack(_MAGIC, context, vocabulary, count) + chunks.astype("<i4").tobytes()
        file.write(0, header)
        offset = len(header)

        def append(logits: Floats) -> None:
            nonlocal offset
            records = np.zeros(len(logits), _record(vocabulary))
            for record, row in zip(records, logits, strict=True):
                below = row - row.max()
                floor = max(float(below.min()), -DEPTH)
                record["step"] = -floor / 65535
                record["floor"] = floor - np.log(np.exp(below).sum())
                if floor:
                    record["codes"][:vocabulary] = np.rint((1 - below.clip(floor) / floor) * 65535)
            file.write(offset, records.view(np.uint8))
            offset += records.nbytes

        yield append


class LogitsFile:
    """A base file for KL divergence.

    `chunks` are its tokens, [chunks, context], before a BOS replaces the first of each.
    """

    def __init__(self, path: Path, vocabulary: int) -> None:
        """Opens a base file for a model with `vocabulary` tokens."""
        refuse_stand_in(path)
        self.path = path
        self.vocabulary = vocabulary
        self._file = InputFile(path)
        size = self._file.size
        self._record = _record(vocabulary)
        header = self._file.read(0, min(size, _HEADER.size)).tobytes()
        if not header.startswith(_MAGIC):
            raise InputError(f"{path} is not a --kl-divergence-base file", "Give one that perplexity wrote.")
        if size < _HEADER.size:
            raise InputError(f"{path} is cut short in its header", _AGAIN)
        _, context, stated, count = _HEADER.unpack(header)
        if context < 3 or min(stated, count) < 1:
            raise self._damaged(f"it states {count} chunks of {context} tokens from a vocabulary of {stated}")
        if stated != vocabulary:
            raise InputError(
                f"{path} is for a vocabulary of {stated} tokens, but the model has {vocabulary}",
                "It was made by another model. Write it with the one that this was made from.",
            )
        expected = file_size(count, context, vocabulary)
        if size != expected:
            fault = "is cut short" if size < expected else "is too long"
            raise InputError(f"{path} {fault}: it has {size:,} bytes, and not {expected:,}", _AGAIN)
        tokens = self._file.read(_HEADER.size, 4 * count * context).view("<i4")
        unknown = tokens[(tokens < 0) | (tokens >= vocabulary)]
        if len(unknown):
            raise self._damaged(f"it holds the token {unknown[0]}, in a vocabulary of {vocabulary}")
        self.chunks = tokens.astype(np.int64).reshape(count, context)
        self._start = _HEADER.size + tokens.nbytes
        self.read(count * ((context - 1) // 2) - 1, 1)  # an unfinished download ends in zeros

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged: {cause}", _AGAIN)

    def read(self, first: int, count: int) -> Records:
        size = self._record.itemsize
        records = self._file.read(self._start + first * size, count * size).view(self._record)
        for index in range(count):
            with np.errstate(all="ignore"):
                total = np.exp(self.log_probs(records[index : index + 1], 0, self.vocabulary)).sum()
            if not abs(total - 1) < 0.01 + self.vocabulary * np.exp(-DEPTH):  # the floor lifts the rarest
                raise self._damaged(f"the probabilities at position {first + index} add up to {total:.4g}")
        return records

    @staticmethod
    def log_probs(records: Records, start: int, stop: int) -> Floats:
        """The log-probabilities of the vocabulary's ids from `start` to `stop`: [records, stop - start]."""
        values: Floats = (
            records["floor"][:, None] + records["step"][:, None] * records["codes"][:, start:stop]
        )
        return values
