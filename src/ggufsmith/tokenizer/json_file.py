"""tokenizer.json."""

import base64
import json
from pathlib import Path
from typing import Any

from gguf import TokenType

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.inputs import read_json
from ggufsmith.tokenizer.merging import Encode
from ggufsmith.tokenizer.recognition import byte_level_steps, recognise, steps
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.stored import NEVER_MERGED, Context, NamedToken, StoredTokenizer
from ggufsmith.tokenizer.vocabulary import (
    BYTE_LEVEL,
    BYTE_TOKENS,
    GEMMA4,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    WORDPIECE,
)

BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}


def library_encoder(tokenizer: Any) -> Encode:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _mend_mistrals_pattern(content: dict[str, Any], tekken: Path) -> None:
    """Takes the split pattern from tekken.json, where Mistral's tokenizer.json has Llama 3's by mistake."""
    patterns = split_rule("tekken").patterns
    if tekken.exists() and (read_json(tekken)["config"]["pattern"],) == patterns:
        content["pre_tokenizer"] = byte_level_steps(patterns)
        content["model"]["ignore_merges"] = True


def read_tokenizer_json(path: Path, context: Context) -> StoredTokenizer:
    def original() -> Encode:
        from tokenizers import Tokenizer

        return library_encoder(Tokenizer.from_str(json.dumps(content)))

    content = read_json(path)
    _mend_mistrals_pattern(content, path.with_name("tekken.json"))
    model = content["model"]
    normalizer = content.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":  # transformers lets its own settings win
        options = {"lowercase": "do_lower_case", "strip_accents": "strip_accents"}
        normalizer |= {key: context.options[name] for key, name in options.items() if name in context.options}
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, dict) else {token: index for index, (token, _) in enumerate(vocab)}
    preparation = steps(content.get("normalizer")) + steps(content.get("pre_tokenizer"))
    stored = StoredTokenizer(
        model=_model(path, model, preparation, context.model_type),
        tokens={index: token for token, index in ids.items()},
        original=original,
        added={token["id"]: token for token in content.get("added_tokens", [])},
        around=_added_around(content.get("post_processor")),
    )
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
    if stored.model in (BYTE_LEVEL, GEMMA4):
        stored.merges = [merge for merge in map(" ".join, pairs) if merge.count(" ") == 1]
    if stored.model == BYTE_LEVEL:
        stored.whole_words = bool(model.get("ignore_merges"))
        rule = recognise(content["pre_tokenizer"], stored.whole_words, recent=context.recent)
        own = context.model_type.partition("_")[0] == "lfm2" and rule == split_rule("lfm2")
        if own:
            stored.split_rule = "lfm2"
        else:
            stored.split_rule = rule.names[0] if rule else None
        preparation = steps(content.get("normalizer"))
    elif stored.model == WORDPIECE:
        stored.defaults = BERT_TOKENS | {"unk_token": model["unk_token"]}
        stored.lowercase = stored.strip_accents = False
    else:
        stored.types = {ids[name]: TokenType.BYTE for name in BYTE_TOKENS if name in ids}
        unknown = model.get("unk_id", ids.get(model.get("unk_token")))
        if unknown is not None:
            stored.types[unknown] = TokenType.UNKNOWN
        if stored.model == UNIGRAM:
            stored.scores = {index: float(score) for index, (_, score) in enumerate(vocab)}
        else:
            # SentencePiece merges by score, so a token scores by the rank of the first merge that makes it.
            stored.scores = dict.fromkeys(stored.tokens, NEVER_MERGED)
            for rank, (left, right) in reversed(list(enumerate(pairs))):
                stored.scores[ids[left + right]] = -float(rank)
    for step in preparation:
        _prepare(stored, step, path)
    return stored


def _model(path: Path, model: dict[str, Any], preparation: list[dict[str, Any]], model_type: str) -> str:
    """Older files do not name their type."""
    if "merges" in model:
        by_shape = "BPE"
    elif isinstance(model["vocab"], list):
        by_shape = "Unigram"
    else:
        by_shape = "WordPiece"
    match model.get("type", by_shape):
        case "BPE" if any(step["type"] == "ByteLevel" for step in preparation):
            return BYTE_LEVEL
        case "BPE" if model.get("byte_fallback"):
            return GEMMA4 if model_type.startswith("gemma4") else SENTENCEPIECE
        case "BPE":
            raise UnsupportedError(
                f"{path} is neither byte-level nor has byte fallback", "llama.cpp needs one of them."
            )
        case "WordPiece":
            return WORDPIECE
        case "Unigram":
            return UNIGRAM
        case kind:
            raise UnsupportedError(
                f"{path} holds a {kind} tokenizer", "BPE, WordPiece and Unigram tokenizers are supported."
            )


def _prepare(stored: StoredTokenizer, step: dict[str, Any], path: Path) -> None:
    """Records what a step does to a text. Refuses one that llama.cpp would not apply."""
    marks_spaces = stored.model in (SENTENCEPIECE, GEMMA4, UNIGRAM)
    is_unigram = stored.model == UNIGRAM
    match step:
        case {"type": "NFC" | "NFKC"}:
            stored.normal_form = step["type"]
        case {"type": "Metaspace"} if marks_spaces:
            adds = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            stored.add_space_prefix |= bool(adds)
        case {"type": "Prepend", "prepend": prefix} if marks_spaces and prefix == SPACE:
            stored.add_space_prefix = True
        case {"type": "Replace", "pattern": {"String": " "}, "content": new} if marks_spaces and new == SPACE:
            pass
        case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
            pass  # Gemma's, which comes after every space has been replaced
        case {"type": "Precompiled", "precompiled_charsmap": charsmap} if is_unigram:
            stored.charsmap = base64.b64decode(charsmap or "")
        case {"type": "WhitespaceSplit" | "Strip"} | {"pattern": {"Regex": " {2,}"}} if is_unigram:
            stored.squeeze_spaces = True
        case {"type": "BertNormalizer"} if stored.model == WORDPIECE:
            stored.fold(step.get("lowercase", True), step.get("strip_accents"))
        case {"type": "BertPreTokenizer" | "NFD" | "Lowercase" | "StripAccents"} if stored.model == WORDPIECE:
            stored.lowercase |= step["type"] == "Lowercase"
            stored.strip_accents |= step["type"] == "StripAccents"
        case _:
            raise UnsupportedError(
                f"{path} prepares text with a {step['type']} step that llama.cpp lacks",
                "A GGUF of this model would be given other tokens than it was trained on.",
            )


def _added_around(post_processor: Any) -> tuple[list[NamedToken], list[NamedToken]]:
    before: list[NamedToken] = []
    after: list[NamedToken] = []
    for step in steps(post_processor):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            before.append(NamedToken(*step["cls"]))
            after.append(NamedToken(*step["sep"]))
        side = before
        for item in step.get("single", []):
            if "Sequence" in item:
                side = after
            else:
                special = step["special_tokens"][item["SpecialToken"]["id"]]
                side += map(NamedToken, special["tokens"], special["ids"])
    return before, after
