"""The real 135M, by the Windows wheel under Wine and by Linux.

This runs on Linux, and needs what `install` sets up, so its name keeps pytest from finding it by itself.
"""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest
from docs.test_docs import README, examples, rows
from support.running import run

from ggufsmith.kernels.codec import instruction_sets

WINE = Path(__file__).with_name("wine")
COMMAND = Path(__file__).parents[2] / ".tools/windows/venv/Scripts/ggufsmith.exe"
[README_ARGUMENTS] = examples(README)
MODEL = README_ARGUMENTS[1]


def on_windows(*arguments, cwd, **variables):
    """Runs the installed command. It keeps its downloads and its cache in Windows' usual folders."""
    env = {name: value for name, value in os.environ.items() if name not in ("GGUFSMITH_CACHE", "HF_HOME")}
    env |= {"WINE_PROGRAM": str(COMMAND), **variables}
    done = subprocess.run([WINE, *arguments], cwd=cwd, env=env, capture_output=True, check=False)
    output = done.stdout.decode("cp1252").replace("\r\n", "\n")
    assert done.returncode == 0, output
    return output


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_readmes_command(tmp_path):
    on_windows("cache", "clear", cwd=tmp_path)
    output = on_windows(*README_ARGUMENTS, cwd=tmp_path)
    assert "warning" not in output.lower()
    printed = rows(output)
    assert float(printed["KL divergence"].partition(" ±")[0]) < 0.02
    checked = run("verify", tmp_path / printed["file"], "--reference", MODEL)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("isa", instruction_sets())
def test_given_types_have_linuxs_bytes(tmp_path, isa):
    """The fastest instruction set takes the whole calibration text, and the others one chunk."""
    chunks = [] if isa == instruction_sets()[-1] else ["--chunks", "1"]
    command = "quantize", MODEL, "-t", "Q4_K_M", *chunks, "--no-validate", "-o"
    done = run(*command, "linux.gguf", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    on_windows(*command, "windows.gguf", cwd=tmp_path, GGUFSMITH_ISA=isa, GGUFSMITH_CACHE="cache")
    assert digest(tmp_path / "windows.gguf") == digest(tmp_path / "linux.gguf")
