"""Continues many prompts at once. What one gets depends on neither the others nor its slot."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor

from ggufsmith.base.errors import OptionError
from ggufsmith.runtime.cache import KvCache
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.continuation import Draft
from ggufsmith.runtime.generating.samplers import Sampler, Sampling
from ggufsmith.runtime.generating.saved_state import Saved


class Generator:
    """A sequence whose slot is full keeps its first `keep` tokens and the later half of the rest or, if
    `keep` is None, ends with an error. Prompts start from what they share with a `saved` or a running one."""

    def __init__(
        self, decoder: Decoder, cache: KvCache, keep: int | None, saved: Sequence[Saved] = ()
    ) -> None:
        self._decoder, self._cache, self._keep, self._saved = decoder, cache, keep, saved
        self._known: dict[int, list[int]] = {}  # the tokens that a slot starts with

    def _shared(self, tokens: Sequence[int], ids: list[int]) -> int:
        count = sum(1 for _ in takewhile(bool, map(eq, tokens, ids)))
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

    def run(
        self, drafts: Sequence[Draft], sampling: Sampling, seed: int, suppressed: Sequence[int] = ()
    ) -> None:
        waiting, slots = deque(drafts), range(len(self._cache.positions))
        running: dict[int, tuple[Draft, Sampler]] = {}
        while waiting or running:
            for slot in slots:
                if waiting and slot not in running:
                    draft = waiting.popleft()
                    self._read(slot, draft.prompt[:-1])
                    running[slot] = draft, Sampler(sampling, seed, draft.prompt, suppressed)
            for slot, (draft, _) in list(running.items()):
                try:
                    self._make_room(slot)
                except OptionError as error:
                    draft.end(error)
                    del running[slot]
            if running:
                self._step(dict(sorted(running.items())))
            running = {slot: pair for slot, pair in running.items() if not pair[0].ended_by}

    def _step(self, running: dict[int, tuple[Draft, Sampler]]) -> None:
        model, tokens = (
            self._decoder.model,
            torch.tensor([draft.tokens[-1:] for draft, _ in running.values()]),
        )
        logits = self._decoder.step(self._cache, list(running), tokens)
        if model.blueprint.is_recurrent:  # their states have moved past their prompts
            self._known.clear()
        rows = zip(
            running.values(), logits.cpu().numpy(), model.ops.softmax(logits).cpu().numpy(), strict=True
        )
        for (draft, sampler), scores, probabilities in rows:
            token = sampler(scores, draft.tokens)
            draft.add(token, float(probabilities[token]))
