"""Runs an original model for what is asked of it: to measure it, to round it, or to judge a copy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.progress import log
from ggufsmith.formats.array_file import array_writer, is_whole
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.caching import model_entry
from ggufsmith.measure.corpus import Chunks, Ids, read_chunks
from ggufsmith.measure.costs import cached_costs
from ggufsmith.measure.embedding import embed, similarity
from ggufsmith.measure.imatrix import measure_imatrix
from ggufsmith.measure.last_states import reference_states
from ggufsmith.measure.own_text import own_text
from ggufsmith.measure.passages import Passage, read_passages, second_halves
from ggufsmith.measure.perplexity import score
from ggufsmith.measure.score import Score, Similarity
from ggufsmith.measure.sentences import prompt_chunks, stated_pooling, validation_texts
from ggufsmith.measure.stored_hessians import store_hessians
from ggufsmith.pipeline.rounder import error_feedback
from ggufsmith.pipeline.session import Session
from ggufsmith.quant.allocation import Costs
from ggufsmith.quant.coarse import coarsened
from ggufsmith.tokenizer.encoder import Tokenizer


class Trial:
    """`wanted` gives the texts and the number of chunks for "calibration", "validation" or both. Where
    there are no texts the model writes its own, and an encoder takes the built-in prompts. Texts are
    checked before any long work."""

    def __init__(
        self,
        session: Session,
        source: WeightSource,
        wanted: Mapping[str, tuple[Sequence[Path], int | None]],
        context: int,
        seed: int,
    ) -> None:
        self._session, self.encoder = session, session.encoder
        self._chunks: Chunks = []
        self._passages: list[Passage] = []
        self._texts: list[Ids] = []  # in place of passages, for an encoder
        try:
            self._model = session.model(source)  # refuses the family before its tokenizer or texts are read
            context, predicts = int(min(context, self._model.longest)), self._model.head_name is not None
            tokenizer = Tokenizer(source.metadata)
            paths, count = wanted.get("calibration", ((), None))
            if paths:
                self._chunks = read_chunks(tokenizer, paths, context, count)
            paths, count = wanted.get("validation", ((), None))
            if paths and predicts:
                self._passages = read_passages(tokenizer, paths, context, count)
            elif "validation" in wanted and not predicts:
                self._pooling = stated_pooling(source.metadata, encoder=True)
                self._texts = validation_texts(tokenizer, paths, context, count)
        except UnsupportedError as error:
            hint = "To quantize it anyway, give --imatrix or `--calibration none`, and --no-validate."
            raise UnsupportedError(str(error), hint) from error
        unwritten = {purpose: count or 0 for purpose, (paths, count) in wanted.items() if not paths}
        if unwritten and predicts:
            written = own_text(self._model, tokenizer, unwritten, context, seed, session.memory)
            self._chunks += written.get("calibration", [])
            self._passages += second_halves(np.array(written.get("validation", [])))
        elif unwritten:
            log.warning(
                f"an encoder writes no text, so the built-in model-written prompts serve for its "
                f"{' and '.join(unwritten)}; texts like those that it will embed are better"
            )
            self._chunks += prompt_chunks(tokenizer, context, unwritten.get("calibration", 0), seed)

    @property
    def calibration_chunks(self) -> int:
        return len(self._chunks)

    def costs(self, *, feedback: bool) -> Costs:
        session = self._session
        return cached_costs(self._model, session.algebra, self._chunks, session.memory, feedback)

    def store_hessians(self) -> None:
        store_hessians(self._model, self._session.algebra, self._chunks, self._session.memory)

    def rounding(
        self, plan: Plan, *, correcting: bool
    ) -> AbstractContextManager[Callable[[WriteRows], set[str]]]:
        session = self._session
        return error_feedback(
            self._model, session.algebra, self._chunks, session.memory, plan, correcting=correcting
        )

    def calibrate(self, datasets: tuple[str, ...], *, head: bool) -> Imatrix:
        session, model = self._session, self._model
        model.check_weights()
        if session.ops.name == "cpu" and session.activations == "int8":
            model = session.model(coarsened(model.source, session.encoder.threads))
        return measure_imatrix(model, self._chunks, datasets, session.memory, head=head)

    def cached_imatrix(self, datasets: tuple[str, ...]) -> Imatrix:
        """It covers the head."""
        with model_entry("imatrix", self._model, self._chunks, self._session.activations) as folder:
            if not is_whole(path := folder / "imatrix.npz"):
                with array_writer(path) as add:
                    for name, entry in self.calibrate(datasets, head=True).entries.items():
                        add(name, np.column_stack([entry.counts, entry.sums]))
            with np.load(path) as saved:
                entries = {name: Entry(rows[:, 1:], rows[:, 0]) for name, rows in saved.items()}
        return Imatrix(COMPUTED, entries, datasets, len(self._chunks), len(self._chunks[0]))

    @cached_property
    def _embeddings(self) -> Floats:
        return embed(self._model, self._texts, self._pooling, self._session.memory, "Running reference")

    def run_reference(self) -> None:
        """Leaves in the cache what `judge` needs of a model that predicts."""
        if self._passages:
            reference_states(self._model, self._passages, self._session.memory)

    def judge(self, source: WeightSource) -> tuple[Score | None, Similarity | None]:
        """Measures a copy against the original. An encoder gets the second result, and others the first."""
        session, copy = self._session, self._session.model(source)
        if self._passages:
            ours = score(copy, self._model, self._passages, session.memory, session.activations, cached=True)
            return ours, None
        found = embed(copy, self._texts, self._pooling, session.memory, "Evaluating")
        return None, similarity(found, self._embeddings, session.activations, session.ops.name)
