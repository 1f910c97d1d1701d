"""The `compare` command."""

import os
from collections import Counter
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from ggufsmith.arch.registry import is_encoder
from ggufsmith.base.errors import OptionError, nearest, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import (
    Count,
    Paths,
    flags_of,
    one_or_many,
    options_of,
    refuse_unused,
    taking,
)
from ggufsmith.base.outputs import check_output, write_atomically
from ggufsmith.base.progress import log
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Rows, Table
from ggufsmith.convert.hub_gguf import gguf_on_the_hub
from ggufsmith.data.files import text_files
from ggufsmith.data.text_names import display_name
from ggufsmith.data.texts import CONTEXT, VALIDATION_CHUNKS, Sample, Texts
from ggufsmith.evaluate.plot import FORMATS, Point, plot
from ggufsmith.evaluate.reply_results import Replies
from ggufsmith.evaluate.score import Metrics, Ordering, Score, Similarity, figure_cells
from ggufsmith.evaluate.scorers import ScorerSpec, find_scorer
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX
from ggufsmith.formats.plan import bits_per_weight
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.hub_texts import local_texts
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.opening import model_name
from ggufsmith.pipeline.running import BUILT_IN_IS_PARSED, open_models, require_same_tokens
from ggufsmith.pipeline.workspace import Workspace


@dataclass(frozen=True)
class ComparedModel:
    """One model's size and metrics.

    `size` is of its GGUF files or, for a checkpoint, of its tensors. In place of a `validation`, an embedder
    has a `similarity` and a reranker an `ordering`.
    """

    name: str
    size: int
    bpw: float
    validation: Score | None = None
    similarity: Similarity | None = None
    ordering: Ordering | None = None
    replies: Replies | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The models in the order given, and their plot.

    Encoders have no `plot`. `sample` is the part of a given text that was used, unless that was all of it.
    """

    models: tuple[ComparedModel, ...]
    text: str
    plot: Path | None
    sample: Sample | None = None

    _main_fields = ("models", "plot")

    def _notes(self) -> Rows:
        first = self.models[0]
        score = first.validation
        text = display_name(self.text)
        if score:
            yield "original's perplexity", f"{score.reference_ppl:.4f}"
        if first.replies and not first.replies.prompts_alone:
            yield (
                "original's replies",
                f"{first.replies.reference_expected} of {first.replies.replies} as expected",
            )
        if score:
            yield "measured on", f"{score.tokens:,} tokens of {text}, {score.activations} activations"
            yield "plot", str(self.plot)
        else:
            yield "measured on", text
        if self.sample:
            yield "sample", str(self.sample)

    def _sections(self) -> Sections:
        yield Table.of_records(
            [
                {"file": model.name} | figure_cells(model.size, model.bpw, Metrics.within(model))
                for model in self.models
            ]
        )
        yield Table(self._notes())


def _size(source: WeightSource) -> int:
    if not source.original:
        return sum(file.stat().st_size for file in source.files)
    return sum(tensor.bytes for tensor in source.tensors.values())


def _labels(names: list[str]) -> list[str]:
    """The models' names, without the words that all of them begin with."""
    words = [SHARD_SUFFIX.sub("", name).removesuffix(".gguf").split("-") for name in names]
    while all(len(each) > 1 and each[0] == words[0][0] for each in words):
        words = [each[1:] for each in words]
    return ["-".join(each) for each in words]


def _plot_path(output: StrPath | None, reference: StrPath, force: bool) -> Path:
    if output is None:
        ends = chain([""], (f"-{number}" for number in count(2)))
        paths = (Path(f"{model_name(reference)}-comparison{end}.png") for end in ends)
        return next(path for path in paths if force or not path.exists())
    path = as_path(output)
    if path.suffix.lower()[1:] not in FORMATS:
        raise OptionError(f"{path} is not the name of an image", nearest(path.suffix, FORMATS))
    return path


@taking_objects(lists=["texts"])
@taking(options_of(Resources))
def compare_models(
    models: Paths,
    reference: StrPath,
    *,
    texts: Paths | None = None,
    output: StrPath | None = None,
    context: int = CONTEXT,
    chunks: Count = VALIDATION_CHUNKS,
    parse_special: bool | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    seed: int = 0,
    scorer: ScorerSpec | None = None,
    force: bool = False,
    **resources: Any,
) -> Comparison:
    """Measures models against one `reference`, on `texts` or the built-in text, and plots their KL divergence
    against size. The plot goes to `output`, or takes a name that is free in the current folder."""
    machine = Resources(**resources)
    require_at_least(4, context=context)
    found_scorer = find_scorer(scorer)
    paths = local_texts(texts, "validation", chunks, context)
    wanted = Texts((), paths, None, chunks, context, seed, parse_special)
    given = one_or_many(models)
    if not given:
        raise OptionError("there is no model to compare", "Give at least one.")
    if not paths:
        refuse_unused(flags_of(parse_special=parse_special is not None), BUILT_IN_IS_PARSED, "Give a text")
    original, *sources = open_models([reference, *given], revision, base)
    if is_encoder(original):
        refuse_unused(flags_of(output=output is not None), "an encoder has no KL divergence to plot")
        refuse_unused(flags_of(parse_special=parse_special is not None), "an encoder reads plain sentences")
    for source in sources:
        require_same_tokens(source, original)
    path = None if is_encoder(original) else _plot_path(output, reference, force)
    if path:
        read = chain(*(source.files for source in (original, *sources)), *map(text_files, paths))
        check_output(path, read, force=force)
    short_names = [os.fspath(model) if gguf_on_the_hub(model) else as_path(model).name for model in given]
    name_counts = Counter(short_names)
    names = [
        name if name_counts[name] == 1 else os.fspath(model)
        for name, model in zip(short_names, given, strict=True)
    ]

    with Workspace(original, machine) as space:
        datasets = space.load(wanted, ["validation"])
        evaluate = space.reference(datasets, scorer=found_scorer).evaluate
        compared = []
        for name, source in zip(names, sources, strict=True):
            log.info(f"measuring {name}")
            size = _size(source)
            bpw = bits_per_weight(source.tensors)
            compared.append(ComparedModel(name, size, bpw, *evaluate(source)))
    if path:
        points = [
            Point(label, model.size, model.validation.kld or 0, model.bpw)
            for label, model in zip(_labels(names), compared, strict=True)
            if model.validation
        ]
        write_atomically(path, plot(model_name(reference), points, path.suffix.lower()[1:]), force=force)
    return Comparison(tuple(compared), ", ".join(datasets.validation_names), path, datasets.sample)
