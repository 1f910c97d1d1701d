"""Chats, rendered by a model's own template."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.renderer import render_template
from ggufsmith.tokenizer.vocabulary import Vocabulary


def render_chat(vocabulary: Vocabulary, messages: Sequence[Mapping[str, Any]], *, prompt_reply: bool) -> str:
    if "default" not in vocabulary.templates:
        raise InputError("the model has no chat template", "Give plain text instead of messages.")
    ends = {"bos", "eos"} & vocabulary.special_ids.keys()
    names = {f"{end}_token": vocabulary.tokens[vocabulary.special_id(end)] for end in ends}
    variables = {"messages": list(messages), "add_generation_prompt": prompt_reply, **names}
    return render_template(vocabulary.templates["default"], variables)


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], *, prompt_reply: bool
) -> list[int]:
    text = render_chat(tokenizer.vocabulary, messages, prompt_reply=prompt_reply)
    return tokenizer.encode(text, parse_control=True)
