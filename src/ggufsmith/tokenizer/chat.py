"""Chats, rendered by a model's own template."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.renderer import render_template


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], *, prompt_reply: bool
) -> list[int]:
    vocabulary = tokenizer.vocabulary
    if "default" not in vocabulary.templates:
        raise InputError("the model has no chat template", "Give plain text instead of messages.")
    ids = vocabulary.special_ids
    names = {f"{name}_token": vocabulary.tokens[ids[name]] for name in ("bos", "eos") if name in ids}
    variables = {"messages": list(messages), "add_generation_prompt": prompt_reply, **names}
    return tokenizer.encode(render_template(vocabulary.templates["default"], variables), parse_control=True)
