"""Our figures and files beside those of llama.cpp's other programs."""

import numpy as np
import pytest
from support.texts import PROSE

import ggufsmith
from ggufsmith.formats.imatrix import read_imatrix


@pytest.mark.parametrize("name", ["llama3", "granite"])
def test_perplexity_matches_llama_cpp(llama, gguf_of, text, name):
    tokens, log_probs = llama.log_probs(gguf_of(name), text, chunks=3)
    expected = np.exp(-np.take_along_axis(log_probs, tokens[:, 65:, None], 2).mean())
    assert ggufsmith.measure_perplexity(gguf_of(name), text, context=128, chunks=3).ppl == pytest.approx(
        expected, 5e-4
    )


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("llama1", "gguf"),
        ("granitemoe", "gguf"),
        ("granitemoe", "dat"),
        ("deepseek3", "gguf"),
        ("qwen35moe", "gguf"),
    ],
)
def test_our_imatrix_matches_llama_cpps(llama, gguf_of, tmp_path, name, form):
    theirs = tmp_path / f"theirs.{form}"
    ours = tmp_path / f"ours.{form}"
    text = tmp_path / "t"
    text.write_text(PROSE[:1500], encoding="utf-8")
    llama.run(
        "imatrix",
        "-m",
        gguf_of(name),
        "-f",
        text,
        "-c",
        128,
        "--no-ppl",
        "--process-output",
        "--output-format",
        form,
        "-o",
        theirs,
    )
    ggufsmith.compute_imatrix(gguf_of(name), ours, texts=text, context=128, process_output=True)
    expected = read_imatrix(theirs).entries
    found = read_imatrix(ours).entries
    assert {key for key in found if "gate_up" not in key} == expected.keys()
    for key, entry in expected.items():
        np.testing.assert_allclose(found[key].counts, entry.counts, atol=2)
        assert np.linalg.norm(found[key].means() - entry.means()) < 0.01 * np.linalg.norm(entry.means()), key
    assert (
        "entries"
        in llama.run("quantize", "--imatrix", ours, gguf_of(name), tmp_path / "q.gguf", "Q4_K_M").stdout
    )


def test_any_shard_of_llama_gguf_split_opens_the_model(llama, gguf_of, tmp_path, out):
    llama.run("gguf-split", "--split-max-tensors", 8, gguf_of("llama"), tmp_path / "m")
    first, second, third = sorted(tmp_path.glob("m-*"))
    assert ggufsmith.convert_model(second, out.parent).path.read_bytes() == gguf_of("llama").read_bytes()
    assert (out.parent / "m-F32.gguf").exists()
    third.write_bytes(second.read_bytes())
    with pytest.raises(ggufsmith.InputError, match=r"00003-of-00003\.gguf does not belong"):
        ggufsmith.inspect_model(first)
    third.unlink()
    with pytest.raises(ggufsmith.InputError, match=r"00003-of-00003\.gguf is missing"):
        ggufsmith.inspect_model(first)
