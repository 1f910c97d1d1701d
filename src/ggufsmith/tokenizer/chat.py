"""Chats, rendered by a model's own template."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.tokenizer.encoder import Tokenizer


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], *, prompt_reply: bool
) -> list[int]:
    from ggufsmith.tokenizer.templates import compile_template  # Jinja is slow to import

    vocabulary = tokenizer.vocabulary
    if "default" not in vocabulary.templates:
        raise InputError("the model has no chat template", "Give plain text instead of messages.")
    ids = vocabulary.special_ids
    names = {f"{name}_token": vocabulary.tokens[ids[name]] for name in ("bos", "eos") if name in ids}
    try:
        template = compile_template(vocabulary.templates["default"])
        text = template.render(messages=messages, add_generation_prompt=prompt_reply, **names)
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(f"the model's chat template failed: {error}", "Give plain text instead.") from error
    return tokenizer.encode(text, parse_control=True)
