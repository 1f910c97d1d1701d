"""Where a file's settings, tokenizer and list of tensors differ from those of its original."""

import numpy as np
from gguf import TokenType

from ggufsmith.arch.drafting import blueprint_of
from ggufsmith.base.errors import listing
from ggufsmith.formats.metadata import Kind, Value
from ggufsmith.formats.mtp import (
    OWN_COPIES,
    holds_only_mtp,
    metadata_without_mtp,
    mtp_tensors,
)
from ggufsmith.formats.roles import Role, is_idle
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.probe import TEXTS
from ggufsmith.verify.soundness import Faults

_HEAD = Role.OUTPUT.tensor()
_EMBEDDING = Role.EMBEDDING.tensor()
# Where the last two matter, the shapes of tensors differ too.
_HARMLESS = ".context_length", ".vocab_size", ".feed_forward_length"


def _fit(one: LazyTensor, other: LazyTensor) -> bool:
    return (one.rows, one.columns) == (other.rows, other.columns)


def _untied(source: WeightSource, other: WeightSource) -> dict[str, LazyTensor]:
    """The source's tensors, with the embedding as its head if only the other model has a head."""
    tied = _HEAD in other.tensors and _HEAD not in source.tensors and _EMBEDDING in source.tensors
    return dict(source.tensors) | ({_HEAD: source.tensors[_EMBEDDING]} if tied else {})


def pairs(
    source: WeightSource, reference: WeightSource | None
) -> dict[str, tuple[LazyTensor, LazyTensor | None]]:
    """Each tensor, and its original if there is one of its shape."""
    tensors = _untied(source, reference) if reference else source.tensors
    originals = _untied(reference, source) if reference else {}
    return {
        name: (tensor, originals[name] if name in originals and _fit(tensor, originals[name]) else None)
        for name, tensor in tensors.items()
    }


def tensor_list(source: WeightSource, reference: WeightSource) -> Faults:
    """The faults in a file's list of tensors. A file may leave out the MTP layers, or hold no others."""
    ours = _untied(source, reference)
    theirs = _untied(reference, source)
    for name in ours:
        if name in theirs and not _fit(ours[name], theirs[name]):
            yield "failed", f"{name} has the shape {list(ours[name].shape)}, not {list(theirs[name].shape)}"
    if extra := [name for name in ours if name not in theirs and not is_idle(name)]:
        yield "warning", f"the reference has nothing to compare these with: {listing(extra)}"
    drafting = mtp_tensors(reference)
    needed = drafting if holds_only_mtp(source) else theirs.keys() - drafting
    needed -= {name for name in drafting if name.endswith(OWN_COPIES)}
    if missing := [name for name in theirs if name in needed and name not in ours and not is_idle(name)]:
        yield "failed", f"the file lacks these of the reference: {listing(missing)}"


def _alike(one: Value, other: Value) -> bool:
    if Kind.STRING in (one.kind, other.kind):
        return bool(one.data == other.data)
    sizes = {np.size(one.data), np.size(other.data)} - {1}
    tolerance = 1e-6 if one.kind == Kind.FLOAT32 else 0
    return len(sizes) < 2 and np.allclose(one.data, other.data, rtol=tolerance, atol=0)


def _model_keys(source: WeightSource) -> dict[str, Value]:
    prefix = f"{source.metadata.architecture}."
    metadata = metadata_without_mtp(source)
    return {key: value for key, value in metadata.items() if key.startswith(prefix)}


def settings(source: WeightSource, reference: WeightSource) -> Faults:
    """Converters differ in which defaults they spell out, so an absent key counts by its effect."""
    ours = _model_keys(source)
    theirs = _model_keys(reference)
    differing = [key for key in ours if key in theirs and not _alike(ours[key], theirs[key])]
    for key in differing:
        detail = f"{key} is {ours[key].data}, and {theirs[key].data} in the reference"
        yield "warning" if key.endswith(_HARMLESS) else "failed", detail
    if not differing and (unshared := sorted(ours.keys() ^ theirs.keys())):
        one, other = map(blueprint_of, (source, reference))
        compared = slice(one.depth, None) if holds_only_mtp(source) else slice(one.depth)
        blocks = zip(one.blocks[compared], other.blocks[compared], strict=False)
        if one.stream != other.stream or any(ours != theirs for ours, theirs in blocks):
            yield "failed", f"the models differ by keys that only one has: {listing(unshared, 8)}"


def token_ids(source: WeightSource, reference: WeightSource) -> Faults:
    ours = Tokenizer(source.metadata)
    theirs = Tokenizer(reference.metadata)
    own = ours.vocabulary
    original = theirs.vocabulary
    entries = list(zip(own.tokens, original.tokens, original.types, strict=False))
    for id, (token, wanted, type) in enumerate(entries):
        if token != wanted and type == TokenType.NORMAL:
            yield "failed", f"token {id} is {token!r}, and {wanted!r} in the reference"
            break
    special = [token for _, token, type in entries if type in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    for text in (*TEXTS, *(f"a{token} b" for token in special[:256])):
        found, expected = (t.encode(text, parse_control=True) for t in (ours, theirs))
        if found != expected:
            at = next(i for i in range(len(found) + 1) if found[i : i + 1] != expected[i : i + 1])
            ids = f"{found[at : at + 3]} where the reference has {expected[at : at + 3]}"
            yield "failed", f"in {text[:40]!r}, at token {at}, the file has {ids}"
            break
    if (ours.prefix, ours.suffix) != (theirs.prefix, theirs.suffix):
        around = f"{ours.prefix} and {ours.suffix}, and the reference {theirs.prefix} and {theirs.suffix}"
        yield "failed", f"before and after a text, the file puts {around}"
    if lost := [original.tokens[id] for id in sorted(theirs.ending_ids - ours.ending_ids)]:
        yield "warning", f"the file does not stop at {listing(lost)}, as the reference does"
    if own.templates != original.templates:
        yield "warning", "the chat template is not the reference's"
