"""Measures copies of a model against the original, which runs once for all of them."""

from dataclasses import replace
from functools import cached_property

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.convert.widening import widened_model
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.datasets import Datasets
from ggufsmith.data.sentences import stated_pooling
from ggufsmith.evaluate.embedding import embed, similarity
from ggufsmith.evaluate.last_states import OriginalStates
from ggufsmith.evaluate.perplexity import score
from ggufsmith.evaluate.ranking import ordering, rank
from ggufsmith.evaluate.replies import Asked, Writing
from ggufsmith.evaluate.reply_comparison import check_expected, compare_with_original
from ggufsmith.evaluate.reply_results import Replies
from ggufsmith.evaluate.score import Metrics
from ggufsmith.evaluate.scorers import Scorer
from ggufsmith.formats.source import WeightSource
from ggufsmith.runtime.backend import ComputeBackend
from ggufsmith.runtime.follower import Follower
from ggufsmith.runtime.model import Model


class Reference:
    """The original model, against which files are evaluated.

    Unless it is `thorough` or has a `scorer`, it writes only those replies that take little time.
    """

    def __init__(
        self,
        backend: ComputeBackend,
        source: WeightSource,
        datasets: Datasets,
        *,
        thorough: bool,
        scorer: Scorer | None,
    ) -> None:
        brief = not (thorough or scorer)
        # The user did not ask for the held-out chats' replies, so those must not slow the run much.
        self._writing = Writing(brief=brief, clipped=brief and datasets.is_held_out)
        self._scorer = scorer
        self._backend = backend
        self._model = backend.model(source.as_original())
        self._datasets = datasets
        if scorer:
            if not (datasets.exchanges and datasets.encoder):
                raise OptionError(
                    "--scorer judges replies, and the text has none", "Give chats, or drop --scorer."
                )
            check_expected(datasets.exchanges, self._asked.questions, scorer)

    @cached_property
    def _asked(self) -> Asked:
        """The original with its questions, which are tokenized once for all copies."""
        datasets = self._datasets
        assert datasets.encoder
        return Asked(self._model, datasets.encoder, datasets.exchanges, self._writing)

    @cached_property
    def _pooling(self) -> str:
        return stated_pooling(self._model.source.metadata, encoder=True)

    @cached_property
    def _embeddings(self) -> Floats:
        sentences = self._datasets.original_sentences
        return embed(self._model, sentences, self._pooling, "Running the original model")

    @cached_property
    def _scores(self) -> Floats:
        pairs = self._datasets.original_sentences
        return rank(self._model, pairs, "Running the original model")

    @cached_property
    def _states(self) -> OriginalStates:
        return OriginalStates(self._model, self._datasets.passages)

    @cached_property
    def follower(self) -> Follower | None:
        """What runs the original along with another pass, if the cache lacks its results."""
        return self._states.follower() if self._datasets.passages else None

    def prepare(self) -> None:
        """Leaves in the cache what `evaluate` needs of a model that predicts."""
        if self._datasets.passages:
            _ = self._states.cached

    def _replies(self, copy: Model) -> Replies | None:
        """The counts of the replies, without their texts, since a job publishes the result."""
        exchanges = self._datasets.exchanges
        encoder = self._datasets.encoder
        if not (exchanges and encoder):
            return None
        if self._model.source.stream:
            log.info("replies are not compared, since a streamed original cannot write them")
            return None
        own = replace(TextEncoder.of(copy.source), images=encoder.images)
        asked_copy = Asked(copy, own, exchanges, self._writing)
        replies = compare_with_original(exchanges, asked_copy, self._asked, self._scorer)
        return replace(replies, changed=None)

    def evaluate(self, source: WeightSource) -> Metrics:
        backend = self._backend
        copy = self._backend.model(widened_model(source, wide=False))
        datasets = self._datasets
        if passages := datasets.passages:
            found_score = score(
                copy, self._model, passages, backend.activations, exact_states=self._states.cached
            )
            return Metrics(found_score, replies=self._replies(copy))
        if datasets.queries:
            scores = rank(copy, datasets.sentences, "Running the model on the text"), self._scores
            found, exact = (each.reshape(datasets.queries, -1) for each in scores)
            return Metrics(ordering=ordering(found, exact, backend.activations, backend.ops.name))
        found = embed(copy, datasets.sentences, self._pooling, "Running the model on the text")
        return Metrics(similarity=similarity(found, self._embeddings, backend.activations, backend.ops.name))
