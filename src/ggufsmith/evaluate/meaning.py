"""What a reply says, apart from its reasoning and its layout: tool calls, a JSON value, or else its text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

Call = tuple[str, object]

_THINKING = re.compile(r".*(</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# gpt-oss, Mistral, Llama and DeepSeek put the name before the JSON of the arguments.
_NAME_BEFORE = re.compile(r"(?:to=functions\.|\[TOOL_CALLS\]|<function=|<.tool▁call▁begin.>)([\w.-]+)[^{}]*$")
# Qwen's and GLM's tags: a call, and each argument in it.
_TAGGED = {
    r"<function=([^>]+)>(.*?)</function>": r"<parameter=([^>]+)>(.*?)</parameter>",
    r"<tool_call>([\w.-]+)(.*?)</tool_call>": r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
}


def _parsed(value: object) -> object:
    """Arguments may be a string that holds their JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _json_calls(text: str) -> Iterator[Call]:
    end = 0
    for brace in re.finditer("{", text):
        start = brace.start()
        if start < end:
            continue
        try:
            found, stop = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        match found.get("function", found):
            case _ if named := _NAME_BEFORE.search(text, end, start):
                yield named[1], found
            case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
                yield name, _parsed(arguments)
        end = stop


def _tagged_calls(text: str) -> Iterator[Call]:
    for call, argument in _TAGGED.items():
        for name, body in re.findall(call, text, re.DOTALL):
            pairs = re.findall(argument, body, re.DOTALL)
            if pairs or not body.strip():
                yield name, {key: _parsed(value.strip()) for key, value in pairs}


@dataclass(frozen=True)
class JsonValue:
    """A JSON object or array in one fixed layout. It `is_fenced` if it came in a Markdown code block.

    A program that parses bare JSON fails on a fence, so the fence counts.
    """

    canonical: str
    is_fenced: bool


def _number(text: str) -> int | float:
    """1.0 and 1 are the same number."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _json_value(answer: str) -> JsonValue | None:
    fenced = _FENCED.fullmatch(answer)
    with suppress(ValueError, RecursionError):
        value = json.loads(fenced[1] if fenced else answer, parse_float=_number)
        if isinstance(value, dict | list):
            return JsonValue(json.dumps(value, sort_keys=True), bool(fenced))
    return None


def without_reasoning(reply: str) -> str:
    """A reply's answer: what follows any reasoning, without the spaces at its ends."""
    thought = _THINKING.match(reply)
    return (reply[thought.end() :] if thought else reply).strip()


def meaning(reply: str) -> str | JsonValue | list[Call]:
    """A value that is equal for two replies that say the same."""
    answer = without_reasoning(reply)
    return [*_tagged_calls(answer)] or [*_json_calls(answer)] or _json_value(answer) or answer
