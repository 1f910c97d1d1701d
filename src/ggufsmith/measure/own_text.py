"""Text that a model writes for itself, when the user gives none. It is cached by the model's content."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.progress import log, progress
from ggufsmith.base.sizes import format_size
from ggufsmith.base.store import if_cacheable, read_record, write_record
from ggufsmith.data.chunks import Chunks
from ggufsmith.data.prompts import CALIBRATION, VALIDATION, Prompt
from ggufsmith.measure.caching import model_entry
from ggufsmith.runtime.decoder import Decoder, sequence_bytes, weight_bytes, what_fits
from ggufsmith.runtime.generating.writers import Writer, write
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.chat import Chat, encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer

_PROMPTS = {"calibration": CALIBRATION, "validation": VALIDATION}
_TEMPERATURE = 1.0


@dataclass(frozen=True)
class _Sample:
    purpose: str
    index: int

    @property
    def key(self) -> str:
        return f"{self.purpose} {self.index}"


def own_text(
    model: Model, tokenizer: Tokenizer, counts: Mapping[str, int], length: int, seed: int, memory: int
) -> dict[str, Chunks]:
    """That many chunks for "calibration" and for "validation". The two never share a prompt."""
    samples = [_Sample(purpose, index) for purpose, number in counts.items() for index in range(number)]
    with model_entry("text", model, repr(_PROMPTS), _TEMPERATURE, length, seed) as folder:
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

    def writer(sample: _Sample) -> Writer:
        prompts, turn = _PROMPTS[sample.purpose], count(sample.index, 5)
        random = np.random.default_rng([seed, list(_PROMPTS).index(sample.purpose), sample.index])
        return Writer(lambda: encode(prompts[next(turn) % len(prompts)]), tokenizer.stop_ids, random)

    writers = [writer(sample) for sample in samples]
    decoder = Decoder(model, resident)
    with progress("Sampling text", len(samples) * (length - 1)) as advance:
        for first in range(0, len(writers), together):
            write(
                decoder,
                writers[first : first + together],
                length,
                _TEMPERATURE,
                [*tokenizer.vocabulary.suppressed],
                advance,
            )
    return {sample.key: writer.tokens for sample, writer in zip(samples, writers, strict=True)}


def _can_chat(tokenizer: Tokenizer) -> bool:
    try:
        return bool(encode_chat(tokenizer, Chat.asking("Hello"), prompt_reply=True))
    except InputError as error:
        if tokenizer.vocabulary.templates:
            log.warning(f"{error}; its own text will have no chats")
        return False
