"""What llama.cpp would refuse or misread in a model's header. No weight is read."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from gguf import TokenType

from ggufsmith.arch.drafting import blueprint_of
from ggufsmith.arch.projectors.registry import is_projector, vision_tower
from ggufsmith.arch.registry import family_of_gguf, is_reranker
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.formats.keys import BY_LAYER, required_kind
from ggufsmith.formats.metadata import Kind
from ggufsmith.formats.migration import lacked_key
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.chat import Chat, render_chat
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import RERANK_TEMPLATE
from ggufsmith.tokenizer.renderer import check_template
from ggufsmith.tokenizer.vocabulary import (
    BYTE_LEVEL,
    BYTE_TOKENS,
    PHI3_KEEP_SPACE,
    SENTENCEPIECE,
    Vocabulary,
)
from ggufsmith.verify.builds import build_limits, refused_joins, strays

Status = Literal["ok", "warning", "failed", "skipped"]
Faults = Iterator[tuple[Status, str]]

_LONGEST_NAME = 63
_POSITIVE = ".rope.freq_base", ".rope.freq_base_swa"
_ARRAY_KINDS = {
    "tokenizer.ggml.tokens": (Kind.STRING,),
    "tokenizer.ggml.merges": (Kind.STRING,),
    "tokenizer.ggml.scores": (Kind.FLOAT32, Kind.INT32),
    "tokenizer.ggml.token_type": (Kind.INT32, Kind.UINT32),
}
_QUESTION = "What is the tallest tree"


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    `status` is "ok", "warning", "failed", or "skipped" where ggufsmith cannot tell.
    """

    check: str
    status: Status
    detail: str | None = None


def run_check(check: str, faults: Faults) -> list[Finding]:
    """A finding for each fault, or one that all is well."""
    found = []
    try:
        for status, detail in faults:
            found.append(Finding(check, status, detail))
    except InputError as error:
        found.append(Finding(check, "failed", error.message))
    except UnsupportedError as error:
        found.append(Finding(check, "skipped", error.message))
    return found or [Finding(check, "ok")]


def _keys(source: WeightSource) -> Faults:
    architecture = source.metadata.architecture
    for limit in build_limits(source):
        yield "warning", limit
    if lacked := lacked_key(source.metadata):
        yield "failed", f"{lacked} is missing, which newer builds of llama.cpp require"
    blocks = source.metadata.get(f"{architecture}.block_count")
    for key, value in source.metadata.items():
        if (
            blocks
            and BY_LAYER.search(key)
            and isinstance(value.data, list)
            and len(value.data) != blocks.data
        ):
            yield "failed", f"{key} has {len(value.data)} entries, for {blocks.data} layers"
        is_array = isinstance(value.data, list)
        required = required_kind(architecture, key)
        allowed = _ARRAY_KINDS.get(key) or ((required,) if required and not is_array else (value.kind,))
        if value.kind not in allowed:
            yield "failed", f"{key} is {value.kind.name.lower()}, and must be {allowed[0].name.lower()}"
        elif required == Kind.FLOAT32 and not is_array:
            least = 0 if key.endswith((*_POSITIVE, "epsilon")) else -math.inf
            if not least <= value.data < math.inf or (key.endswith(_POSITIVE) and not value.data):
                yield "failed", f"{key} is {value.data:g}"


def _tensors(source: WeightSource) -> Faults:
    tensors = source.tensors
    if long := [name for name in tensors if len(name.encode(errors="replace")) > _LONGEST_NAME]:
        yield "failed", f"a name may have {_LONGEST_NAME} bytes, and these have more: {listing(long)}"
    try:
        blueprint_of(source)
    except UnsupportedError:
        family_of_gguf(source.metadata)  # only a known family's tensors can be strays
        unknown = strays(source)
        if not unknown:
            raise
        yield "failed", f"llama.cpp refuses tensors that the model does not use: {listing(unknown)}"
    if joined := refused_joins(source):
        yield (
            "failed",
            f"llama.cpp takes these only apart in this architecture: {listing(joined)}",
        )


