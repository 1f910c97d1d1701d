"""A model's greedy completions.

As in speculative decoding, one pass checks a guess at each. Decoding starts where a guess is wrong.
That pass is left out where decoding every reply costs no more, as when many prompts begin alike.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import Advance, no_progress, progress
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.overflow import watched_matrices
from ggufsmith.evaluate.predictions import Predicted, predict
from ggufsmith.runtime.decoder import Decoder, what_fits
from ggufsmith.runtime.generating.generation import Generator, Prediction
from ggufsmith.runtime.generating.prefixes import as_ids, shared_prefix
from ggufsmith.runtime.generating.samplers import Sampler, Sampling
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer

# A forward pass takes about as long for any number of tokens up to this, since it must read the weights.
_FREE_TOKENS_ON_CPU = 8
_FREE_TOKENS_ON_GPU = 256
_LEAST_PROBABILITY = 1e-30  # in place of one that float32 rounds to 0

Choice = Callable[[Floats, list[int]], int]  # the next token, from its logits and the tokens before it


@dataclass(frozen=True)
class Guess:
    """A `prompt`, and a guess at the model's `reply`, which has at most `limit` tokens.

    Where the guess is wrong, the rest is decoded if `may_write` is set, and else the reply stays unknown.
    """

    prompt: list[int]
    reply: list[int]
    limit: int
    may_write: bool


class Written(NamedTuple):
    """A reply's tokens, with any that ended it, and the log-probability that the model gave each."""

    ids: list[int]
    log_probs: list[float]


class Completion:
    """A completion as far as it is known, which a `Generator` can continue."""

    def __init__(self, guess: Guess, known: Written, ending: Container[int], sampler: Choice) -> None:
        self.tokens = guess.prompt + known.ids
        self.log_probs = [*known.log_probs]
        self.guess = guess
        self._ending = ending
        self._sampler = sampler
        self.on_progress: Advance = no_progress

    @property
    def ids(self) -> list[int]:
        return self.tokens[len(self.guess.prompt) :]

    @property
    def ended_by(self) -> str:
        ids = self.ids
        if ids and ids[-1] in self._ending:
            return "token"
        return "length" if len(ids) >= self.guess.limit else ""

    @property
    def room(self) -> int:
        """How many more tokens the completion may have."""
        return self.guess.limit - len(self.log_probs)

    def advance(self, prediction: Prediction, row: int) -> None:
        token = self._sampler(prediction.logits[row], self.tokens)
        self.tokens.append(token)
        self.log_probs.append(math.log(max(_LEAST_PROBABILITY, prediction.probabilities[row, token])))
        self.on_progress(1 + self.room if self.ended_by else 1)

    def end(self, cause: Exception) -> None:
        raise cause


def _passages(guesses: Sequence[Guess]) -> list[Passage]:
    """The passages that check the guesses. Replies share one where each is in the prompt of the next."""
    passages: list[Passage] = []
    for guess in guesses:
        if not guess.reply:
            continue
        tokens = np.array(guess.prompt + guess.reply)
        scored = [slice(len(guess.prompt), len(tokens))]
        if passages:
            previous = passages[-1].tokens.tolist()
            if guess.prompt[: len(previous)] == previous:
                scored = [*passages.pop().scored, *scored]
        passages.append(Passage(tokens, scored))
    return passages


def _confirmed(guess: list[int], top_tokens: list[int], ending: Container[int]) -> list[int]:
    """The longest start of a guess that the model agrees with. All ending tokens count as the same."""
    for index, (token, top) in enumerate(zip(guess, top_tokens, strict=True)):
        if token != top and not (token in ending and top in ending):
            return guess[:index]
    return guess


def stays_in_memory(model: Model, length: int) -> bool:
    """Whether all layers fit in memory. If not, each decoded token takes a reading of the weights."""
    return what_fits(model, length)[1] >= model.depth


