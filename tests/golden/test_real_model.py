"""The bare command on a real model, beside llama-quantize with an imatrix, in the newest llama.cpp."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from support.texts import PROSE

import ggufsmith

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERPLEXITY = Path(__file__).parents[2] / "benchmarks/llama_perplexity.py"


@pytest.mark.full
@pytest.mark.usefixtures("newest")
def test_the_bare_command_has_under_half_of_llama_quantizes_divergence(llama, public_data, tmp_path):
    wikipedia = (public_data / "wiki.test.raw").read_text(encoding="utf-8")
    texts = {"peer": wikipedia[600_000:], "wikipedia": wikipedia[:20_000], "technical": PROSE[:20_000]}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")

    original = ggufsmith.convert_model(MODEL, tmp_path).path
    imatrix = ggufsmith.compute_imatrix(
        original, tmp_path / "i.gguf", texts=tmp_path / "peer", chunks=32
    ).path
    theirs = tmp_path / "theirs.gguf"
    llama.run("quantize", "--imatrix", imatrix, original, theirs, "Q4_K_M")
    ours = ggufsmith.quantize_model(MODEL, tmp_path, validate=False).path
    assert ours.stat().st_size <= theirs.stat().st_size

    def divergence(file, text):
        options = ["-m", file, "-f", tmp_path / text, "--chunks", 4, "-t", 1]
        options += ["--reference", original, "--keep", tmp_path / f"{text}.reference"]
        return json.loads(subprocess.check_output([sys.executable, PERPLEXITY, *map(str, options)]))["kld"]

    ratios = [divergence(ours, text) / divergence(theirs, text) for text in ("wikipedia", "technical")]
    assert statistics.geometric_mean(ratios) < 0.5, ratios
