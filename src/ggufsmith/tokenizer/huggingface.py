"""A checkpoint's tokenizer files, gathered into one vocabulary."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import TokenType

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import read_json, read_text
from ggufsmith.base.progress import log
from ggufsmith.formats.original import Difference, Original
from ggufsmith.tokenizer import split_rules
from ggufsmith.tokenizer.files import READERS, read_stored_tokenizer
from ggufsmith.tokenizer.generation import listed_ids, with_generation_settings
from ggufsmith.tokenizer.original import OriginalEncoder
from ggufsmith.tokenizer.probe import find_differences
from ggufsmith.tokenizer.stored import NEVER_MERGED, Context, NamedToken, StoredTokenizer, spelling
from ggufsmith.tokenizer.vocabulary import (
    BYTE_LEVEL,
    DEFAULT_IDS,
    GEMMA4,
    PHI3_KEEP_SPACE,
    SPACE,
    SPECIAL_TOKENS,
    UNIGRAM,
    WORDPIECE,
    Vocabulary,
    refuse_duplicates,
    require_few_tokens,
)

TOKENIZER_FILES = (
    *READERS,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)

_PADDING_SCORE = -10000.0
# llama.cpp's chat parser must see these, and control tokens are hidden from it.
_GEMMA4_MARKERS = {'<|"|>'} | {
    marker for name in ("channel", "tool_call", "tool_response") for marker in (f"<|{name}>", f"<{name}|>")
}
_Record = tuple[int, Mapping[str, Any]]


@contextmanager
def _well_formed(folder: Path) -> Iterator[None]:
    """Turns the errors that JSON of an unexpected shape causes into an InputError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError, AttributeError, StopIteration) as error:
        raise InputError(
            f"the tokenizer files in {folder} are malformed ({type(error).__name__}: {error})",
            "Save the tokenizer again with transformers.",
        ) from error


def read_tokenizer(
    folder: Path,
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
    rows: int,
    split_rule: str | None = None,
    *,
    writes: bool = False,
    recent: bool = False,
) -> tuple[Vocabulary, Original]:
    """A checkpoint's tokenizer, as a GGUF vocabulary and as the original.

    The vocabulary has at least `rows` tokens: those that the tokenizer lacks are filled in as unused. A model
    that `writes` text gets no EOS after a prompt, though trainers leave a tokenizer so.
    """
    with _well_formed(folder):
        stored, options = _read_stored(folder, str(config.get("model_type")), split_rule, recent)
        records = _added_records(stored, folder, options)
        added = _add_tokens(stored, records, options)
        vocabulary = _assemble(folder, stored, options, records, config, generation, rows)
        vocabulary, differences = with_generation_settings(vocabulary, config, generation)
        encode = OriginalEncoder(stored, added, options)
    spellings = [record["content"] for record in added.values()]
    for key in ("bos_token", "eos_token"):
        spelled = spelling(options.get(key))
        if spelled and spelled not in spellings:
            differences.append(
                Difference(key, f"The tokenizer's {key} {spelled!r} is not in the vocabulary.")
            )
    if writes and vocabulary.add_eos:
        vocabulary = replace(vocabulary, add_eos=False)
        text = "The tokenizer puts an EOS after each text, as for training, and the file does not."
        differences.append(Difference("add_eos_token", text, tolerated=True))
    differences += _unnamed_tokens(vocabulary, writes=writes)
    differences += find_differences(stored, vocabulary, encode, spellings, chosen=split_rule is not None)
    return vocabulary, Original(differences, encode)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_stored(
    folder: Path, model_type: str, split_rule: str | None, recent: bool
) -> tuple[StoredTokenizer, dict[str, Any]]:
    options = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options |= _optional_json(folder / "special_tokens_map.json")
    stored = read_stored_tokenizer(folder, Context(options, model_type, split_rule, recent))
    stored.keep_line_breaks()
    if split_rule is not None and stored.model == BYTE_LEVEL:
        split_rules.split_rule(split_rule)
        stored.split_rule = split_rule
    return stored, options | {
        key: value for key, value in stored.defaults.items() if options.get(key) is None
    }


