"""Chats, rendered by a model's own template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggufsmith.base.errors import InputError
from ggufsmith.tokenizer.encoder import Tokenizer

# Some templates print the date, and no output may depend on the clock.
_TODAY = datetime(2025, 1, 1)


class _Generation(Extension):
    """transformers' `{% generation %}` marks the replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(4)
def _compile(template: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(template, {"raise_exception": _refuse, "strftime_now": _TODAY.strftime})


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], *, prompt_reply: bool
) -> list[int]:
    vocabulary = tokenizer.vocabulary
    if "default" not in vocabulary.templates:
        raise InputError("the model has no chat template", "Give plain text instead of messages.")
    ids = vocabulary.special_ids
    names = {f"{name}_token": vocabulary.tokens[ids[name]] for name in ("bos", "eos") if name in ids}
    try:
        template = _compile(vocabulary.templates["default"])
        text = template.render(messages=messages, add_generation_prompt=prompt_reply, **names)
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(f"the model's chat template failed: {error}", "Give plain text instead.") from error
    return tokenizer.encode(text, parse_control=True)
