"""Asks a model the questions of some chats, and collects its greedy completions."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from ggufsmith.base.errors import OptionError
from ggufsmith.base.records import read_record, write_record
from ggufsmith.cache.store import if_cacheable
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.questions import ask, reply_text
from ggufsmith.evaluate.faults import Reply
from ggufsmith.evaluate.greedy import Guess, Written, greedy_completions, stays_in_memory
from ggufsmith.evaluate.likelihood import mean_log_prob, rate_replies
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.chat import Chat

_LEAST_LIMIT = 256  # tokens, or twice as many as are expected
_LEAST_CLIPPED_LIMIT = 32
_SHORT = 128  # tokens that are expected

Completions = list[Written | None]  # None for a reply that was not written


@dataclass(frozen=True)
class Writing:
    """The limits on decoding replies.

    `tokens` limits each reply. If it is `brief`, only short replies are written, and only by a model that
    stays in memory. If it is `clipped`, a reply that is expected to be short gets a lower limit.
    """

    tokens: int | None = None
    brief: bool = False
    clipped: bool = False

    def limit(self, expected_tokens: int) -> int:
        least = min(_LEAST_LIMIT, _LEAST_CLIPPED_LIMIT) if self.clipped else _LEAST_LIMIT
        return self.tokens or max(least, 2 * expected_tokens)


class Asked:
    """One model, which reads the exchanges with its own tokenizer."""

    def __init__(
        self, model: Model, encoder: TextEncoder, exchanges: Sequence[Chat], writing: Writing
    ) -> None:
        self._model = model
        self._tokenizer = encoder.tokenizer
        self._writing = writing
        self.questions = ask(encoder, exchanges)
        for exchange, question in zip(exchanges, self.questions, strict=True):
            length = len(question.prompt) + max(1, len(question.reply))
            if length > model.longest:
                raise OptionError(
                    f"{exchange.place}, has {length} tokens, and the model takes {model.longest}",
                    "Shorten that chat, or leave it out.",
                )
        model.warn_of_length(max(len(each.prompt) + len(each.reply) for each in self.questions))

    def _guesses(self, likely: Completions) -> list[Guess]:
        model = self._model
        writing = self._writing
        guesses = []
        longest = max(len(question.prompt) for question in self.questions) + _LEAST_LIMIT
        fits = stays_in_memory(model, longest)
        for question, reply in zip(self.questions, likely, strict=True):
            limit = writing.limit(len(question.reply))
            limit = int(min(limit, model.longest - len(question.prompt)))
            may_write = not writing.brief or (fits and len(question.reply) <= _SHORT)
            guess = reply.ids if reply else question.reply
            guesses.append(Guess(question.prompt, guess[:limit], limit, may_write))
        return guesses

    def write(self, title: str, likely: Completions | None = None) -> Completions:
        """The model's replies.

        They come fastest where they are the `likely` ones, or else the expected ones.
        """
        guesses = self._guesses(likely or [None] * len(self.questions))
        return greedy_completions(self._model, self._tokenizer, guesses, title)

    def write_cached(self, title: str) -> Completions:
        guesses = [*map(astuple, self._guesses([None] * len(self.questions)))]
        with self._model.cache_entry("reference", "replies with log-probabilities", guesses) as folder:
            found = read_record(folder / "replies.json").get("replies")
            if not found:
                found = self.write(title)
                with if_cacheable():
                    write_record(folder / "replies.json", replies=found)
        return [each and Written(*each) for each in found]

    def _read(self, written: Written) -> Reply:
        ids = written.ids
        cut_short = ids[-1] not in self._tokenizer.ending_ids
        return Reply(ids, reply_text(self._tokenizer, ids), cut_short, mean_log_prob(written))

    def read(self, completions: Completions) -> list[Reply | None]:
        return [self._read(written) if written else None for written in completions]

    def rate(self, replies: Sequence[tuple[int, Reply]]) -> list[float]:
        """The likelihood under this model of another model's replies, each to the question of that index."""
        sequences = [(self.questions[index].prompt, reply.ids) for index, reply in replies]
        return [*map(mean_log_prob, rate_replies(self._model, sequences))]