def _assemble(
    folder: Path,
    stored: StoredTokenizer,
    options: Mapping[str, Any],
    records: list[_Record],
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
    rows: int,
) -> Vocabulary:
    if stored.split_rule is None:
        raise UnsupportedError(
            f"{folder / 'tokenizer.json'} splits text by a rule that is not one of llama.cpp's",
            "To accept other tokens for some texts, name the nearest with --split-rule: "
            + ", ".join(rule.names[0] for rule in split_rules.RULES if not rule.recent),
        )
    ids = {token: index for index, token in stored.tokens.items()}
    if stored.model == WORDPIECE:
        _mark_word_starts(stored)
    count = max(rows, max(stored.tokens) + 1)
    require_few_tokens(count, folder)
    tokens = [stored.tokens.get(index, f"[PAD{index}]") for index in range(count)]
    refuse_duplicates(tokens)
    special = _special_ids(ids, count, options, config)

    add_bos, add_eos = stored.around or (_flag(folder, options, f"add_{end}_token") for end in ("bos", "eos"))
    for name, side in zip(("bos", "eos"), stored.around or (), strict=False):
        if len(side) > 1:
            raise UnsupportedError(
                f"{folder / 'tokenizer.json'} adds {len(side)} tokens as {name.upper()}",
                "A GGUF can add one.",
            )
        if side:
            special[name] = _named_id(side[0], name, ids, count, folder)
    if "eos" not in special and (stops := listed_ids(generation.get("eos_token_id"), count)):
        special["eos"] = stops[0]
    if stored.model == BYTE_LEVEL and "eos" in special:
        special.setdefault("bos", special["eos"])  # else llama.cpp takes token 11, whatever that is
    if stored.model == UNIGRAM:
        special["unknown"] = next(index for index, type in stored.types.items() if type == TokenType.UNKNOWN)
    if stored.model == WORDPIECE:  # llama.cpp puts its BOS before every text, and its separator after
        special["bos"] = special["bos"] if stored.around and add_bos else ids[spelling(options["cls_token"])]
        special["seperator"] = special["eos" if stored.around and add_eos else "seperator"]
        add_bos = True
        add_eos = False
    for name, index in special.items():
        if not 0 <= index < count:
            raise InputError(
                f"the tokenizer in {folder} gives its {name} token the id {index}, and has {count} tokens",
                "Correct that id in tokenizer.json.",
            )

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
        add_bos=bool(add_bos) or stored.model == GEMMA4,
        add_eos=bool(add_eos),
        add_space_prefix=stored.add_space_prefix,
        templates=_templates(folder, options),
        strips_after_special=ids.keys() >= {*PHI3_KEEP_SPACE, "</s>"}
        and any(record.get("rstrip") and record["content"].startswith("<|") for _, record in records),
        squeeze_spaces=stored.squeeze_spaces,
        charsmap=stored.charsmap,
        lowercase=stored.lowercase,
        strip_accents=stored.strip_accents,
        segments=int(config.get("type_vocab_size", 2 if stored.model == WORDPIECE else 0)),
    )


def _named_id(token: NamedToken, role: str, ids: Mapping[str, int], count: int, folder: Path) -> int:
    """The id of a token that the post-processor adds. transformers takes the stated id, so that one counts
    if the model has it. A retrained tokenizer may still state the id that the token had before."""
    if 0 <= token.id < count:
        return token.id
    if token.spelling not in ids:
        raise InputError(
            f"{folder / 'tokenizer.json'} adds {token.spelling!r} with the id {token.id} as {role.upper()}, "
            f"and its {count} tokens have neither",
            "Correct its post_processor, or set that to null if the model was trained without the token.",
        )
    log.warning(
        f"{folder / 'tokenizer.json'} adds {token.spelling!r} with the id {token.id}, which is outside the "
        f"vocabulary; that token's own id, {ids[token.spelling]}, is used"
    )
    return ids[token.spelling]


