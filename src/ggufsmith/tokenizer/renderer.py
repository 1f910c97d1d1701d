"""Renders chat templates in a child process. Jinja's sandbox bounds neither time nor memory."""

import atexit
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from ggufsmith.base.errors import InputError

MOST_SECONDS = 5.0  # of processor time, for one chat
MOST_MEMORY = 1 << 29
MOST_ADDED = 1 << 20  # characters, beyond four times those of the template and the chat

_children: dict[int, subprocess.Popen[str]] = {}  # by their parents, since a fork must not share one
_turn = Lock()


def _child() -> subprocess.Popen[str]:
    if os.getpid() not in _children:
        _children[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("templates.py"), str(MOST_MEMORY)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the parent, whose exit ends its input
        )
    return _children[os.getpid()]


@atexit.register
def _dismiss() -> None:
    if child := _children.pop(os.getpid(), None):
        child.kill()
        child.communicate()


def _ask(request: str) -> dict[str, str]:
    child, line = _child(), ""
    assert child.stdin and child.stdout
    try:
        with suppress(BrokenPipeError):
            print(request, file=child.stdin, flush=True)
            line = child.stdout.readline()
    finally:
        if not line:  # else an interrupted request's reply would answer the next
            _dismiss()
    if line:
        return dict(json.loads(line))
    is_late = child.returncode == -signal.SIGPROF
    return {"error": f"it runs for more than {MOST_SECONDS:g} s" if is_late else "its process stopped"}


def _plain(value: object) -> object:
    """What JSON has in place of a value that it cannot hold, such as the bytes in a table's message."""
    return dict(value) if isinstance(value, Mapping) else str(value)


def _run(template: str, variables: Mapping[str, Any] | None) -> dict[str, str]:
    most = MOST_ADDED + 4 * (len(template) + len(str(variables)))
    with _turn:
        return _ask(json.dumps([MOST_SECONDS, template, variables, most], default=_plain))


def check_template(template: str) -> None:
    """Compiling works out constant expressions, so it needs the same limits."""
    if error := _run(template, None).get("error"):
        raise InputError(f"the chat template is not valid Jinja: {error}", "Correct the template.")


def render_template(template: str, variables: Mapping[str, Any]) -> str:
    if "error" in (reply := _run(template, variables)):
        raise InputError(f"the model's chat template failed: {reply['error']}", "Give plain text instead.")
    return reply["text"]
