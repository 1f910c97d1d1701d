"""When two replies count as the same: by their text or, if they call tools, by names and arguments."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

Call = tuple[str, object]

_THINKING = re.compile(r".*(</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)", re.DOTALL)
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


def meaning(reply: str) -> str | list[Call]:
    """Any reasoning before it is left out."""
    thought = _THINKING.match(reply)
    answer = reply[thought.end() :] if thought else reply
    return [*_tagged_calls(answer)] or [*_json_calls(answer)] or answer.strip()
