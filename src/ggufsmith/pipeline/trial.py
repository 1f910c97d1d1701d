"""Runs an original model for what is asked of it: to measure it, to round it, or to judge a copy."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.progress import log
from ggufsmith.data.calibration import Calibration, read_calibration
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.pairing import with_originals
from ggufsmith.data.passages import Passage, second_halves, spread_passages
from ggufsmith.data.sentences import encode_sentence, prompt_chunks, stated_pooling, validation_sentences
from ggufsmith.formats.array_file import array_writer, is_whole
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.caching import model_entry
from ggufsmith.measure.costs import cached_costs
from ggufsmith.measure.embedding import embed, similarity
from ggufsmith.measure.imatrix import measure_imatrix
from ggufsmith.measure.last_states import reference_states
from ggufsmith.measure.own_text import own_text
from ggufsmith.measure.perplexity import score
from ggufsmith.measure.score import Score, Similarity
from ggufsmith.measure.stored_hessians import store_hessians
from ggufsmith.pipeline.opening import is_encoder
from ggufsmith.pipeline.options import dataset_names, public_name
from ggufsmith.pipeline.rounder import error_feedback
from ggufsmith.pipeline.session import Session
from ggufsmith.pipeline.texts import Texts
from ggufsmith.quant.allocation import Costs
from ggufsmith.quant.coarse import coarsened
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.merging import Encode


class Trial:
    """It prepares the `texts` of those `purposes`: "calibration", "validation" or both. Where there are none
    the model writes its own, and an encoder takes the built-in prompts. Texts are checked before any long
    work, and so is whether the weights fit the types of a `plan`."""

    def __init__(
        self,
        session: Session,
        source: WeightSource,
        texts: Texts,
        purposes: Collection[str],
        plan: Plan | None = None,
    ) -> None:
        self._session, self.encoder, self._datasets = (
            session,
            session.encoder,
            dataset_names(texts.calibration),
        )
        self._passages: list[Passage] = []
        self._sentences: list[str] = []  # in place of passages, for an encoder
        validates, embeds = "validation" in purposes, is_encoder(source)
        try:
            self._model = session.model(source)  # refuses the family before its tokenizer or texts are read
            self._reference = session.model(source.as_original())
            self._text = text = TextEncoder.of(source, texts.parse_special)
            if validates and embeds:
                self._pooling = stated_pooling(source.metadata, encoder=True)
        except UnsupportedError as error:
            hint = "To quantize it anyway, give --imatrix or `--calibration none`, and --no-validate."
            raise UnsupportedError(str(error), hint) from error
        self._model.planned = plan.tensors if plan else {}
        self._context = context = int(min(texts.context, self._model.longest))
        longest, seed, given = max(context, self._model.settings.context), texts.seed, Calibration()
        if texts.calibration and ("calibration" in purposes or (validates and texts.validation)):
            count = texts.count("calibration")
            given = read_calibration(text, texts.calibration, context, count, seed, hold_out=texts.overlap)
        self._chunks, self.coverage = given.chunks, given.coverage
        paths, count = texts.validation, texts.count("validation")
        if validates and embeds:
            self._sentences = validation_sentences(text.tokenizer, paths, context, count, seed, given)
        elif validates and paths:
            self._passages = spread_passages(text, paths, context, count, longest, seed, given)
        unwritten = {purpose: texts.count(purpose) or 0 for purpose in purposes if not texts.paths(purpose)}
        if unwritten and not embeds:
            written = own_text(self._model, text.tokenizer, unwritten, context, seed, session.memory)
            self._chunks += written.get("calibration", [])
            self._passages += second_halves(np.array(written.get("validation", [])))
        elif unwritten:
            log.warning(
                f"an encoder writes no text, so the built-in model-written prompts serve for its "
                f"{' and '.join(unwritten)}; texts like those that it will embed are better"
            )
            self._chunks += prompt_chunks(text.tokenizer, context, unwritten.get("calibration", 0), seed)
        if self._passages and text.original:
            self._passages = with_originals(self._passages, text.tokenizer, text.original, longest)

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

    def calibrate(self, *, head: bool) -> Imatrix:
        session, model = self._session, self._model
        model.check_weights()
        if session.ops.name == "cpu" and session.activations == "int8":
            model = session.model(coarsened(model.source, session.encoder.threads))
        return measure_imatrix(model, self._chunks, (public_name(self._datasets),), session.memory, head=head)

    def cached_imatrix(self) -> Imatrix:
        """It covers the head."""
        with model_entry("imatrix", self._model, self._chunks, self._session.activations) as folder:
            if is_whole(path := folder / "imatrix.npz"):
                with np.load(path) as saved:
                    entries = {name: Entry(rows[:, 1:], rows[:, 0]) for name, rows in saved.items()}
            else:
                entries = dict(self.calibrate(head=True).entries)
                with array_writer(path) as add:
                    for name, entry in entries.items():
                        add(name, np.column_stack([entry.counts, entry.sums]))
        return Imatrix(
            COMPUTED, entries, (public_name(self._datasets),), len(self._chunks), len(self._chunks[0])
        )

    def _embed(self, model: Model, original: Encode | None, title: str) -> Floats:
        ids = [
            encode_sentence(self._text.tokenizer, text, self._context, original) for text in self._sentences
        ]
        return embed(model, ids, self._pooling, self._session.memory, title)

    @cached_property
    def _embeddings(self) -> Floats:
        return self._embed(self._reference, self._text.original, "Running reference")

    def run_reference(self) -> None:
        """Leaves in the cache what `judge` needs of a model that predicts."""
        if self._passages:
            reference_states(self._reference, self._passages, self._session.memory)

    def judge(self, source: WeightSource) -> tuple[Score | None, Similarity | None]:
        """Measures a copy against the original. An encoder gets the second result, and others the first."""
        session, copy = self._session, self._session.model(source)
        if self._passages:
            ours = score(
                copy, self._reference, self._passages, session.memory, session.activations, cached=True
            )
            return ours, None
        found = self._embed(copy, None, "Evaluating")
        return None, similarity(found, self._embeddings, session.activations, session.ops.name)
