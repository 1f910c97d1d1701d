"""What a user is told when the Hub does not give a model."""

import os
import re
import socket
import subprocess
import sys

import pytest
from support.hub import serve
from support.running import run

from ggufsmith.formats.gguf_reader import read_gguf


@pytest.fixture
def refusal(tmp_path, out):
    """In a process of its own, since the library takes its address when it is imported."""

    def convert(address, model="org/tiny", revision="main", offline=0):
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": str(offline)}
        done = run("convert", model, "-o", out, "--revision", revision, env=os.environ | hub)
        assert (done.returncode, list(out.parent.iterdir())) == (1, [])
        return done.stderr.splitlines()[-2:]

    return convert


@pytest.mark.parametrize(
    ("hub", "asked", "cause", "advice"),
    [
        (
            {"gated": True},
            {},
            "org/tiny is a gated model",
            "huggingface.co/org/tiny, then run `hf auth login`",
        ),
        ({}, {"model": "org/typo"}, "org/typo is not a file, a folder or a model", "Check the spelling"),
        ({}, {"revision": "no-such-revision"}, "has no revision no-such-revision", "--revision"),
        ({"status": 403}, {}, "HTTP status 403", "hf auth login"),
        ({"status": 502}, {}, "HTTP status 502", "Try again later"),
        ({}, {"offline": 1}, "HF_HUB_OFFLINE is set", "Unset"),
    ],
)
def test_the_cause_and_the_next_step_are_named(checkpoint, refusal, hub, asked, cause, advice):
    with serve(checkpoint("llama"), **hub) as (address, _):
        message, hint = refusal(address, **asked)
    assert cause in message
    assert advice in hint


def test_no_network_is_named(refusal):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Check the network" in refusal(f"http://127.0.0.1:{deaf.getsockname()[1]}")[1]


@pytest.mark.full
def test_a_cache_with_some_of_a_models_files_never_gives_another_file(editable, tmp_path, out):
    (folder := editable("bert")).joinpath("1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    as_transformers = (
        "from transformers import AutoModel, AutoTokenizer\n"
        "AutoModel.from_pretrained('org/tiny'), AutoTokenizer.from_pretrained('org/tiny')"
    )
    with serve(folder) as (address, _):
        online = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        offline = online | {"HF_HUB_OFFLINE": "1"}
        subprocess.run([sys.executable, "-c", as_transformers], env=online, check=True)
        refused = run("convert", "org/tiny", "-o", out, env=offline)
        assert (refused.returncode, out.exists()) == (1, False)
        assert re.search("only some of the files|the cache lacks it", refused.stderr)
        assert run("convert", "org/tiny", "-o", out, env=online).returncode == 0
    expected, metadata = out.read_bytes(), read_gguf(out).metadata
    assert (metadata["bert.pooling_type"].data, metadata["general.license"].data) == (2, "mit")
    assert run("convert", "org/tiny", "-o", out, "--force", env=offline).returncode == 0
    assert out.read_bytes() == expected
