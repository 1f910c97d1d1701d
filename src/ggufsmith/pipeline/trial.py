"""Runs an original model for what is asked of it: to measure it, to round it, or to judge a copy."""

from collections.abc import Container, Sequence
from pathlib import Path

from ggufsmith.base.errors import OptionError, UnsupportedError
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.imatrix import Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.corpus import Chunks, read_chunks
from ggufsmith.measure.costs import cached_costs
from ggufsmith.measure.imatrix import measure_imatrix
from ggufsmith.measure.own_text import own_text
from ggufsmith.measure.perplexity import score
from ggufsmith.measure.recording import Walk
from ggufsmith.measure.score import Score
from ggufsmith.pipeline.rounder import Rounder
from ggufsmith.pipeline.session import Session
from ggufsmith.quant.allocation import Costs
from ggufsmith.tokenizer.encoder import Tokenizer


class Trial:
    """`wanted` gives the texts and the number of chunks for "calibration", "validation" or both. Where
    there are no texts the model writes its own. Texts and weights are checked before any long work."""

    def __init__(
        self,
        session: Session,
        source: WeightSource,
        wanted: dict[str, tuple[Sequence[Path], int | None]],
        context: int,
        seed: int,
    ) -> None:
        self._session = session
        try:
            self._model = session.model(source)  # refuses the family before its tokenizer or texts are read
            context = int(min(context, self._model.longest))
            tokenizer = Tokenizer(source.metadata)
            self._chunks: dict[str, Chunks] = {
                purpose: read_chunks(tokenizer, paths, context, count)
                for purpose, (paths, count) in wanted.items()
                if paths
            }
        except UnsupportedError as error:
            hint = "To quantize it anyway, give --imatrix or `--calibration none`, and --no-validate."
            raise UnsupportedError(str(error), hint) from error
        unwritten = {purpose: count or 0 for purpose, (paths, count) in wanted.items() if not paths}
        if unwritten and not self._model.head_name:
            raise OptionError(
                f"{source.label} is an encoder, and cannot write a text to be calibrated on",
                "Give a text like those that it will embed, with --calibration (or imatrix's -f).",
            )
        self._model.check_weights()
        if unwritten:
            self._chunks |= own_text(self._model, tokenizer, unwritten, context, seed, session.memory)

    @property
    def calibration_chunks(self) -> int:
        return len(self._chunks["calibration"])

    def costs(self, *, feedback: bool) -> Costs:
        session = self._session
        return cached_costs(
            self._model, session.algebra, self._chunks["calibration"], session.memory, feedback
        )

    def round(self, plan: Plan, write: WriteRows, *, correcting: bool) -> Container[str]:
        walk = Walk(self._model, self._chunks["calibration"], self._session.memory)
        return Rounder(walk, self._session.algebra, plan, write, correcting).run()

    def calibrate(self, datasets: tuple[str, ...], *, head: bool) -> Imatrix:
        return measure_imatrix(
            self._model, self._chunks["calibration"], datasets, self._session.memory, head=head
        )

    def validate(self, path: Path) -> Score:
        """Evaluates the bytes that were written."""
        session = self._session
        copy = session.model(read_gguf(path))
        return score(copy, self._model, self._chunks["validation"], session.memory, session.activations)
