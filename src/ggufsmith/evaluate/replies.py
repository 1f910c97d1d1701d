"""Compares a model's greedy completions with those that some chats expect, and with the original's."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.records import read_record, write_record
from ggufsmith.cache.store import if_cacheable
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.questions import ask, reply_text
from ggufsmith.evaluate.greedy import Guess, greedy_completions, stays_in_memory
from ggufsmith.evaluate.meaning import meaning
from ggufsmith.evaluate.score import ChangedReply, Replies
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.chat import Chat

_LEAST_LIMIT = 256  # tokens, or twice as many as are expected
_SHORT = 128  # tokens that are expected

Written = list[list[int] | None]


@dataclass(frozen=True)
class Writing:
    """The limits on decoding replies.

    `tokens` limits each reply. If it is `brief`, only short replies are written, and only by a model that
    stays in memory.
    """

    tokens: int | None = None
    brief: bool = False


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
            length = len(question.prompt) + len(question.reply)
            if length > model.longest:
                raise OptionError(
                    f"{exchange.place}, has {length} tokens, and the model takes {model.longest}",
                    "Shorten that chat, or leave it out.",
                )
        model.warn_of_length(max(len(each.prompt) + len(each.reply) for each in self.questions))

    def _guesses(self, likely: Written) -> list[Guess]:
        model = self._model
        writing = self._writing
        guesses = []
        longest = max(len(question.prompt) for question in self.questions) + _LEAST_LIMIT
        fits = stays_in_memory(model, longest)
        for question, reply in zip(self.questions, likely, strict=True):
            limit = writing.tokens or max(_LEAST_LIMIT, 2 * len(question.reply))
            limit = int(min(limit, model.longest - len(question.prompt)))
            may_write = not writing.brief or (fits and len(question.reply) <= _SHORT)
            guesses.append(Guess(question.prompt, (reply or question.reply)[:limit], limit, may_write))
        return guesses

    def replies(self, likely: Written | None = None) -> Written:
        """The model's replies.

        They come fastest where they are the `likely` ones, or else the expected ones.
        """
        guesses = self._guesses(likely or [None] * len(self.questions))
        return greedy_completions(self._model, self._tokenizer, guesses)

    def cached_replies(self) -> Written:
        guesses = [*map(astuple, self._guesses([None] * len(self.questions)))]
        with self._model.cache_entry("reference", "replies", guesses) as folder:
            found = read_record(folder / "replies.json").get("replies")
            if not found:
                found = self.replies()
                with if_cacheable():
                    write_record(folder / "replies.json", replies=found)
        return [*found]

    def texts(self, written: Written) -> list[str | None]:
        return [None if ids is None else reply_text(self._tokenizer, ids) for ids in written]


def _alike(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and meaning(one) == meaning(other)


def compare_replies(exchanges: Sequence[Chat], copy: Asked, original: Asked | None = None) -> Replies:
    exact = original.cached_replies() if original else None
    found = copy.texts(copy.replies(exact))
    expected = [question.expected for question in copy.questions]
    standard = original.texts(exact) if original and exact else None
    changed = tuple(
        ChangedReply(
            chat.place, chat.messages[-2]["content"], wanted, reply or "", other if standard else None
        )
        for chat, wanted, reply, other in zip(exchanges, expected, found, standard or expected, strict=True)
        if not _alike(reply, other)
    )
    as_expected = sum(map(_alike, found, expected))
    if not (original and standard):
        return Replies(len(found), as_expected, changed=changed)
    originals = sum(map(_alike, standard, (question.expected for question in original.questions)))
    if any(pair == (None, None) for pair in zip(found, standard, strict=True)):
        log.info("not all replies were written, so only `ggufsmith evaluate` can tell which changed")
        return Replies(len(found), as_expected, originals)
    return Replies(len(found), as_expected, originals, len(found) - len(changed), changed)
