"""The three forms in which a checkpoint stores its tokens and merges."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import TokenType

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, read_json, read_text, refuse_stand_in
from ggufsmith.base.progress import log
from ggufsmith.tokenizer.split_rules import recognise, steps
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, SENTENCEPIECE, SPACE

_NEVER_MERGED = -1e9


@dataclass
class StoredTokenizer:
    """`added` holds added-token records by id. `around` is the ids put before and after a text, where
    the file says. A `split_rule` of None is an unknown one."""

    model: str
    tokens: dict[int, str]
    split_rule: str | None = "default"
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    types: dict[int, TokenType] = field(default_factory=dict)
    added: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    around: tuple[list[int], list[int]] | None = None
    add_space_prefix: bool = False


def read_stored_tokenizer(folder: Path) -> StoredTokenizer:
    """tokenizer.json comes first, as in transformers."""
    for name, read in (
        ("tokenizer.json", _read_json),
        ("tokenizer.model", _read_model),
        ("vocab.json", _read_vocab),
    ):
        if (folder / name).exists():
            return read(folder / name)
    raise InputError(
        f"{folder} has no tokenizer.json, tokenizer.model or vocab.json",
        "Copy the tokenizer's files from the model that this one was trained from.",
    )


def _read_json(path: Path) -> StoredTokenizer:
    content = read_json(path)
    model = content["model"]
    if (kind := model.get("type", "BPE")) != "BPE":
        raise UnsupportedError(f"{path} holds a {kind} tokenizer", "Only BPE tokenizers are supported.")
    ids: dict[str, int] = model["vocab"]
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    preparation = steps(content.get("normalizer")) + steps(content.get("pre_tokenizer"))
    stored = StoredTokenizer(
        model=BYTE_LEVEL if any(step["type"] == "ByteLevel" for step in preparation) else SENTENCEPIECE,
        tokens={index: token for token, index in ids.items()},
        added={token["id"]: token for token in content.get("added_tokens", [])},
        around=_added_around(content.get("post_processor")),
    )
    if stored.model == BYTE_LEVEL:
        rule = recognise(content["pre_tokenizer"], whole_words := bool(model.get("ignore_merges")))
        if rule and (rule.whole_words != whole_words or rule.approximation):
            words = "with combining marks or non-ASCII capitals" if rule.approximation else "that are tokens"
            log.warning(f"llama.cpp's {rule.names[0]} rule cuts some words {words} unlike {path.name}")
        stored.split_rule = rule.names[0] if rule else None
        stored.merges = [" ".join(pair) for pair in pairs if not any(" " in part for part in pair)]
        preparation = steps(content.get("normalizer"))
    else:
        if not model.get("byte_fallback"):
            raise UnsupportedError(
                f"{path} is neither byte-level nor has byte fallback", "llama.cpp needs one of them."
            )
        # SentencePiece merges by score, so a token scores by the rank of the first merge that makes it.
        ranks = {ids[left + right]: -float(rank) for rank, (left, right) in reversed(list(enumerate(pairs)))}
        stored.scores = {index: ranks.get(index, _NEVER_MERGED) for index in stored.tokens}
        stored.types = {
            ids[name]: TokenType.BYTE for byte in range(256) if (name := f"<0x{byte:02X}>") in ids
        }
        if model.get("unk_token") in ids:
            stored.types[ids[model["unk_token"]]] = TokenType.UNKNOWN
    for step in preparation:
        stored.add_space_prefix |= _adds_space(step, path, stored.model == SENTENCEPIECE)
    return stored


def _adds_space(step: dict[str, Any], path: Path, is_sentencepiece: bool) -> bool:
    """Whether a step puts a space before the text. Refuses one that llama.cpp would not apply."""
    match step:
        case {"type": "NFC" | "NFKC"}:
            log.warning(
                f"llama.cpp does not apply {path.name}'s {step['type']}, so it needs text in that form"
            )
            return False
        case {"type": "Metaspace"} if is_sentencepiece:
            return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))
        case {"type": "Prepend", "prepend": prefix} if is_sentencepiece and prefix == SPACE:
            return True
        case {"type": "Replace", "pattern": {"String": " "}, "content": new} if (
            is_sentencepiece and new == SPACE
        ):
            return False
    raise UnsupportedError(
        f"{path} prepares text with a {step['type']} step that llama.cpp lacks",
        "A GGUF of this model would be given other tokens than it was trained on.",
    )


def _added_around(post_processor: Any) -> tuple[list[int], list[int]]:
    before: list[int] = []
    after: list[int] = []
    for step in steps(post_processor):
        side = before
        for item in step.get("single", []):
            if "Sequence" in item:
                side = after
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return before, after


def _read_model(path: Path) -> StoredTokenizer:
    refuse_stand_in(path)
    try:
        from sentencepiece import SentencePieceProcessor
    except ImportError:
        raise UnsupportedError(
            f"reading {path} needs the sentencepiece package", "Run `pip install sentencepiece`."
        ) from None
    try:
        model = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} is not a SentencePiece model", DOWNLOAD_AGAIN) from error
    ids = range(model.get_piece_size())
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    return StoredTokenizer(
        model=SENTENCEPIECE,
        tokens={index: model.id_to_piece(index) for index in ids},
        scores={index: model.get_score(index) for index in ids},
        types={index: type for type, test in tests.items() for index in ids if test(index)},
        add_space_prefix=model.normalize("a").startswith(SPACE),
    )


def _read_vocab(path: Path) -> StoredTokenizer:
    lines = read_text(path.with_name("merges.txt")).split("\n")
    return StoredTokenizer(
        model=BYTE_LEVEL,
        tokens={index: token for token, index in read_json(path).items()},
        split_rule="gpt-2",
        merges=[line for line in lines if line and not line.startswith("#version")],
    )
