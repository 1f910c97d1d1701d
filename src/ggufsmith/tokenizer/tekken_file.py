"""Mistral's tekken.json: a fixed number of control tokens, and then tiktoken's ranks."""

import base64
from pathlib import Path

from gguf import TokenType

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.inputs import read_json
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.stored import Context, StoredTokenizer
from ggufsmith.tokenizer.tiktoken_file import from_ranks
from ggufsmith.tokenizer.vocabulary import in_byte_alphabet, require_few_tokens

_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def read_tekken(path: Path, context: Context) -> StoredTokenizer:
    content = read_json(path)
    config = content["config"]
    if not content.get("special_tokens"):
        raise UnsupportedError(
            f"{path} is of an early kind, which does not list its control tokens",
            "Add a tokenizer.json: load the tokenizer with transformers, and save it to that folder.",
        )
    if not context.split_rule and (config["pattern"],) != split_rule("tekken").patterns:
        raise UnsupportedError(
            f"{path} splits text by a rule that is not llama.cpp's for it",
            "To accept other tokens for some texts, pass --split-rule tekken.",
        )
    first = config["default_num_special_tokens"]
    require_few_tokens(first, path)
    listed = {entry["rank"]: entry["token_str"] for entry in content["special_tokens"]}
    controls = [listed.get(index, f"<SPECIAL_{index}>") for index in range(first)]
    used = content["vocab"][: config["default_vocab_size"] - first]
    tokens = (in_byte_alphabet(base64.b64decode(entry["token_bytes"], validate=True)) for entry in used)
    stored = from_ranks(
        {token: index for index, token in enumerate(tokens, first)}, context.split_rule or "tekken"
    )
    stored.tokens |= enumerate(controls)
    stored.defaults = {**_NAMED, "add_bos_token": True}
    stored.types = dict.fromkeys(range(first), TokenType.CONTROL)
    return stored