def _unnamed_tokens(vocabulary: Vocabulary, *, writes: bool) -> Iterator[Difference]:
    """The differences from a BOS or EOS that is needed and not named.

    llama.cpp then takes a fixed id, which may be any word's.
    """
    needed = {"bos": vocabulary.add_bos, "eos": vocabulary.add_eos or writes}
    for name, index in DEFAULT_IDS.get(vocabulary.model, {}).items():
        if not needed.get(name) or name in vocabulary.special_ids or index >= len(vocabulary.tokens):
            continue
        if vocabulary.types[index] != TokenType.CONTROL:
            text = (
                f"tokenizer_config.json names no {name}_token that is in the vocabulary, "
                f"and llama.cpp takes {vocabulary.tokens[index]!r} for it."
            )
            yield Difference(f"{name}_token", text)


def _flag(folder: Path, options: Mapping[str, Any], key: str) -> bool:
    value = options.get(key)
    if value not in (None, True, False):
        raise InputError(
            f"{folder / 'tokenizer_config.json'} has {key} = {value!r}, which is not true or false",
            "Correct it there.",
        )
    return bool(value)


def _added_records(stored: StoredTokenizer, folder: Path, options: Mapping[str, Any]) -> list[_Record]:
    records: list[_Record] = [
        (index, {"content": token}) for token, index in _optional_json(folder / "added_tokens.json").items()
    ]
    records += [(int(index), record) for index, record in (options.get("added_tokens_decoder") or {}).items()]
    return records + list(stored.added.items())


def _add_tokens(
    stored: StoredTokenizer, records: list[_Record], options: Mapping[str, Any]
) -> dict[int, Mapping[str, Any]]:
    """Lays the added tokens over the base vocabulary, and gives their records. One that any file calls
    special is a control."""
    named = [options.get(f"{name}_token") for name in (*SPECIAL_TOKENS.values(), "cls")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = options.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    special = set(map(spelling, named)) | {
        record["content"] for _, record in records if record.get("special")
    }
    added = {index: token for index, token in stored.tokens.items() if token in special}
    added |= {index: record["content"] for index, record in records}
    for index, token in added.items():
        is_control = token in special or bool(re.fullmatch(r"<[|｜].*[|｜]>", token))
        if stored.model == GEMMA4 and token in _GEMMA4_MARKERS:
            is_control = False
        is_new = stored.tokens.get(index) != token
        if SPACE in token and not is_control and stored.model not in (BYTE_LEVEL, WORDPIECE):
            # llama.cpp prints a user-defined token as it is spelled, so none may hold this mark.
            if not is_new and stored.scores[index] > NEVER_MERGED:
                continue
            token = token.replace(SPACE, " ")
        stored.tokens[index] = token
        if is_new or stored.types.get(index) not in (TokenType.UNKNOWN, TokenType.BYTE, TokenType.CONTROL):
            stored.types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    controls = {
        index: stored.tokens[index] for index, type in stored.types.items() if type == TokenType.CONTROL
    }
    return {index: {"content": token} for index, token in (controls | added).items()} | dict(records)


def _mark_word_starts(stored: StoredTokenizer) -> None:
    """WordPiece marks the pieces that continue a word, and GGUF those that start one."""
    continuations = {token[2:] for token in stored.tokens.values() if token.startswith("##")}
    for index, token in stored.tokens.items():
        if stored.types.get(index) == TokenType.USER_DEFINED and token in continuations:
            del stored.types[index]
        if index not in stored.types:
            stored.tokens[index] = token[2:] if token.startswith("##") and token[2:] else SPACE + token


def _special_ids(
    ids: Mapping[str, int], count: int, options: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, int]:
    special = {}
    for ours, theirs in SPECIAL_TOKENS.items():
        spelled = spelling(options.get(f"{theirs}_token"))
        if found := [ids[spelled]] if spelled in ids else listed_ids(config.get(f"{theirs}_token_id"), count):
            special[ours] = found[0]
    return special


def chat_templates(folder: Path) -> dict[str, str]:
    """A checkpoint's chat templates by name, without the rest of its tokenizer."""
    with _well_formed(folder):
        return _templates(folder, _optional_json(folder / "tokenizer_config.json"))


def _templates(folder: Path, options: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    path = folder / "chat_template.jinja"
    if path.exists():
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
    if not all(isinstance(text, str) for text in templates.values()):
        raise TypeError("a chat template is not a string")
    return {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items())}
