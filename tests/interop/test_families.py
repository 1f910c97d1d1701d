"""A family is supported when llama.cpp, transformers and our runtime agree on it, token by token."""

import numpy as np
import pytest
import torch
from support.checkpoints import MODELS, their_logits
from support.running import our_logits

import ggufsmith
from ggufsmith.formats.blocks import F16
from ggufsmith.formats.imatrix_file import read_imatrix
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer


def errors_by_token(llama, model, text, logits_of):
    tokens, expected = llama.log_probs(model, text)
    prefix = Tokenizer(open_tokenizer(model)).prefix
    tokens[:, : len(prefix)] = prefix
    found = logits_of(torch.from_numpy(tokens))[:, 64:-1].log_softmax(-1).numpy()
    return np.sqrt(((found - expected) ** 2).mean(-1)).ravel()


def assert_agree(errors, name, limit):
    """llama.cpp's half-precision attention can flip a close choice of expert, at a few tokens."""
    assert np.quantile(errors, 0.9 if name in ("mixtral", "granitemoe") else 1) < limit


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_matches_transformers_on_our_file(llama, checkpoint, gguf_of, text, name):
    errors = errors_by_token(
        llama, gguf_of(name), text, lambda tokens: their_logits(checkpoint(name), tokens)
    )
    assert_agree(errors, name, 0.005)


@pytest.mark.parametrize("name", MODELS)
def test_we_match_llama_cpp_on_a_file_that_it_rewrote(llama, gguf_of, text, out, name):
    llama.run("quantize", gguf_of(name), out, "F16")
    assert_agree(
        errors_by_token(llama, out, text, lambda tokens: our_logits(out, tokens, cache=F16)),
        name,
        0.005,
    )


@pytest.mark.parametrize("name", ["llama3", "granite"])
def test_perplexity_matches_llama_cpp(llama, gguf_of, text, name):
    tokens, log_probs = llama.log_probs(gguf_of(name), text, chunks=3)
    expected = np.exp(-np.take_along_axis(log_probs, tokens[:, 65:, None], 2).mean())
    assert ggufsmith.measure_perplexity(gguf_of(name), text, context=128, chunks=3).ppl == pytest.approx(
        expected, 5e-4
    )


@pytest.mark.parametrize(
    ("name", "form"), [("llama1", "gguf"), ("granitemoe", "gguf"), ("granitemoe", "dat")]
)
def test_our_imatrix_matches_llama_cpps(llama, gguf_of, text, tmp_path, name, form):
    theirs, ours = tmp_path / f"theirs.{form}", tmp_path / f"ours.{form}"
    llama.run(
        "imatrix",
        "-m",
        gguf_of(name),
        "-f",
        text,
        "-c",
        128,
        "--chunks",
        4,
        "--no-ppl",
        "--process-output",
        "--output-format",
        form,
        "-o",
        theirs,
    )
    ggufsmith.compute_imatrix(gguf_of(name), ours, texts=text, context=128, chunks=4, process_output=True)
    expected, found = read_imatrix(theirs).entries, read_imatrix(ours).entries
    assert found.keys() == expected.keys()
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
