"""Runs an original model for what is asked of it: to measure it, to round it, or to judge a copy."""

from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.progress import log
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.imatrix import Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.corpus import Chunks, Ids, read_chunks
from ggufsmith.measure.costs import cached_costs
from ggufsmith.measure.embedding import embed, similarity
from ggufsmith.measure.imatrix import measure_imatrix
from ggufsmith.measure.own_text import own_text
from ggufsmith.measure.passages import Passage, read_passages, second_halves
from ggufsmith.measure.perplexity import score
from ggufsmith.measure.recording import Walk
from ggufsmith.measure.score import Score, Similarity
from ggufsmith.measure.sentences import prompt_chunks, stated_pooling, validation_texts
from ggufsmith.pipeline.rounder import Rounder
from ggufsmith.pipeline.session import Session
from ggufsmith.quant.allocation import Costs
from ggufsmith.tokenizer.encoder import Tokenizer


class Trial:
    """`wanted` gives the texts and the number of chunks for "calibration", "validation" or both. Where
    there are no texts the model writes its own, and an encoder takes the built-in prompts. Texts and
    weights are checked before any long work."""

    def __init__(
        self,
        session: Session,
        source: WeightSource,
        wanted: dict[str, tuple[Sequence[Path], int | None]],
        context: int,
        seed: int,
    ) -> None:
        self._session = session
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
        self._model.check_weights()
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

    def round(self, plan: Plan, write: WriteRows, *, correcting: bool) -> Container[str]:
        walk = Walk(self._model, self._chunks, self._session.memory)
        return Rounder(walk, self._session.algebra, plan, write, correcting).run()

    def calibrate(self, datasets: tuple[str, ...], *, head: bool) -> Imatrix:
        return measure_imatrix(self._model, self._chunks, datasets, self._session.memory, head=head)

    def validate(self, path: Path) -> Score:
        """Evaluates the bytes that were written."""
        session = self._session
        copy = session.model(read_gguf(path))
        return score(copy, self._model, self._passages, session.memory, session.activations)

    def compare(self, path: Path) -> Similarity:
        """The same for an encoder."""
        session, texts = self._session, self._texts
        found = embed(session.model(read_gguf(path)), texts, self._pooling, session.memory, "Evaluating")
        exact = embed(self._model, texts, self._pooling, session.memory, "Running reference")
        return similarity(found, exact, session.activations, session.ops.name)
