"""Renders chat templates in a child process. Jinja's sandbox bounds neither time nor memory."""

import atexit
import os
import sys
import time
from collections.abc import Mapping
from threading import Lock
from typing import Any

from ggufsmith.base.child_process import Child, ChildMemoryError, ChildStoppedError
from ggufsmith.base.errors import InputError

MOST_SECONDS = 5.0  # for one chat
MOST_MEMORY = 1 << 29
MOST_ADDED = 1 << 20  # characters, beyond four times those of the template and the chat

_children: dict[int, Child] = {}  # by the parent's process id, since a fork must not share a child
_lock = Lock()


def _child() -> Child:
    if os.getpid() not in _children:
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        child = Child(
            "ggufsmith.tokenizer.templates",
            str(MOST_MEMORY),
            env=env,
            own_session=True,
            most_memory=MOST_MEMORY,
        )
        _children[os.getpid()] = child
    return _children[os.getpid()]


@atexit.register
def _close_child() -> None:
    if child := _children.pop(os.getpid(), None):
        child.close()


def _run(template: str, variables: Mapping[str, Any] | None) -> dict[str, str]:
    """The child's reply, which has a "text" or an "error"."""
    most_characters = MOST_ADDED + 4 * (len(template) + len(str(variables)))
    with _lock:
        start = time.monotonic()
        try:
            return dict(_child().ask([MOST_SECONDS, template, variables, most_characters]))
        except ChildMemoryError:
            return {"error": f"it needs more than {MOST_MEMORY >> 20} MiB"}
        except ChildStoppedError:
            is_late = time.monotonic() - start > 0.9 * MOST_SECONDS  # two clocks never quite agree
            return {
                "error": f"it runs for more than {MOST_SECONDS:g} s" if is_late else "its process stopped"
            }


def check_template(template: str) -> None:
    """Refuses invalid Jinja. Compiling evaluates constant expressions, so it has the limits of rendering."""
    if error := _run(template, None).get("error"):
        raise InputError(f"the chat template is not valid Jinja: {error}", "Correct the template.")


def render_template(template: str, variables: Mapping[str, Any]) -> str:
    reply = _run(template, variables)
    if "error" in reply:
        raise InputError(f"the model's chat template failed: {reply['error']}", "Give plain text instead.")
    return reply["text"]
