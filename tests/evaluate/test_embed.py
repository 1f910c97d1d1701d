import json

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from emulator.drivers import emulate
from support.ggufs import rewrite
from support.texts import PROSE

import ggufsmith
from ggufsmith import InputError, OptionError, UnsupportedError, embed_texts
from ggufsmith.cli.commands import commands
from ggufsmith.formats.blocks import Q4_K
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.weights import dequant

TEXTS = ["the value of the first object is returned", "a b", "names refer to objects", "b a"]
POOLS = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}


def unit(rows):
    return np.array([row / np.linalg.norm(row) for row in rows])


@pytest.mark.parametrize(("name", "default"), [("bert", "mean"), ("llama3", "last")])
def test_each_pooling_matches_transformers(checkpoint, name, default):
    folder = checkpoint(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(text)]))[0][0].numpy() for text in TEXTS]
    for pooling, pool in POOLS.items():
        found = embed_texts(folder, TEXTS, pooling=pooling)
        np.testing.assert_allclose(found.embeddings, unit(map(pool, states)), atol=5e-4)
    raw = embed_texts(folder, TEXTS[0], normalize=False)
    assert (raw.pooling, raw.tokens) == (default, (len(states[0]),))
    np.testing.assert_allclose(raw.embeddings[0], POOLS[default](states[0]), atol=1e-2)


def test_an_encoder_matches_llama_cpp(llama, gguf_of):
    tokens, states = llama.states(gguf_of("nomic-bert"), TEXTS[0])
    found = embed_texts(gguf_of("nomic-bert"), TEXTS)
    assert found.tokens[0] == tokens.size
    np.testing.assert_allclose(found.embeddings[:1], unit([states.mean(0)]), atol=5e-4)


def test_quantize_reports_the_similarity_that_embed_does(gguf_of, tmp_path, out):
    (path := tmp_path / "t.txt").write_text("\n\n".join(TEXTS), newline="\r\n")
    arguments = [
        "quantize",
        gguf_of("bert"),
        "-o",
        out,
        "-t",
        "Q4_0",
        "--calibration",
        "none",
        "--text",
        path,
    ]
    report = CliRunner().invoke(commands, list(map(str, arguments))).stdout
    arguments = ["embed", out, "-f", path, "--reference", gguf_of("bert"), "--json"]
    found = json.loads(CliRunner().invoke(commands, list(map(str, arguments))).stdout)
    cosines = (np.array(found["embeddings"]) * embed_texts(gguf_of("bert"), TEXTS).embeddings).sum(1)
    alike = found["similarity"]
    assert [alike["mean"], alike["worst"]] == pytest.approx([cosines.mean(), cosines.min()])
    assert alike["worst"] < 0.9999
    assert f"{alike['mean']:.6f} (worst {alike['worst']:.6f}, text {cosines.argmin() + 1})" in report
    assert "4 texts of t.txt" in report


def test_the_command_prints_a_line_for_each_text(gguf_of, tmp_path):
    (path := tmp_path / "t.jsonl").write_text(json.dumps({"text": "two\nlines"}))
    done = CliRunner().invoke(commands, ["embed", str(gguf_of("bert")), "-p", "a b", "-f", str(path)])
    expected = embed_texts(gguf_of("bert"), ["a b", "two\nlines"]).embeddings
    np.testing.assert_allclose(np.loadtxt(done.stdout.splitlines()), expected, 1e-6)


def test_a_long_text_is_refused_or_cut(gguf_of):
    with pytest.raises(InputError, match=r"text 2 has \d+ tokens, but the model takes"):
        embed_texts(gguf_of("bert"), ["a", PROSE[:20_000]])
    cut, short = embed_texts(gguf_of("bert"), ["a b c d e", "a b"], context=4).embeddings
    np.testing.assert_array_equal(cut, short)


def test_refusals(gguf_of, tmp_path):
    (empty := tmp_path / "empty.txt").write_text("\n \n")
    odd = rewrite(gguf_of("bert"), tmp_path / "r.gguf", lambda keys, _: keys.put("bert.pooling_type", 5))
    for model, options, error, message in (
        (gguf_of("bert"), {}, OptionError, "no text"),
        (gguf_of("bert"), {"file": empty}, InputError, "no text"),
        (gguf_of("bert"), {"texts": "\udcff"}, InputError, "not UTF-8"),
        (gguf_of("bert"), {"texts": "a", "pooling": "max"}, OptionError, "pooling cannot be"),
        (gguf_of("bert"), {"texts": "a", "reference": gguf_of("llama")}, InputError, "another vocabulary"),
        (gguf_of("llama"), {"texts": ""}, InputError, "text 1 has no tokens"),
        (odd, {"texts": "a"}, UnsupportedError, "pooling_type is 5"),
    ):
        with pytest.raises(error, match=message):
            embed_texts(model, **options)


@pytest.mark.full
@pytest.mark.emulated
@pytest.mark.parametrize("kind", ["cuda", "metal"])
def test_embeddings_and_base_files_on_a_gpu(gguf_of, text, out, monkeypatch, kind):
    monkeypatch.setattr(selections, "brief", lambda: [dequant(Q4_K, 2, 256)])
    device, model = emulate(monkeypatch, kind).name, gguf_of("odd")
    ours, expected = (embed_texts(model, TEXTS, pooling="mean", device=d) for d in (device, "cpu"))
    assert ours.device == device
    np.testing.assert_allclose(ours.embeddings, expected.embeddings, atol=2e-3)
    options = {"kl_divergence_base": out, "device": device}
    written = ggufsmith.measure_perplexity(model, text, context=24, chunks=2, reference=model, **options)
    read = ggufsmith.measure_perplexity(model, kl_divergence=True, **options)
    assert (read.ppl, read.same_top) == (written.ppl, 1)
    assert read.kld < 1e-4
