"""Commands as text, quoted for the shell that they will be pasted into."""

import re
import shlex
from collections.abc import Mapping, Sequence

from ggufsmith.base.system import host

_PLAIN_IN_POWERSHELL = re.compile(r"[\w./\\:=+][\w./\\:=+-]*|--?[\w-]+")
_SINGLE_QUOTES = re.compile("['\u2018-\u201b]")  # PowerShell takes the typographic ones for quotes too
_LONGEST_PATH = 259


def _for_powershell(word: str) -> str:
    if _PLAIN_IN_POWERSHELL.fullmatch(word):
        return word
    return "'" + _SINGLE_QUOTES.sub(r"\g<0>\g<0>", word) + "'"


def _short_form(word: str) -> str:
    """A path keeps its extended form only if another program needs that to open it."""
    return word if len(word) > _LONGEST_PATH else host.readable(word)


def command_line(words: Sequence[str], variables: Mapping[str, str] | None = None) -> str:
    """A command for the user's shell, with environment `variables` whose values need no quotes."""
    words = [*map(_short_form, words)]
    settings = (variables or {}).items()
    shell = host.shell_name()
    if shell == "cmd":
        import mslex

        return "".join(f'set "{name}={value}" && ' for name, value in settings) + mslex.join(words)
    if shell in ("powershell", "pwsh"):
        prefix = "".join(f"$env:{name}='{value}'; " for name, value in settings)
        return prefix + " ".join(map(_for_powershell, words))
    assignments = [f"{name}={value}" for name, value in settings]
    return shlex.join(["env", *assignments, *words] if assignments else words)
