"""A model's greedy replies. One pass checks a guess at each, and the rest is written where it is wrong."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.base.progress import progress
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.predictions import predict
from ggufsmith.runtime.decoder import Decoder, what_fits
from ggufsmith.runtime.generating.generation import Generator, Mtp
from ggufsmith.runtime.generating.samplers import Sampler, Sampling
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer


@dataclass(frozen=True)
class Guess:
    """A reply has at most `limit` tokens. Unless it `may_write`, a wrong guess leaves it unknown."""

    prompt: list[int]
    reply: list[int]
    limit: int
    may_write: bool


class _Reply:
    """As far as it is known."""

    def __init__(self, guess: Guess, known: list[int], ending: Container[int], sampler: Sampler) -> None:
        self.tokens, self._guess, self._ending, self._sampler = guess.prompt + known, guess, ending, sampler
        self.on_end: Callable[[], None] = lambda: None

    @property
    def ids(self) -> list[int]:
        return self.tokens[len(self._guess.prompt) :]

    @property
    def ended_by(self) -> str:
        if (ids := self.ids) and ids[-1] in self._ending:
            return "token"
        return "length" if len(ids) >= self._guess.limit else ""

    def advance(self, prediction: Mtp, row: int) -> None:
        self.tokens.append(self._sampler(prediction.logits[row], self.tokens))
        if self.ended_by:
            self.on_end()

    def end(self, cause: Exception) -> None:
        raise cause


def _passages(guesses: Sequence[Guess]) -> list[Passage]:
    """The replies of one chat share a passage, where each is in the prompt of the next."""
    passages: list[Passage] = []
    for guess in (guess for guess in guesses if guess.reply):
        tokens = np.array(guess.prompt + guess.reply)
        scored = [slice(len(guess.prompt), len(tokens))]
        if passages and guess.prompt[: len(before := passages[-1].tokens)] == before.tolist():
            scored = [*passages.pop().scored, *scored]
        passages.append(Passage(tokens, scored))
    return passages


def _confirmed(guess: list[int], likeliest: list[int], ending: Container[int]) -> list[int]:
    for at, (token, top) in enumerate(zip(guess, likeliest, strict=True)):
        if token != top and not (token in ending and top in ending):
            return guess[:at]
    return guess


def stays_in_memory(model: Model, length: int) -> bool:
    """Otherwise each token that it writes takes a reading of its weights."""
    return what_fits(model, length)[1] >= model.depth


def greedy_replies(model: Model, tokenizer: Tokenizer, guesses: Sequence[Guess]) -> list[list[int] | None]:
    """Each with the token that ended it, if one did."""
    passages = _passages(guesses)
    likeliest = (
        top for each in (predict(model, passages) if passages else ()) for top in each.likeliest.tolist()
    )
    ending, replies = tokenizer.ending_ids, []
    for guess in guesses:
        known = _confirmed(guess.reply, [next(likeliest) for _ in guess.reply], ending)[: guess.limit]
        sampler = Sampler(Sampling(), 0, guess.prompt, tokenizer.vocabulary.suppressed)
        replies.append(_Reply(guess, known, ending, sampler))
    wanted = {r: g for r, g in zip(replies, guesses, strict=True) if g.may_write and not r.ended_by}
    if wanted:
        longest = max(len(guess.prompt) + guess.limit for guess in wanted.values())
        together, resident = what_fits(model, longest)
        cache = KvCache(model, min(together, len(wanted)), longest, longest)
        with progress("Writing replies", len(wanted)) as advance:
            for reply in wanted:
                reply.on_end = lambda: advance(1)
            Generator(Decoder(model, resident), cache, None).run([*wanted])
    return [reply.ids if reply.ended_by else None for reply in replies]
