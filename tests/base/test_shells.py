import shlex

import mslex
import pytest

from ggufsmith.base.system import host
from ggufsmith.base.system.shells import command_line

WORDS = ["llama-server", "-m", "C:\\my models\\it's $5 & 100%PATH%.gguf", "-ts", "1,2", "-ot", "(a|b)=CPU"]


@pytest.fixture
def shell(monkeypatch):
    return lambda name: monkeypatch.setattr(host, "shell_name", lambda: name)


def test_a_posix_shell(shell):
    shell("bash")
    assert shlex.split(command_line(WORDS, {"A": "B"})) == ["env", "A=B", *WORDS]


def test_cmd(shell):
    shell("cmd")
    setting, command = command_line(WORDS, {"A": "B"}).split(" && ", 1)
    assert (setting, mslex.split(command)) == ('set "A=B"', WORDS)


def test_powershell(shell):
    shell("pwsh")
    assert command_line([*WORDS, "-a.b", "it\u2019s"], {"A": "B"}) == (
        "$env:A='B'; llama-server -m 'C:\\my models\\it''s $5 & 100%PATH%.gguf' -ts '1,2' -ot '(a|b)=CPU' "
        "'-a.b' 'it\u2019\u2019s'"
    )
