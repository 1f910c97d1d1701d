"""A checkpoint's tokenizer files, gathered into one vocabulary."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import read_json, read_text
from ggufsmith.tokenizer import split_rules
from ggufsmith.tokenizer.files import StoredTokenizer, read_stored_tokenizer
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, SENTENCEPIECE, SPACE, Vocabulary, refuse_duplicates

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)

# GGUF's name for each special token, and transformers'.
_SPECIAL = {
    "bos": "bos",
    "eos": "eos",
    "unknown": "unk",
    "seperator": "sep",
    "padding": "pad",
    "mask": "mask",
}
_PADDING_SCORE = -10000.0


def read_vocabulary(
    folder: Path, config: Mapping[str, Any], rows: int, split_rule: str | None = None
) -> Vocabulary:
    """With at least `rows` tokens: those that the tokenizer lacks are filled in as unused."""
    try:
        return _assemble(folder, config, rows, split_rule)
    except (KeyError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise InputError(
            f"the tokenizer files in {folder} are malformed ({type(error).__name__}: {error})",
            "Save the tokenizer again with transformers.",
        ) from error


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _spelling(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _assemble(folder: Path, config: Mapping[str, Any], rows: int, split_rule: str | None) -> Vocabulary:
    stored = read_stored_tokenizer(folder)
    options = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options |= _optional_json(folder / "special_tokens_map.json")
    if split_rule is not None and stored.model == BYTE_LEVEL:
        split_rules.split_rule(split_rule)
        stored.split_rule = split_rule
    if stored.split_rule is None:
        raise UnsupportedError(
            f"{folder / 'tokenizer.json'} splits text by a rule that is not one of llama.cpp's",
            "To accept other tokens for some texts, name the nearest with --split-rule: "
            + ", ".join(rule.names[0] for rule in split_rules.RULES),
        )

    _add_tokens(stored, folder, options)
    ids = {token: index for index, token in stored.tokens.items()}
    count = max(rows, max(stored.tokens) + 1)
    tokens = [stored.tokens.get(index, f"[PAD{index}]") for index in range(count)]
    refuse_duplicates(tokens)
    special = _special_ids(ids, count, options, config, _optional_json(folder / "generation_config.json"))

    if stored.around is None:
        add_bos = options.get("add_bos_token", stored.model == SENTENCEPIECE)
        add_eos = options.get("add_eos_token", False)
        stored.add_space_prefix &= options.get("add_prefix_space") is not False
    else:
        for name, side in zip(("bos", "eos"), stored.around, strict=True):
            if len(side) > 1:
                raise UnsupportedError(
                    f"{folder / 'tokenizer.json'} adds {len(side)} tokens as {name.upper()}",
                    "A GGUF can add one.",
                )
            if side:
                special[name] = side[0]
        add_bos, add_eos = stored.around
    if stored.model == BYTE_LEVEL and "eos" in special:
        special.setdefault("bos", special["eos"])  # else llama.cpp takes token 11, whatever that is

    return Vocabulary(
        model=stored.model,
        tokens=tokens,
        types=[
            stored.types.get(i, TokenType.NORMAL if i in stored.tokens else TokenType.UNUSED)
            for i in range(count)
        ],
        scores=[stored.scores.get(index, _PADDING_SCORE) for index in range(count)],
        merges=stored.merges,
        split_rule=stored.split_rule,
        special_ids=special,
        add_bos=bool(add_bos),
        add_eos=bool(add_eos),
        add_space_prefix=stored.add_space_prefix,
        templates=_templates(folder, options),
    )


def _add_tokens(stored: StoredTokenizer, folder: Path, options: Mapping[str, Any]) -> None:
    """Lays the added tokens over the base vocabulary. One that any file calls special is a control."""
    records = [
        (index, {"content": token}) for token, index in _optional_json(folder / "added_tokens.json").items()
    ]
    records += [(int(index), record) for index, record in options.get("added_tokens_decoder", {}).items()]
    records += [(index, dict(record)) for index, record in stored.added.items()]
    named = [options.get(f"{name}_token") for name in _SPECIAL.values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = options.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    special = set(map(_spelling, named)) | {
        record["content"] for _, record in records if record.get("special")
    }
    added = {index: token for index, token in stored.tokens.items() if token in special}
    added |= {index: record["content"] for index, record in records}
    for index, token in added.items():
        is_control = token in special or re.fullmatch(r"<[|｜].*[|｜]>", token)
        is_new = stored.tokens.get(index) != token
        stored.tokens[index] = (
            token.replace(SPACE, " ")
            if is_new and not is_control and stored.model == SENTENCEPIECE
            else token
        )
        if is_new or stored.types.get(index) not in (TokenType.UNKNOWN, TokenType.BYTE, TokenType.CONTROL):
            stored.types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def _special_ids(
    ids: Mapping[str, int],
    count: int,
    options: Mapping[str, Any],
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
) -> dict[str, int]:
    def listed(source: Mapping[str, Any], name: str) -> list[int]:
        value = source.get(f"{name}_token_id")
        return [
            token
            for token in (value if isinstance(value, list) else [value])
            if type(token) is int and 0 <= token < count
        ]

    special = {}
    for ours, theirs in _SPECIAL.items():
        spelled = _spelling(options.get(f"{theirs}_token"))
        if candidates := [ids[spelled]] if spelled in ids else listed(config, theirs):
            special[ours] = candidates[0]
    # A chat model's other stop tokens. Those that end a turn are listed last.
    stops = [
        token for token in listed(generation, "eos") or listed(config, "eos") if token != special.get("eos")
    ]
    return special | dict(zip(("eot", "eom"), reversed(stops), strict=False))


def _templates(folder: Path, options: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (path := folder / "chat_template.jinja").exists():
        files["default"] = path
    given = (
        options.get("chat_template")
        or _optional_json(folder / "chat_template.json").get("chat_template")
        or []
    )
    if files:
        templates = {name: read_text(path) for name, path in files.items()}
    elif isinstance(given, str):
        templates = {"default": given}
    else:
        templates = (
            given if isinstance(given, dict) else {entry["name"]: entry["template"] for entry in given}
        )
    return {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items())}
