"""The `acceptance` command, and the same figure for a file that was just written."""

from pathlib import Path
from typing import Any

from ggufsmith.arch.drafting import require_fit
from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import Count, as_paths, options_of, take, taking
from ggufsmith.convert.checkpoint import Repairs
from ggufsmith.convert.widening import widened_model
from ggufsmith.data.datasets import Datasets
from ggufsmith.data.texts import Texts, require_text_for_all
from ggufsmith.evaluate.drafts import Acceptance
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.mtp import as_drafter, is_drafter, mtp_tensors
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.opening import open_model
from ggufsmith.pipeline.workspace import Workspace


def own_acceptance(space: Workspace, path: Path, datasets: Datasets) -> Acceptance | None:
    """How often a model's file accepts the token of its MTP layer, and that of the original's.

    Without such a layer it is None, and so it is for a streamed original, which would be downloaded again.
    """
    if not (datasets.passages and space.model.blueprint.mtp_depths) or space.source.stream:
        return None
    from ggufsmith.evaluate.acceptance import acceptance

    copy = widened_model(read_gguf(path), wide=False)
    return acceptance(space.backend.model(copy), copy, space.source, datasets.passages)


def _drafting(source: WeightSource, target: WeightSource) -> WeightSource:
    """The source, if it can draft for the target."""
    if not (is_drafter(source) or mtp_tensors(source)):
        raise OptionError(
            f"{source.label} has no MTP layers, and is not a drafter",
            "Give --drafter and --reference an mtp-*.gguf, a Gemma 4 assistant or a DFlash model.",
        )
    require_fit(source, target)
    return source


@taking_objects(data=["text"])
@taking(options_of(Resources))
def measure_acceptance(
    model: StrPath,
    drafter: StrPath | None = None,
    *,
    reference: StrPath | None = None,
    text: StrPath | None = None,
    chunks: Count = None,
    **given: Any,
) -> Acceptance:
    """How often a model accepts the first token of a `drafter`, or of its own MTP layers, on a text.

    `reference` is the original drafter, which is measured on the same states of the model. Without a `text`,
    the built-in one serves.
    """
    paths = as_paths(text)
    require_text_for_all(chunks, paths)
    texts = Texts([], paths, None, chunks)
    target = open_model(model)
    if is_drafter(target):
        raise OptionError(as_drafter(target), "Give the model first, and its drafter with --drafter.")

    def open_drafter(name: StrPath) -> WeightSource:
        return _drafting(open_model(name, repairs=Repairs(without_projector=True), target=target), target)

    source = _drafting(target, target) if drafter is None else open_drafter(drafter)
    original = None if reference is None else open_drafter(reference)
    with Workspace(target, take(Resources, given)) as space:
        from ggufsmith.evaluate.acceptance import acceptance

        found = acceptance(space.model, source, original, space.load(texts, ["validation"]).passages)
    if found is None:
        raise InputError(f"{text} has no token to draft", "Give a longer text.")
    return found
