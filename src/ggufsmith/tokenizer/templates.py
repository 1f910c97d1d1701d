"""Chat templates, compiled in Jinja's sandbox with what transformers gives them.

Run as a program, this module is the child process of renderer.py. It imports little, so as to start quickly.
"""

import json
import sys
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggufsmith.base.child_process import Parent
from ggufsmith.base.system import host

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
def compile_template(template: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(template, {"raise_exception": _refuse, "strftime_now": _TODAY.strftime})


def _render(template: str, variables: dict[str, Any] | None, most: int) -> str:
    """The rendered text, of at most `most` characters. Without variables, the template is only compiled."""
    compiled = compile_template(template)
    text = "" if variables is None else compiled.render(variables)
    if len(text) > most:
        raise TemplateError(f"it writes {len(text):,} characters, and the limit is {most:,}")
    text.encode()  # refuses half of a surrogate pair
    return text


def _answer(request: list[Any], memory: int) -> dict[str, str]:
    seconds, template, variables, most = request
    try:
        with host.time_limit(seconds):
            return {"text": _render(template, variables, most)}
    except MemoryError:
        return {"error": f"it needs more than {memory >> 20} MiB"}
    except Exception as error:  # a template is a program, and can fail in any way
        where = f"at line {error.lineno}, " if isinstance(error, TemplateSyntaxError) else ""
        return {"error": where + (str(error)[:1000] or type(error).__name__)}


def main() -> None:
    memory = int(sys.argv[1])
    host.limit_memory(memory)
    Parent().serve(partial(_answer, memory=memory))


if __name__ == "__main__":
    main()
