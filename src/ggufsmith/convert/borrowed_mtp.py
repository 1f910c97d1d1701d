"""Gives a fine-tune that lost its MTP layers those of its base. transformers drops them on loading."""

from dataclasses import replace

from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError
from ggufsmith.base.progress import log
from ggufsmith.formats.keys import BY_LAYER, HADAMARD
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import OWN_COPIES, add_mtp_layers, metadata_without_mtp, mtp_count, mtp_tensors
from ggufsmith.formats.source import WeightSource

_GIVE_BASE = "Give --mtp-from the model that this one was trained from, or that model's mtp-*.gguf."
_TUNABLE = ".context_length", ".vocab_size", ".rope.", ".expert_used_count"  # what a fine-tune may change
_TOKENS = "tokenizer.ggml.tokens"


def refuse_rotated_mtp(source: WeightSource, flag: str) -> None:
    if HADAMARD + "version" in source.metadata:
        raise UnsupportedError(
            f"{flag} does not take {source.label}, whose weights are rotated",
            "Start from the unrotated model.",
        )


def _require_same_settings(ours: Metadata, theirs: Metadata, label: str, base: str) -> None:
    prefix = f"{ours.architecture}."
    structural = [key for key in ours if key.startswith(prefix) and not any(part in key for part in _TUNABLE)]
    for key in ("general.architecture", *structural):
        if key in theirs and ours[key].data != theirs[key].data:
            raise InputError(
                f"{base} is not the base of {label}: its {key} is {theirs[key].data}, not {ours[key].data}",
                _GIVE_BASE,
            )


def with_mtp_of(source: WeightSource, base: WeightSource) -> WeightSource:
    """The model with the base's MTP layers. They share the model's own embedding and head."""
    if mtp_tensors(source):
        raise OptionError(f"{source.label} has MTP layers of its own", "Drop --mtp-from.")
    if is_encoder(source):
        raise OptionError(f"{source.label} predicts no tokens, so none can be drafted", "Drop --mtp-from.")
    borrowed = mtp_tensors(base)
    if not borrowed:
        raise InputError(f"{base.label} has no MTP layers that llama.cpp can draft with", _GIVE_BASE)
    for each in (source, base):
        refuse_rotated_mtp(each, "--mtp-from")
    metadata = Metadata(metadata_without_mtp(source))
    _require_same_settings(metadata, metadata_without_mtp(base), source.label, base.label)

    add_mtp_layers(metadata, mtp_count(base))
    metadata |= {key: value for key, value in base.metadata.items() if BY_LAYER.search(key)}
    if metadata.read(_TOKENS, list) != base.metadata.read(_TOKENS, list):
        borrowed = {name for name in borrowed if not name.endswith(OWN_COPIES)}  # which are of other tokens

    def contents() -> dict[str, str]:
        return {**source.contents(), **{f"mtp {name}": digest for name, digest in base.contents().items()}}

    joined = replace(
        source,
        metadata=metadata,
        tensors={**source.tensors, **{name: x for name, x in base.tensors.items() if name in borrowed}},
        files=tuple(dict.fromkeys((*source.files, *base.files))),
        contents=contents,
    )
    try:
        family_of_gguf(metadata).check(joined)
    except InputError as error:
        raise InputError(f"the MTP layers of {base.label} do not fit: {error.message}", _GIVE_BASE) from error
    log.info(f"the MTP layers are those of {base.label}")
    return joined
