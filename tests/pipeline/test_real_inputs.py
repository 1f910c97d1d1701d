"""Files and accidents that users bring, taken through whole commands."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import TokenType
from huggingface_hub import try_to_load_from_cache
from support.checkpoints import edit_json, edit_weights, their_logits
from support.ggufs import hollow, rewrite
from support.running import COMMAND, our_logits, run
from support.texts import PROSE
from support.tokenizers import VOCABULARY

import ggufsmith
from ggufsmith import GgufsmithError, InputError, OutputError, convert_model, quantize_model
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout, gguf_writer
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.formats.metadata import Metadata
from ggufsmith.tokenizer import merging

QUICK = {"calibration": "none", "validate": False}
ESCAPE = "\x1b]0;title\x07\x9b2J\r"


@pytest.mark.full
@pytest.mark.parametrize("model", ["openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_a_published_model_converts_alike_from_its_old_config_and_a_new_one(tmp_path, out, model):
    from transformers import AutoConfig

    if not isinstance(weights := try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"needs {model} in the Hub's cache")
    published = Path(weights).parent
    AutoConfig.from_pretrained(published).save_pretrained(folder := tmp_path / "new")
    for path in published.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    old, new = (
        convert_model(place, out, type="q8_0", force=True).path.read_bytes() for place in (published, folder)
    )
    assert old == new


def test_rows_without_tokens_get_unused_ones(editable, out):
    def grow(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], torch.zeros(64, 256)])

    edit_weights(folder := editable(), grow)
    edit_json(folder / "config.json", {"vocab_size": VOCABULARY + 64})
    metadata = read_gguf(convert_model(folder, out).path).metadata
    assert metadata["tokenizer.ggml.token_type"].data[VOCABULARY:] == [TokenType.UNUSED] * 64
    torch.testing.assert_close(our_logits(out, [[5, 6]]), their_logits(folder, [[5, 6]]), atol=1e-4, rtol=0)


def from_a_fork(data):
    at = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 2 * 8
    return data[:at] + (144).to_bytes(4, "little") + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100_000], r"cut short at blk\.1\.ffn_up"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "unfinished download"),
        (lambda data: data[:5000].ljust(len(data), b"\0"), "only zeros"),
        (lambda data: b"\xef\xbb\xbf\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (from_a_fork, r"blk\.1\.ffn_up\.weight .* type 144, perhaps from a fork"),
    ],
)
def test_a_damaged_gguf_is_refused_by_name(gguf_of, tmp_path, out, damage, message):
    (tmp_path / "g.gguf").write_bytes(damage(gguf_of("llama").read_bytes()))
    with pytest.raises(GgufsmithError, match=message):
        quantize_model(tmp_path / "g.gguf", out, **QUICK)
    assert not list(out.parent.iterdir())


def test_layers_beyond_the_stated_number_are_refused(gguf_of, tmp_path, out):
    path = rewrite(
        gguf_of("llama"), tmp_path / "g.gguf", lambda metadata, _: metadata.put("llama.block_count", 1)
    )
    with pytest.raises(InputError, match=r"block count of 1, and yet blk\.1\."):
        quantize_model(path, out, **QUICK)


def in_three(model, stem, **in_each):
    """With no more in the later shards than llama-gguf-split puts there, but for `in_each`."""
    source, paths = read_gguf(model), [Path(f"{stem}-0000{number}-of-00003.gguf") for number in (1, 2, 3)]
    for index, (path, names) in enumerate(zip(paths, np.array_split(list(source.tensors), 3), strict=True)):
        metadata = Metadata({} if index else source.metadata)
        stated = {"split.no": index, "split.count": 3, "split.tensors.count": len(source.tensors)}
        for key, value in (stated | in_each).items():
            metadata.put(key, value)
        tensors = {str(name): source.tensors[name] for name in names}
        with gguf_writer(path, GgufLayout(metadata, tensors)) as write:
            for name, tensor in tensors.items():
                write(name, 0, tensor.read_all())
    return paths


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (None, "00002-of-00003.gguf is missing"),
        ("mixtral", "00002-of-00003.gguf does not belong .* split.tensors.count"),
        ("llama1", r"attn_[kv]\.weight in .*00002-of-00003.gguf has the shape"),
    ],
)
def test_a_missing_or_foreign_shard_is_named(gguf_of, tmp_path, out, other, message):
    shards = in_three(gguf_of("llama"), tmp_path / "a")
    assert quantize_model(shards[2], out, dry_run=True).tensors
    in_three(gguf_of(other), tmp_path / "b")[1].replace(shards[1]) if other else shards[1].unlink()
    with pytest.raises(InputError, match=message) as refusal:
        quantize_model(shards[0], out, **QUICK)
    assert "shards of one model" in refusal.value.hint


def test_a_shard_of_the_same_shapes_is_told_by_any_key_that_it_shares(gguf_of, tmp_path):
    ours, theirs = (in_three(gguf_of("llama"), tmp_path / name, origin=name) for name in "ab")
    theirs[2].replace(ours[2])
    with pytest.raises(InputError, match=r"00003-of-00003\.gguf does not belong .* origin"):
        read_gguf(ours[0])


@pytest.mark.parametrize("target", ["llama/model.safetensors", "llama/config.json", "texts/../texts/a.txt"])
def test_no_file_in_an_input_folder_is_overwritten(editable, text, tmp_path, target):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").symlink_to(text)
    with pytest.raises(OutputError, match="is the input"):
        quantize_model(editable(), tmp_path / target, calibration=tmp_path / "texts", force=True)


def test_experts_that_four_tokens_leave_idle_are_neutral_and_counted(gguf_of, text, tmp_path, out, caplog):
    found = ggufsmith.compute_imatrix(
        gguf_of("mixtral"), tmp_path / "i.gguf", texts=text, context=4, chunks=1
    )
    entries = read_imatrix(found.path).entries.values()
    idle = [row for entry in entries for row in entry.means()[entry.counts == 0]]
    assert idle and all((row == 1).all() for row in idle)
    with caplog.at_level("INFO", "ggufsmith"):
        quantize_model(gguf_of("mixtral"), out, imatrix=found.path, validate=False)
    assert f"expert coverage: {48 - len(idle)} of 48" in caplog.text


def test_a_budget_counts_the_substitutes_for_odd_widths(gguf_of, text, out):
    size = quantize_model(gguf_of("odd"), out, dry_run=True).size
    quantize_model(gguf_of("odd"), out, size=size, calibration=text, chunks=1, effort="fast", validate=False)
    assert 0.95 * size < out.stat().st_size <= size


def test_two_runs_with_one_output_leave_one_whole_file(gguf_of, tmp_path, out):
    model, presets = gguf_of("llama"), ("Q8_0", "Q4_K_M")
    whole = [quantize_model(model, tmp_path, preset=preset, **QUICK).path.read_bytes() for preset in presets]
    command = "quantize", model, "-o", out, "--force", "--calibration", "none", "--no-validate", "-t"
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda preset: run(*command, preset), presets))
    assert all(done.returncode == 0 or f"error: another run is making {out}" in done.stderr for done in runs)
    assert [path.read_bytes() in whole for path in out.parent.iterdir()] == [True]


@pytest.fixture
def writing(tmp_path, out):
    """A model, and a run that has begun to replace an older output with it."""
    out.write_bytes(b"older")
    model = hollow(tmp_path / "m.gguf", hidden=2048, ffn=8192)
    options = "-t", "IQ3_S", "--calibration", "none", "--no-validate", "--threads", "1", "--force"
    with subprocess.Popen(
        [*COMMAND, "quantize", model, "-o", out, *options], stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            while job.poll() is None and not list(out.parent.glob(".*.0.unfinished")):
                time.sleep(0.01)
            yield model, job
        finally:
            job.kill()


def test_a_killed_run_leaves_the_older_file_and_hinders_no_later_run(writing, gguf_of, out):
    _, job = writing
    job.kill()
    assert job.wait() == -signal.SIGKILL
    assert [path.read_bytes() for path in out.parent.glob("*.gguf")] == [b"older"]
    assert convert_model(gguf_of("llama"), out, force=True).size == out.stat().st_size


def test_an_input_that_shrinks_during_a_run_is_named(writing, out):
    model, job = writing
    os.truncate(model, 1 << 20)
    assert f"error: {model} changed while it was being read" in job.stderr.read()
    assert job.wait() == 1
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"older"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_text_from_windows_gives_the_same_figures(gguf_of, tmp_path, encoding):
    text = f"C:\\new\\table café\n{PROSE[:2000]}\n"
    (tmp_path / "clean").write_text(text, encoding="utf-8")
    (tmp_path / "saved").write_text(
        "\ufeff" * (encoding == "utf-16-be") + text, encoding=encoding, newline="\r\n"
    )
    clean, saved = (
        ggufsmith.measure_perplexity(gguf_of("llama"), tmp_path / name, context=64)
        for name in ("clean", "saved")
    )
    assert clean == saved


@pytest.mark.parametrize("name", ["llama", "llama1"])
def test_a_text_without_a_space_costs_in_proportion(gguf_of, tmp_path, monkeypatch, name):
    """Merging a run of letters at once takes the square of its length."""
    letters, work, merge = re.sub("[^a-z]", "", PROSE), [], merging._merged_at_once
    monkeypatch.setattr(
        merging, "_merged_at_once", lambda word, *a: work.append(len(word) ** 2) or merge(word, *a)
    )
    totals = []
    for size in (10**4, 10**5):
        (tmp_path / "t").write_text(letters[:size])
        work.clear()
        assert size / 10 < len(ggufsmith.tokenize_file(gguf_of(name), tmp_path / "t")) <= size + 3
        totals.append(sum(work))
    assert 0 < totals[1] < 12 * totals[0]


def test_control_characters_from_a_file_never_reach_the_terminal(gguf_of, tmp_path, out):
    def plant(metadata, tensors):
        metadata.put(f"general.{ESCAPE}", ESCAPE)
        metadata.put("general.architecture", ESCAPE)
        metadata.put("tokenizer.ggml.model", ESCAPE)
        tensors[f"{ESCAPE}.weight"] = tensors["output.weight"]

    model = rewrite(gguf_of("llama"), tmp_path / "g.gguf", plant)
    for arguments in (
        ["inspect", model],
        ["inspect", model, "--json"],
        ["quantize", model, "-o", out, "--dry-run"],
        ["tokenize", model, "-f", __file__],
    ):
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, check=False)
        shown = (done.stdout + done.stderr).decode()
        assert "0;title" in shown
        assert shown.replace("\n", "").isprintable()
