"""Continues many prompts at once. A prompt's result depends on neither the other prompts nor its slot."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import GgufsmithError, OptionError
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.prefixes import Ids, as_ids, shared_prefix
from ggufsmith.runtime.generating.saved_state import Saved
from ggufsmith.runtime.kv_cache import KvCache


class Prediction:
    """The next tokens' logits and probabilities: [sequences, vocabulary]. Each leaves the GPU on demand."""

    def __init__(self, ops: Ops, logits: Tensor) -> None:
        self._ops = ops
        self._logits = logits

    @cached_property
    def logits(self) -> Floats:
        return self._logits.cpu().numpy()

    @cached_property
    def probabilities(self) -> Floats:
        return self._ops.softmax(self._logits).cpu().numpy()


class Growing(Protocol):
    """A sequence that starts as its prompt, and takes a token at each `advance` until it has ended."""

    tokens: list[int]

    @property
    def ended_by(self) -> str: ...

    def advance(self, prediction: Prediction, row: int) -> None: ...

    def end(self, cause: GgufsmithError) -> None: ...


class Generator:
    """Generates sequences by continuous batching, each in a slot of the cache.

    A prompt reuses the prefix that it shares with a `saved` or a running sequence. When a slot is full, the
    context shifts: the first `keep` tokens and the later half of the rest stay. If `keep` is None, the
    sequence ends with an error instead.
    """

    def __init__(
        self, decoder: Decoder, cache: KvCache, keep: int | None, saved: Sequence[Saved] = ()
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._keep = keep
        self._saved = saved
        self._prefixes: dict[int, Ids] = {}  # the tokens that each slot starts with

    def _reusable(self, cached: Ids, ids: Ids) -> int:
        """How many of the `cached` tokens can serve as the start of `ids`. A recurrent state serves whole."""
        count = shared_prefix(cached, ids)
        if count < len(cached) and self._decoder.model.blueprint.is_recurrent:
            return 0
        return count

    def state_after(self, ids: list[int]) -> dict[str, Tensor]:
        """The cache of a sequence of these tokens, as a state file holds it."""
        self._prefill(0, ids)
        return self._cache.save(0)

    def _prefill(self, slot: int, ids: list[int]) -> None:
        """Makes a slot hold exactly these tokens."""
        cache = self._cache
        wanted = as_ids(ids)
        in_slots = [(self._reusable(prefix, wanted), other) for other, prefix in self._prefixes.items()]
        reused, source = max(in_slots, default=(0, 0))
        fitting = [saved for saved in self._saved if len(saved.tokens) <= cache.capacity]
        in_saved = [self._reusable(as_ids(saved.tokens), wanted) for saved in fitting]
        if max(in_saved, default=0) > reused:
            reused = max(in_saved)
            cache.restore(slot, fitting[in_saved.index(reused)].tensors)
            cache.remove(slot, start=reused)
        else:
            cache.copy(source, slot, stop=reused)
        self._decoder.prefill(cache, slot, ids[reused:])
        self._prefixes[slot] = wanted

    def _make_room(self, slot: int) -> None:
        """Shifts the context of a slot that is full."""
        cache = self._cache
        keep = self._keep
        if cache.used(slot) < cache.capacity:
            return
        if keep is None or cache.capacity - keep < 2 or cache.model.stream.positions:
            raise OptionError(
                f"the cache is full, at {cache.capacity} tokens", "Raise --context, or lower -n."
            )
        dropped = (cache.capacity - keep) // 2
        cache.remove(slot, keep, keep + dropped)
        cache.shift(slot, -dropped, keep)
        self._prefixes.pop(slot, None)

    def run(self, sequences: Sequence[Growing]) -> None:
        """Advances the sequences until all have ended."""
        waiting = deque(sequences)
        running: dict[int, Growing] = {}  # by slot
        while waiting or running:
            for slot in range(len(self._cache.positions)):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
                    self._prefill(slot, running[slot].tokens[:-1])
            for slot in list(running):
                try:
                    self._make_room(slot)
                except OptionError as error:
                    running.pop(slot).end(error)
            if running:
                self._step(dict(sorted(running.items())))
            running = {slot: sequence for slot, sequence in running.items() if not sequence.ended_by}

    def _step(self, running: dict[int, Growing]) -> None:
        model = self._decoder.model
        last_tokens = torch.tensor([sequence.tokens[-1:] for sequence in running.values()])
        logits = self._decoder.step(self._cache, [*running], last_tokens)
        if model.blueprint.is_recurrent:  # the states have moved past the prompts
            self._prefixes.clear()
        prediction = Prediction(model.ops, logits)
        for row, sequence in enumerate(running.values()):
            sequence.advance(prediction, row)
