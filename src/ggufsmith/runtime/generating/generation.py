"""Continues many prompts at once. What one gets depends on neither the others nor its slot."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import GgufsmithError, OptionError
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.saved_state import Saved
from ggufsmith.runtime.kv_cache import KvCache


class Mtp:
    """Of the next tokens, as [sequences, vocabulary]. Only what is asked for leaves the device."""

    def __init__(self, ops: Ops, logits: Tensor) -> None:
        self._ops, self._logits = ops, logits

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

    def advance(self, prediction: Mtp, row: int) -> None: ...

    def end(self, cause: GgufsmithError) -> None: ...


class Generator:
    """A sequence whose slot is full keeps its first `keep` tokens and the later half of the rest or, if
    `keep` is None, ends with an error. Prompts start from what they share with a `saved` or a running one."""

    def __init__(
        self, decoder: Decoder, cache: KvCache, keep: int | None, saved: Sequence[Saved] = ()
    ) -> None:
        self._decoder, self._cache, self._keep, self._saved = decoder, cache, keep, saved
        self._known: dict[int, list[int]] = {}  # the tokens that a slot starts with

    def _shared(self, tokens: Sequence[int], ids: list[int]) -> int:
        """Up to the first image, from where positions may no longer count the tokens."""
        count = sum(
            1 for _ in takewhile(lambda pair: pair[0] == pair[1] >= 0, zip(tokens, ids, strict=False))
        )
        return count if count == len(tokens) or not self._decoder.model.blueprint.is_recurrent else 0

    def state_after(self, ids: list[int]) -> dict[str, Tensor]:
        self._read(0, ids)
        return self._cache.save(0)

    def _read(self, slot: int, ids: list[int]) -> None:
        """Makes a slot hold exactly these tokens."""
        cache = self._cache
        from_slot, source = max(
            ((self._shared(known, ids), i) for i, known in self._known.items()), default=(0, 0)
        )
        fitting = [saved for saved in self._saved if len(saved.tokens) <= cache.capacity]
        shares = [self._shared(saved.tokens, ids) for saved in fitting]
        if (done := max(shares, default=0)) > from_slot:
            cache.restore(slot, fitting[shares.index(done)].tensors)
            cache.remove(slot, done)
        else:
            cache.copy(source, slot, 0, done := from_slot)
        self._decoder.read(cache, slot, ids[done:])
        self._known[slot] = ids

    def _make_room(self, slot: int) -> None:
        cache, keep = self._cache, self._keep
        if cache.used(slot) < cache.capacity:
            return
        if keep is None or cache.capacity - keep < 2 or cache.model.stream.positions:
            raise OptionError(
                f"the cache is full, at {cache.capacity} tokens", "Raise --context, or lower -n."
            )
        dropped = (cache.capacity - keep) // 2
        cache.remove(slot, keep, keep + dropped)
        cache.shift(slot, -dropped, keep)
        self._known.pop(slot, None)

    def run(self, sequences: Sequence[Growing]) -> None:
        waiting, slots = deque(sequences), range(len(self._cache.positions))
        running: dict[int, Growing] = {}
        while waiting or running:
            for slot in slots:
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
                    self._read(slot, running[slot].tokens[:-1])
            for slot in list(running):
                try:
                    self._make_room(slot)
                except OptionError as error:
                    running.pop(slot).end(error)
            if running:
                self._step(dict(sorted(running.items())))
            running = {slot: sequence for slot, sequence in running.items() if not sequence.ended_by}

    def _step(self, running: dict[int, Growing]) -> None:
        model, tokens = self._decoder.model, [sequence.tokens[-1:] for sequence in running.values()]
        prediction = Mtp(model.ops, self._decoder.step(self._cache, [*running], torch.tensor(tokens)))
        if model.blueprint.is_recurrent:  # their states have moved past their prompts
            self._known.clear()
        for row, sequence in enumerate(running.values()):
            sequence.advance(prediction, row)
