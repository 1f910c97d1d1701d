"""Text that a model writes for itself, when the user gives none. It is cached by the model's content."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from ggufsmith.base.errors import GgufsmithError, InputError, OptionError
from ggufsmith.base.progress import Advance, log, progress
from ggufsmith.base.records import read_record, write_record
from ggufsmith.base.sizes import format_size
from ggufsmith.cache.store import if_cacheable
from ggufsmith.data.chunks import Chunks
from ggufsmith.data.prompts import CALIBRATION, VALIDATION, Prompt
from ggufsmith.runtime.cache import KvCache
from ggufsmith.runtime.decoder import Decoder, sequence_bytes, weight_bytes, what_fits
from ggufsmith.runtime.generating.generation import Generator, Prediction
from ggufsmith.runtime.generating.samplers import draw
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.chat import Chat, encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer

_PROMPTS = {"calibration": CALIBRATION, "validation": VALIDATION}


@dataclass(frozen=True)
class _Sample:
    purpose: str
    index: int

    @property
    def key(self) -> str:
        return f"{self.purpose} {self.index}"


class _Chunk:
    """A prompt, what the model samples after it, and another prompt whenever it stops."""

    def __init__(
        self,
        prompts: Iterator[list[int]],
        length: int,
        tokenizer: Tokenizer,
        random: np.random.Generator,
        progress: Advance,
    ) -> None:
        self._prompts, self._length, self._random, self._progress = prompts, length, random, progress
        self._stop_ids, self._suppressed = tokenizer.stop_ids, [*tokenizer.vocabulary.suppressed]
        self._forced = deque(next(prompts))
        self.tokens, self.ended_by = [self._forced.popleft()], "" if length > 1 else "length"

    def advance(self, prediction: Prediction, row: int) -> None:
        if self._forced:
            self.tokens.append(self._forced.popleft())
        else:
            prediction.probabilities[row, self._suppressed] = 0
            self.tokens.append(draw(prediction.probabilities[row], self._random))
            if self.tokens[-1] in self._stop_ids:
                self._forced.extend(next(self._prompts))
        self._progress(1)
        if len(self.tokens) == self._length:
            self.ended_by = "length"

    def end(self, cause: GgufsmithError) -> None:
        raise cause


def own_text(
    model: Model, tokenizer: Tokenizer, counts: Mapping[str, int], length: int, seed: int, memory: int
) -> dict[str, Chunks]:
    """That many chunks for "calibration" and for "validation". The two never share a prompt."""
    samples = [_Sample(purpose, index) for purpose, number in counts.items() for index in range(number)]
    with model.cache_entry("text", repr(_PROMPTS), length, seed) as folder:
        known: dict[str, list[int]] = read_record(folder / "text.json").get("chunks", {})
        if missing := [sample for sample in samples if sample.key not in known]:
            known |= _write(model, tokenizer, missing, length, seed, memory)
            with if_cacheable():
                write_record(folder / "text.json", chunks=known)
    return {
        purpose: [known[sample.key] for sample in samples if sample.purpose == purpose] for purpose in counts
    }


def _write(
    model: Model, tokenizer: Tokenizer, samples: list[_Sample], length: int, seed: int, memory: int
) -> dict[str, list[int]]:
    needed = weight_bytes(model) + sequence_bytes(model, length)
    together, resident = what_fits(model, length, memory)
    if needed > memory and resident < model.settings.layers:
        raise OptionError(
            f"{model.source.label} needs {format_size(needed)} of memory to write its own text, "
            f"and has {format_size(memory)}",
            "Give texts with --calibration and --text (or --no-validate), which need one layer at a time.",
        )
    model.check_weights()
    chats = _can_chat(tokenizer)

    def encode(prompt: Prompt) -> list[int]:
        if prompt.chat and chats:
            ids = encode_chat(tokenizer, Chat.asking(prompt.text), prompt_reply=True)
        else:
            ids = tokenizer.encode(f"Question: {prompt.text}\nAnswer:" if prompt.chat else prompt.text)
        return tokenizer.with_prefix(ids)

    chunks = {}
    with progress("Sampling text", len(samples) * (length - 1)) as advance:
        for sample in samples:
            prompts = map(encode, islice(cycle(_PROMPTS[sample.purpose]), sample.index, None, 5))
            random = np.random.default_rng([seed, list(_PROMPTS).index(sample.purpose), sample.index])
            chunks[sample.key] = _Chunk(prompts, length, tokenizer, random, advance)
        cache = KvCache(model, min(together, len(chunks)), length)
        Generator(Decoder(model, resident), cache, None).run([c for c in chunks.values() if not c.ended_by])
    return {key: chunk.tokens for key, chunk in chunks.items()}


def _can_chat(tokenizer: Tokenizer) -> bool:
    try:
        return bool(encode_chat(tokenizer, Chat.asking("Hello"), prompt_reply=True))
    except InputError as error:
        if tokenizer.vocabulary.templates:
            log.warning(f"{error}; its own text will have no chats")
        return False
