"""How likely a model finds replies that it is given."""

from collections.abc import Sequence
from statistics import fmean

from ggufsmith.evaluate.faults import find_repeats
from ggufsmith.evaluate.greedy import Choice, Completion, Guess, Written, check_in_one_pass, decode
from ggufsmith.runtime.model import Model


def mean_log_prob(reply: Written) -> float:
    """A reply's likelihood, in nats per token. Repeats are left out, since a loop predicts itself."""
    repeats = find_repeats(reply.ids)
    return fmean(value for value, is_repeat in zip(reply.log_probs, repeats, strict=True) if not is_repeat)


def _teacher_forcing(guess: Guess) -> Choice:
    """Takes a sampler's place, and chooses each token of the guess's reply."""
    return lambda logits, tokens: guess.reply[len(tokens) - len(guess.prompt)]


def rate_replies(model: Model, replies: Sequence[tuple[list[int], list[int]]]) -> list[Written]:
    """For each prompt and reply, the reply with the log-probabilities that this model gives its tokens."""
    if not replies:
        return []
    guesses = [Guess(prompt, reply, len(reply), may_write=True) for prompt, reply in replies]
    if predictions := check_in_one_pass(model, guesses):
        pairs = zip(guesses, predictions, strict=True)
        return [Written(guess.reply, predicted.log_probs.tolist()) for guess, predicted in pairs]
    completions = [Completion(guess, Written([], []), (), _teacher_forcing(guess)) for guess in guesses]
    decode(model, completions, "Rating the changed replies")
    return [Written(completion.ids, completion.log_probs) for completion in completions]
