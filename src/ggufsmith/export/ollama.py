"""An Ollama Modelfile for a GGUF."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from ggufsmith.base.errors import GgufsmithError, InputError, OptionError
from ggufsmith.base.progress import log
from ggufsmith.formats.metadata import Metadata
from ggufsmith.tokenizer.chat import Chat, render_chat
from ggufsmith.tokenizer.encoder import Tokenizer

# The text of a chat between a message of one role and one of the next. "" is its start or its end.
Joints = dict[tuple[str, str], str]

_SYSTEM = "system"
_USER = "user"
_ASSISTANT = "assistant"
_PARAMETERS = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repeat_penalty", float),
    "penalty_last_n": ("repeat_last_n", int),
}
_PLACEHOLDER = "Zq{}qZ"


def _quotable(text: str) -> bool:
    """A Modelfile has no escapes: a quote can end a value, and what is not printable is dropped."""
    return text.isprintable() and '"' not in text


def require_plain_system(text: str) -> None:
    """Refuses a system prompt that could end its value, or that Ollama would change."""
    if '"""' in text or not re.sub("[\n\t]", "", text).isprintable():
        raise OptionError(
            "--system has triple quotes or control characters, which no Modelfile can hold", "Remove them."
        )


def require_plain_name(path: Path) -> None:
    if not _quotable(path.name):
        raise OptionError(f"a Modelfile cannot name the file {path.name!r}", "Choose a plainer name.")


def _literal(text: str) -> str:
    """A text as Go template source. What could end the value or start an action becomes a string constant."""

    def spelled(character: str) -> str:
        if character == "\n" or (character != "{" and _quotable(character)):
            return character
        return '{{ "' + "".join(f"\\x{byte:02x}" for byte in character.encode(errors="replace")) + '" }}'

    return "".join(map(spelled, text))


def _joints_in(tokenizer: Tokenizer, *roles: str) -> list[tuple[tuple[str, str], str]]:
    contents = [_PLACEHOLDER.format(index) for index in range(len(roles))]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    text = render_chat(tokenizer.vocabulary, Chat(messages), prompt_reply=True)
    for token in tokenizer.prefix:  # Ollama adds it
        text = text.removeprefix(tokenizer.vocabulary.tokens[token])
    parts = re.split(f"({_PLACEHOLDER.format('[0-9]')})", text)
    if parts[1::2] != contents:
        raise InputError("the chat template does not print each message once, in order")
    return list(zip(pairwise(["", *roles, ""]), parts[::2], strict=True))


def _joints(tokenizer: Tokenizer) -> Joints:
    """Ollama's templates are Go's, not Jinja. So one is built from what the model's own prints."""
    turns = [(_USER, _ASSISTANT) * count + (_USER,) for count in range(3)]
    seen = [joint for roles in turns for joint in _joints_in(tokenizer, *roles)]
    try:
        seen += [joint for roles in turns for joint in _joints_in(tokenizer, _SYSTEM, *roles)]
    except InputError:  # it has no place for a system message, which then leads the user's first
        seen += [(("", _SYSTEM), dict(seen)["", _USER]), ((_SYSTEM, _USER), "\n\n")]
    joints = dict(seen)
    if len(set(seen)) > len(joints):
        raise InputError("the chat template prints a turn differently as the chat goes on")
    return joints


def _template(joints: Joints) -> str:
    def between(first: str, second: str) -> str:
        return _literal(joints[first, second])

    return (
        '{{ $last := "start" }}{{ range .Messages }}'
        f'{{{{ if eq .Role "assistant" }}}}{between(_USER, _ASSISTANT)}'
        f'{{{{ else if eq $last "start" }}}}'
        f'{{{{ if eq .Role "system" }}}}{between("", _SYSTEM)}{{{{ else }}}}{between("", _USER)}{{{{ end }}}}'
        f'{{{{ else if eq $last "system" }}}}{between(_SYSTEM, _USER)}'
        f"{{{{ else }}}}{between(_ASSISTANT, _USER)}"
        "{{ end }}{{ .Content }}{{ $last = .Role }}{{ end }}"
        f'{{{{ if ne $last "assistant" }}}}{between(_USER, "")}{{{{ end }}}}'
    )


def _chat_lines(metadata: Metadata) -> Iterator[str]:
    """Ollama takes the file's own template in place of ours where that one has tools, but not in gpt-oss."""
    if metadata.architecture == "gpt-oss":
        raise InputError("with one, Ollama gives gpt-oss no tools")
    if "strftime_now" in metadata.read("tokenizer.chat_template", str):
        raise InputError("the chat template prints the date")
    tokenizer = Tokenizer(metadata)
    joints = _joints(tokenizer)
    tokens = tokenizer.vocabulary.tokens
    yield f'TEMPLATE """{_template(joints)}"""'
    for token in sorted(tokenizer.ending_ids):
        ends_a_turn = token in tokenizer.stop_ids or tokens[token] in joints[_ASSISTANT, _USER]
        if ends_a_turn and tokens[token] and _quotable(tokens[token]):
            yield f'PARAMETER stop "{tokens[token]}"'


def modelfile_text(
    metadata: Metadata, files: Sequence[Path], projector: str | None = None, system: str | None = None
) -> str:
    """The Modelfile for a model in those files, which lie beside it."""
    lines = [f'FROM "./{name}"' for name in (*(file.name for file in files), projector) if name]
    if files[1:]:
        log.warning("Ollama 0.24 cannot run a model in shards; `ggufsmith merge --modelfile` joins them")
    if metadata.find("tokenizer.chat_template", str):
        try:
            lines += _chat_lines(metadata)
        except GgufsmithError as error:
            log.warning(
                f"the Modelfile has no TEMPLATE, since {error.message}; "
                "Ollama takes the file's own from 0.30 on"
            )
    if system is not None:
        require_plain_system(system)
        lines.append(f'SYSTEM """{system}"""')
    for key, (name, kind) in _PARAMETERS.items():
        value = metadata.get(f"general.sampling.{key}")
        if value and isinstance(value.data, int | float) and np.isfinite(value.data):
            lines.append(f"PARAMETER {name} {int(value.data) if kind is int else format(value.data, '.6g')}")
    keys = (f"general.license{part}" for part in ("", ".name", ".link"))
    stated = [str(metadata[key].data) for key in keys if key in metadata]
    if terms := [text for text in stated if _quotable(text)]:
        lines.append(f'LICENSE "{", ".join(terms)}"')
    return "\n".join(lines) + "\n"