def lacked_as_phi3(vocabulary: Vocabulary) -> list[str]:
    """The tokens that llama.cpp would look for in vain, because of the model's name."""
    needed = {*PHI3_KEEP_SPACE, "</s>"} if vocabulary.strips_after_special else set()
    return sorted(needed.difference(vocabulary.tokens))


def _tokenizer(source: WeightSource) -> Faults:
    metadata = source.metadata
    if metadata.read("tokenizer.ggml.model", str) in ("none", "no_vocab"):
        raise UnsupportedError("the model has no tokenizer")
    vocabulary = Vocabulary.from_metadata(metadata)
    tokens = set(vocabulary.tokens)
    for key, value in metadata.items():
        if key.endswith("_token_id") and value.data not in range(len(vocabulary.tokens)):
            status: Status = "failed" if re.search("[be]o[stm]_token_id", key) else "warning"
            yield status, f"{key} is {value.data}, but there are {len(vocabulary.tokens)} tokens"
    if odd := set(vocabulary.types) - {0, *TokenType}:
        yield "failed", f"there is no token type {odd.pop()}"
    if any(map(math.isnan, vocabulary.scores)):
        yield "failed", "a token's score is NaN"
    if lacking := lacked_as_phi3(vocabulary):
        yield "failed", f"llama.cpp takes the model for Phi-3 by its name, and then needs {listing(lacking)}"
    if vocabulary.model == SENTENCEPIECE and not tokens.issuperset(BYTE_TOKENS):
        yield "warning", "some byte tokens are missing, and llama.cpp stops at a character without a token"
    if vocabulary.model == BYTE_LEVEL:
        if "tokenizer.ggml.pre" not in metadata:
            yield "warning", "tokenizer.ggml.pre is missing, so llama.cpp splits words by a rule of its own"
        if lost := [merge for merge in vocabulary.merges if merge.replace(" ", "", 1) not in tokens]:
            yield "warning", f"these merges give no token: {listing(list(map(repr, lost)))}"
    if not Tokenizer(metadata).encode("the tree"):
        yield "failed", "plain text gives no tokens"


def _template(source: WeightSource) -> Faults:
    template = source.metadata.find("tokenizer.chat_template", str)
    if template is None:
        raise UnsupportedError("the model has no chat template")
    if not template:
        raise InputError("the chat template is empty")
    if template == "chatml":  # llama.cpp has a template of that name
        return
    check_template(template)
    vocabulary = Vocabulary.from_metadata(source.metadata)
    # A reranker's chat template may print only a query and a passage, and llama.cpp does not use it.
    prompt = vocabulary.templates.get(RERANK_TEMPLATE) if is_reranker(source) else None
    text = prompt or render_chat(vocabulary, Chat.asking(_QUESTION), prompt_reply=True)
    if not prompt and _QUESTION not in text:
        yield "failed", "the chat template does not print the user's message"
    if unknown := sorted(set(re.findall(r"<\|\w+\|>", text)).difference(vocabulary.tokens)):
        yield "warning", f"the chat template prints markers that are not tokens: {listing(unknown)}"


_CHECKS: dict[str, Callable[[WeightSource], Faults]] = {
    "metadata": _keys,
    "tensors": _tensors,
    "tokenizer": _tokenizer,
    "chat template": _template,
}


def _towers(source: WeightSource) -> Faults:
    if (
        not {"clip.use_gelu", "clip.use_silu"} & source.metadata.keys()
        and "v.blk.0.ln1.weight" in source.tensors
    ):
        yield "warning", "it names no activation, so llama.cpp takes quick GELU"
    vision_tower(source).check(source)


def examine(source: WeightSource) -> list[Finding]:
    if is_projector(source):
        return run_check("tensors", _towers(source))
    return [finding for name, check in _CHECKS.items() for finding in run_check(name, check(source))]