def _longest(guesses: Iterable[Guess]) -> int:
    return max(len(guess.prompt) + guess.limit for guess in guesses)


def _decoding_cost(guesses: Sequence[Guess], sequences: int, free_tokens: int) -> int:
    """About how long it takes to decode all replies, so many at once, counted in the tokens of a prompt."""
    cost = 0
    previous = as_ids([])
    for guess in guesses:
        prompt = as_ids(guess.prompt)
        cost += max(free_tokens, len(prompt) - shared_prefix(previous, prompt))
        previous = prompt
    lengths = [len(guess.reply) for guess in guesses]
    steps = max(*lengths, sum(lengths) // sequences)
    return cost + max(sum(lengths), steps * free_tokens)


def _is_worth_checking(model: Model, guesses: Sequence[Guess], passages: Sequence[Passage]) -> bool:
    """Whether to run the passages, which check the guesses, and not to decode every reply."""
    if not all(guess.may_write for guess in guesses):
        return True
    if watched_matrices(model.source):  # only the pass over the passages watches those
        return True
    sequences, resident = what_fits(model, _longest(guesses))
    if resident < model.depth or model.blueprint.is_recurrent:
        return True
    free_tokens = _FREE_TOKENS_ON_GPU if model.memory.on_gpu else _FREE_TOKENS_ON_CPU
    checking_cost = sum(len(passage.tokens) for passage in passages)
    return checking_cost < _decoding_cost(guesses, sequences, free_tokens)


def check_in_one_pass(model: Model, guesses: Sequence[Guess]) -> list[Predicted] | None:
    """The model's predictions along each guess's reply, or None if decoding costs less than that pass."""
    passages = _passages(guesses)
    if not (passages and _is_worth_checking(model, guesses, passages)):
        return None
    predictions = predict(model, passages)
    lengths = [len(guess.reply) for guess in guesses]
    log_probs = torch.split(torch.cat([each.log_probs for each in predictions]), lengths)
    top_tokens = torch.split(torch.cat([each.top_tokens for each in predictions]), lengths)
    return [*map(Predicted, log_probs, top_tokens)]


def _known_starts(model: Model, guesses: Sequence[Guess], ending: Container[int]) -> list[Written]:
    """The start of each reply that is known without decoding."""
    predictions = check_in_one_pass(model, guesses)
    if predictions is None:
        return [Written([], []) for _ in guesses]
    starts = []
    for guess, predicted in zip(guesses, predictions, strict=True):
        ids = _confirmed(guess.reply, predicted.top_tokens.tolist(), ending)[: guess.limit]
        starts.append(Written(ids, predicted.log_probs[: len(ids)].tolist()))
    return starts


def decode(model: Model, completions: Sequence[Completion], title: str) -> None:
    """Continues those completions to their ends."""
    longest = _longest(completion.guess for completion in completions)
    most_sequences, resident = what_fits(model, longest)
    cache = KvCache(model, min(most_sequences, len(completions)), longest, longest)
    with progress(title, sum(completion.room for completion in completions)) as advance:
        for completion in completions:
            completion.on_progress = advance
        Generator(Decoder(model, resident), cache, None).run(completions)


def greedy_completions(
    model: Model, tokenizer: Tokenizer, guesses: Sequence[Guess], title: str
) -> list[Written | None]:
    """The completion of each guess's prompt, or None where it stays unknown."""
    ending = tokenizer.ending_ids
    completions = []
    for guess, known in zip(guesses, _known_starts(model, guesses, ending), strict=True):
        sampler = Sampler(Sampling(), 0, guess.prompt, tokenizer.vocabulary.suppressed)
        completions.append(Completion(guess, known, ending, sampler))
    if to_decode := [each for each in completions if each.guess.may_write and not each.ended_by]:
        decode(model, to_decode, title)
    return [Written(each.ids, each.log_probs) if each.ended_by else None for each in completions]
