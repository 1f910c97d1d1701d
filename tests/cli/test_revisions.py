"""--revision reaches the Hub model of every command that takes it, whether that is MODEL or the reference."""

import os

import pytest
from support.hub import serve
from support.running import run

from ggufsmith.cli.commands import commands

ON_THE_HUB = {
    "quantize": "org/tiny",
    "convert": "org/tiny",
    "imatrix": "org/tiny -o i.gguf",
    "generate": "org/tiny -p names",
    "inspect": "org/tiny",
    "tokenize": "org/tiny -f {text}",
    "perplexity": "{model} -f {text} --reference org/tiny",
    "evaluate": "{model} -f {text} --reference org/tiny",
    "embed": "{model} -p names --reference org/tiny",
    "rerank": "{model} -q names -p objects --reference org/tiny",
    "passkey": "{model} --reference org/tiny",
    "verify": "{model} --reference org/tiny",
    "compare": "org/tiny --reference {model}",
}


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[] if name == "perplexity" else [pytest.mark.full])
        for name, command in commands.commands.items()
        if any(option.name == "revision" for option in command.params)
    ],
)
def test_a_revision_that_the_hub_lacks_is_an_error(checkpoint, gguf_of, text, tmp_path, command):
    words = [word.format(model=gguf_of("llama"), text=text) for word in ON_THE_HUB[command].split()]
    with serve(checkpoint("llama")) as (address, _):
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        done = run(command, *words, "--revision", "no-such-revision", env=os.environ | hub, cwd=tmp_path)
    assert done.returncode == 1
    assert "has no revision no-such-revision" in done.stderr
