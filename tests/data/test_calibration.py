"""Which chunks calibration takes, and what is left for validation."""

import gzip
import json
import sys

import numpy as np
import pytest
import transformers
from support.chats import chat, json_lines
from support.running import COMMAND, peak_memory
from support.texts import PROSE

from ggufsmith import InputError, OptionError, compute_imatrix, quantize_model
from ggufsmith.data.calibration import read_calibration
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.passages import spread_passages
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.pipeline.opening import open_model

RUSSIAN = "Русская литература девятнадцатого века известна во всём мире. "
CHATS = [chat(f"Question {n}?", PROSE[200 * n :][:200]) for n in range(60)]


@pytest.fixture(scope="module")
def encoder(gguf_of):
    return TextEncoder.of(open_model(gguf_of("llama")))


@pytest.fixture(scope="module")
def decode(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("llama")).decode


@pytest.mark.parametrize("lines", [2_000, 200_000], ids=["read whole", "thinned"])
def test_chunks_are_spread_over_a_text_by_the_seed(encoder, decode, tmp_path, lines):
    (path := tmp_path / "t").write_text("".join(f"<{n * 8 // lines}> goes on and on\n" for n in range(lines)))
    first, again, other = (read_calibration(encoder, [path], 64, 16, seed) for seed in (0, 0, 1))
    assert first.chunks == again.chunks != other.chunks
    for found in (first, other):
        assert all(f"<{eighth}>" in "".join(map(decode, found.chunks)) for eighth in range(8))
    whole = read_calibration(encoder, [path], 64, None, 0).coverage
    assert (first.coverage.chunks, whole.chunks, first.coverage.estimated) == (
        16,
        whole.available,
        lines > 2000,
    )
    assert first.coverage.available == pytest.approx(whole.available, rel=0.02)


def test_a_folder_is_sampled_in_every_language(encoder, decode, tmp_path):
    (tmp_path / "english.txt").write_text(PROSE[:50_000], encoding="utf-8")
    (tmp_path / "russian.txt").write_text(RUSSIAN * 200, encoding="utf-8")
    texts = map(decode, read_calibration(encoder, [tmp_path], 64, 8, 0).chunks)
    assert 2 <= sum("века" in text or "мире" in text for text in texts) <= 6


def test_several_texts_take_turns_and_short_ones_are_pooled(encoder, decode, tmp_path):
    for name, count in {"a": 49, "b": 49, "x": 1, "y": 1}.items():
        (tmp_path / name).write_text(f"{name}<tool>" * count)
    chunks = read_calibration(encoder, [tmp_path / name for name in "abxy"], 4, 4, 0).chunks
    assert [decode(chunk).replace("<tool>", "") for chunk in chunks] == ["aa", "bb", "xy", "aa"]


def test_the_result_says_how_much_of_the_text_was_used(gguf_of, text, out):
    options = {"calibration": text, "validate": False, "effort": "fast", "force": True}
    some, whole = (quantize_model(gguf_of("llama"), out, chunks=n, **options).coverage for n in (2, "all"))
    assert str(some) == f"2 of {whole.chunks} chunks"
    with pytest.raises(OptionError, match="none is given"):
        quantize_model(gguf_of("llama"), out, chunks="all", force=True)


def test_rendered_chats_are_parsed_as_llama_imatrix_parses_them(llama, checkpoint, gguf_of, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    (path := tmp_path / "t").write_text("".join(tokenizer.apply_chat_template(CHATS[:8], tokenize=False)))

    def sums(imatrix):
        return read_imatrix(imatrix).entries["blk.0.attn_q.weight"].means()

    def ours(**options):
        found = compute_imatrix(
            gguf_of("llama"), tmp_path / "i", texts=path, context=64, force=True, **options
        )
        return sums(found.path)

    def theirs(*flags):
        llama.run(
            "imatrix",
            "-m",
            gguf_of("llama"),
            "-f",
            path,
            "-o",
            tmp_path / "j.gguf",
            "-c",
            64,
            "-b",
            64,
            "--no-ppl",
            "--no-escape",
            *flags,
        )
        return sums(tmp_path / "j.gguf")

    np.testing.assert_allclose(ours(), theirs("--parse-special"), rtol=1e-4)
    np.testing.assert_allclose(ours(parse_special=False), theirs(), rtol=1e-4)
    path.write_text(PROSE[:1000] + " The marker <|end|> closes a turn." * 9)
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-4)
    np.testing.assert_allclose(ours(parse_special=True), theirs("--parse-special"), rtol=1e-4)


@pytest.mark.parametrize("hold_out", [False, True])
@pytest.mark.parametrize("name", ["t.txt", "c.jsonl"])
def test_validation_scores_nothing_that_calibration_saw(encoder, decode, tmp_path, name, hold_out):
    path, numbers = tmp_path / name, [" ".join(f"{n}:{i}" for i in range(9)) for n in range(200)]
    path.write_text("\n".join(numbers)) if name == "t.txt" else json_lines(
        path, [chat("Go", n) for n in numbers]
    )
    calibration = read_calibration(encoder, [path], 256, None if hold_out else 12, 0, hold_out=hold_out)
    passages, _ = spread_passages(encoder, [path], 256, None, 1024, 0, calibration)
    seen = "".join(map(decode, calibration.chunks))
    scored = [decode(passage.tokens[run]) for passage in passages for run in passage.scored]
    assert len(scored) > 5
    assert not [text for text in scored if text[:14] in seen]


@pytest.mark.full
def test_one_file_serves_both_steps_and_a_part_of_it_does_not(gguf_of, tmp_path, out):
    whole, part = json_lines(tmp_path / "a.jsonl", CHATS), json_lines(tmp_path / "b.jsonl", CHATS[:5])
    options = {"calibration": whole, "chunks": "all", "effort": "fast", "force": True}
    held_out = quantize_model(gguf_of("llama"), out, text=whole, **options).validation.tokens
    all_scored = quantize_model(gguf_of("llama"), out, preset="Q8_0", text=whole, chunks="all", force=True)
    assert 0.15 < held_out / all_scored.validation.tokens < 0.25
    with pytest.raises(InputError, match="calibration uses all that"):
        quantize_model(gguf_of("llama"), out, text=part, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's unit")
@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param("t.txt", 2e8, marks=pytest.mark.subset),
        pytest.param("t.txt", 2e9, marks=pytest.mark.full),
        pytest.param("c.jsonl.gz", 3e8, marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_memory_does_not_grow_with_the_text(gguf_of, tmp_path, out, name, size):
    piece = (
        PROSE[:40_000] if name == "t.txt" else "".join(json.dumps({"messages": c}) + "\n" for c in CHATS * 2)
    ).encode()
    path, peaks = tmp_path / name, []
    for times in (1, int(size) // len(piece)):
        with path.open("wb") if name == "t.txt" else gzip.open(path, "wb", 1) as file:
            file.writelines([piece] * times)
        flags = "--calibration", path, "--no-validate", "--force", "--effort", "fast"
        peaks.append(peak_memory(*COMMAND, "quantize", gguf_of("llama"), "-o", out, *flags))
    path.unlink()
    assert peaks[1] - peaks[0] < 100e6
