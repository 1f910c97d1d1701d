"""Opens the model that a command runs, and the reference that it is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import options_of, refuse_unused, take
from ggufsmith.convert.hub import fetch
from ggufsmith.convert.lora.adapter import CONFIG
from ggufsmith.export.edits import Edits
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.opening import ModelOptions, is_on_the_hub, locate, open_model

# What every command that runs a model takes.
RUN_OPTIONS = options_of(Resources) | options_of(
    Edits,
    ModelOptions,
    only=("lora", "override_kv", "rope_freq_base", "rope_freq_scale", "revision", "base"),
)
BUILT_IN_IS_PARSED = "the built-in text has control tokens only in its chats, which are always parsed"


def _revisions(models: Sequence[StrPath], revision: str | None) -> list[str | None]:
    """Each model's revision. A revision belongs to one repository, so only the first Hub model has it."""
    revisions: list[str | None] = [None] * len(models)
    if revision is None:
        return revisions
    for index, model in enumerate(models):
        if is_on_the_hub(model):
            revisions[index] = revision
            return revisions
    raise OptionError("--revision is for a model on the Hub, and none is given", "Drop --revision.")


def _is_adapter(model: StrPath, revision: str | None) -> bool:
    return (fetch(locate(model, revision)) / CONFIG).exists()


def open_models(
    models: Sequence[StrPath], revision: str | None, base: StrPath | None, *, wide: bool = False
) -> list[WeightSource]:
    """Opens all of a command's models. `revision` is that of the first Hub model, and `base` is that of each
    adapter. An option that fits no model is refused."""
    revisions = _revisions(models, revision)
    bases: list[StrPath | None] = [None] * len(models)
    if base is not None:
        bases = [base if _is_adapter(*located) else None for located in zip(models, revisions, strict=True)]
        if base not in bases:
            raise OptionError("--base is for an adapter, and none is given", "Drop --base.")
    return [
        open_model(model, own_revision, base=own_base, wide=wide)
        for model, own_revision, own_base in zip(models, revisions, bases, strict=True)
    ]


def require_same_tokens(source: WeightSource, reference: WeightSource) -> None:
    """Refuses a reference whose vocabulary differs from the model's."""
    ours = source.metadata.read("tokenizer.ggml.tokens", list)
    theirs = reference.metadata.read("tokenizer.ggml.tokens", list)
    if ours == theirs:
        return
    pairs = enumerate(zip(ours, theirs, strict=False))
    differences = (f"token {i} is {b!r}, not {a!r}" for i, (a, b) in pairs if a != b)
    raise InputError(
        f"the reference {reference.label} has another vocabulary than {source.label}: "
        + next(differences, f"{len(theirs)} tokens, not {len(ours)}"),
        "The reference must be the model that this one was made from.",
    )


def open_with_reference(
    model: StrPath,
    reference: StrPath | None,
    given: Mapping[str, Any],
    projector: StrPath | None = None,
    *,
    same_tokens: bool = True,
) -> tuple[WeightSource, WeightSource | None]:
    """Opens a model with the `given` RUN_OPTIONS applied, and its reference, which they leave unchanged."""
    models = [model] if reference is None else [model, reference]
    source, *references = open_models(models, given.get("revision"), given.get("base"))
    source = take(Edits, given).apply(source)
    if projector is not None:
        opened = read_gguf(as_path(projector))
        source = replace(source, projector=lambda: opened, files=(*source.files, *opened.files))
    if not references:
        return source, None
    if same_tokens:
        require_same_tokens(source, references[0])
    return source, references[0]


def open_to_run(model: StrPath, given: Mapping[str, Any], projector: StrPath | None = None) -> WeightSource:
    """Opens a model with the `given` RUN_OPTIONS applied."""
    source, _ = open_with_reference(model, None, given, projector)
    return source


def require_images(projector: StrPath | None, has_images: bool) -> None:
    """Refuses a projector that was given for input without images."""
    if projector is not None and not has_images:
        refuse_unused(["--mmproj"], "the input that this run reads has no images")
