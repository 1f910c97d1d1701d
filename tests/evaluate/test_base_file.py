"""llama-perplexity's --kl-divergence-base file, and the statistics that it prints from one."""

import json
import re
import struct

import numpy as np
import pytest
from click.testing import CliRunner
from support.ggufs import rewrite

from ggufsmith import InputError, OptionError, OutputError, measure_perplexity
from ggufsmith.cli.commands import commands
from ggufsmith.evaluate import perplexity
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.logits_file import LogitsFile, logits_writer
from ggufsmith.formats.source import constant_tensor
from ggufsmith.kernels.codec import decode

SIZES = {"context": 128, "chunks": 3, "threads": 1}
FLAGS = "-c", 128, "-b", 128, "--chunks", 3, "-t", 1, "--no-warmup"
RECORDS = 20 + 4 * 3 * 128


@pytest.fixture(scope="module")
def models(gguf_of, tmp_path_factory):
    """A model, and one that differs by far more than two runtimes' rounding."""

    def disturb(metadata, tensors):
        stored = tensors["output_norm.weight"]
        weight = decode(stored.read_all(), F32)[0]
        tensors["output_norm.weight"] = constant_tensor(weight * np.linspace(0.5, 1.3, len(weight)))

    return gguf_of("llama3"), rewrite(gguf_of("llama3"), tmp_path_factory.mktemp("other") / "m.gguf", disturb)


@pytest.fixture(scope="module")
def base(models, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "ours.kld"
    measure_perplexity(models[0], text, kl_divergence_base=path, **SIZES)
    return path


@pytest.fixture(scope="module")
def their_base(llama, models, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "theirs.kld"
    llama.run("perplexity", "-m", models[0], "-f", text, *FLAGS, "--kl-divergence-base", path)
    return path


def printed(llama, model, base):
    """On a busy machine it may exit before its logging thread has printed all, and is then run again."""
    flags = *FLAGS, "--kl-divergence-base", base, "--kl-divergence"
    outputs = (llama.run("perplexity", "-m", model, *flags).stdout for _ in range(30))
    whole = next((output for output in outputs if "Same top p:" in output), None)
    assert whole, "llama-perplexity never printed its last line"
    lines = whole.split("Perplexity statistics")[1].splitlines()
    rows = (line.rsplit(":", 1) for line in lines if ":" in line)
    return {" ".join(name.split()): [*map(float, re.findall(r"-?\d+\.\d+", rest))] for name, rest in rows}


def as_printed(s):
    names = {"min": "Minimum", "50": "Median", "max": "Maximum"}
    rows = {
        "Mean PPL(Q)": [s.ppl, s.ppl_error],
        "Mean PPL(base)": [s.reference_ppl, s.reference_ppl_error],
        "Cor(ln(PPL(Q)), ln(PPL(base)))": [100 * s.correlation],
        "Mean ln(PPL(Q)/PPL(base))": [s.log_ppl_ratio, s.log_ppl_ratio_error],
        "Mean PPL(Q)/PPL(base)": [s.ppl_ratio, s.ppl_ratio_error],
        "Mean PPL(Q)-PPL(base)": [s.ppl_difference, s.ppl_difference_error],
        "Mean KLD": [s.kld, s.kld_error],
        "Mean Δp": [100 * s.delta_p, 100 * s.delta_p_error],
        "RMS Δp": [100 * s.delta_p_rms, 100 * s.delta_p_rms_error],
        "Same top p": [100 * s.same_top, 100 * s.same_top_error],
    }
    for key, kld in s.kld_percentiles.items():
        name = names.get(key) or f"{float(key):.1f}%"
        rows[f"{name} Δp"] = [100 * s.delta_p_percentiles[key]]
        if key not in ("25", "75"):
            rows[f"{name} KLD"] = [kld]
    return rows


@pytest.mark.parametrize("writer", ["base", "their_base"])
def test_both_programs_print_the_same_from_either_file(llama, models, writer, request, monkeypatch):
    monkeypatch.setattr(perplexity, "head_rows", lambda model: 300)
    path = request.getfixturevalue(writer)
    ours = measure_perplexity(models[1], kl_divergence_base=path, kl_divergence=True, threads=1)
    theirs = printed(llama, models[1], path)
    assert ours.tokens == 3 * 63
    assert ours.kld > 0.01
    for name, values in as_printed(ours).items():
        last_digit = 1e-3 if "Δp" in name else 1e-6
        assert values == pytest.approx(theirs[name], rel=0.01, abs=last_digit), name


def test_our_file_holds_what_llama_cpps_does(base, their_base):
    ours, theirs = base.read_bytes(), their_base.read_bytes()
    assert (len(ours), ours[:RECORDS]) == (len(theirs), theirs[:RECORDS])
    record = np.dtype([("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", (1024,))])
    a, b = (np.frombuffer(data, record, offset=RECORDS) for data in (ours, theirs))
    a, b = (x["floor"][:, None] + x["step"][:, None] * x["codes"] for x in (a, b))
    assert np.abs(a - b).max() < 0.03


@pytest.mark.usefixtures("any_memory")
def test_a_file_stands_for_its_model_in_any_memory(models, base, text, out):
    measure_perplexity(models[0], text, kl_divergence_base=out, memory=50 * 1024 * 64, **SIZES)
    assert out.read_bytes() == base.read_bytes()
    options = {"kl_divergence_base": base, "kl_divergence": True, "threads": 1}
    read = measure_perplexity(models[1], **options)
    assert measure_perplexity(models[1], text, memory=50 * 1024 * 64, **options) == read
    run = measure_perplexity(models[1], text, reference=models[0], **SIZES)
    assert (read.ppl, read.same_top) == (run.ppl, run.same_top)
    assert read.kld_percentiles == pytest.approx(run.kld_percentiles, abs=2e-4)
    assert measure_perplexity(models[1], chunks=1, **options).tokens == 63


def test_an_odd_vocabulary_is_padded_and_deep_logits_meet_the_floor(out):
    logits = np.float32([[0, -1, -40], [2, 2, 2]])
    with logits_writer(out, np.array([[0, 1, 2, 1, 0]]), 3, force=False) as append:
        append(logits)
    assert out.stat().st_size == 20 + 5 * 4 + 2 * (8 + 4 * 2)
    found = LogitsFile.log_probs(LogitsFile(out, 3).read(0, 2), 0, 3)
    expected = np.array([[0, -1, -16], [0, 0, 0]]) - np.log([[1 + np.exp(-1)], [3]])
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_command_prints_the_statistics(models, base):
    arguments = ["perplexity", str(models[1]), "--kl-divergence-base", str(base), "--kl-divergence"]
    found = json.loads(CliRunner().invoke(commands, [*arguments, "--json"]).stdout)
    lines = [" ".join(line.split()) for line in CliRunner().invoke(commands, arguments).stdout.splitlines()]
    assert f"99.9 {found['kld_percentiles']['99.9']:.6f} {found['delta_p_percentiles']['99.9']:.3%}" in lines
    assert f"RMS Δp {found['delta_p_rms']:.3%} ± {found['delta_p_rms_error']:.3%}" in lines


def patched(offset, new):
    return lambda data: data[:offset] + new + data[offset + len(new) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a --kl-divergence-base file"),
        (lambda data: b"<html>" + data, "HTML page"),
        (lambda data: data[:12], "cut short in its header"),
        (lambda data: data[:-1], "is cut short: it has"),
        (lambda data: data + b"\0", "is too long"),
        (lambda data: data[:-5000] + bytes(5000), "position 188 add up to 1024"),
        (patched(12, struct.pack("<i", 32000)), "vocabulary of 32000 tokens, but the model has 1024"),
        (patched(16, struct.pack("<i", -3)), "states -3 chunks"),
        (patched(24, struct.pack("<i", 1024)), "holds the token 1024"),
        (patched(RECORDS, struct.pack("<f", np.nan)), "position 0 add up to nan"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(models, base, out, damage, message):
    out.write_bytes(damage(base.read_bytes()))
    with pytest.raises(InputError, match=message):
        measure_perplexity(models[1], kl_divergence_base=out, kl_divergence=True)


def test_options_that_do_not_fit_are_refused(models, base, text, tmp_path):
    (chats := tmp_path / "c.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    read = {"kl_divergence_base": base, "kl_divergence": True}
    for options, message in (
        ({}, "no text"),
        ({"kl_divergence": True}, "no file to read"),
        ({**read, "reference": models[0]}, "both give a model"),
        ({"text": chats, "kl_divergence_base": tmp_path / "new"}, "has chats"),
    ):
        with pytest.raises(OptionError, match=message):
            measure_perplexity(models[1], **options)
    (other := tmp_path / "other.txt").write_text(text.read_text(encoding="utf-8")[99:], encoding="utf-8")
    with pytest.raises(InputError, match="does not hold the tokens of"):
        measure_perplexity(models[1], other, **read)


def test_writing_spares_inputs_and_older_files(models, base, text, tmp_path, out):
    def spoil(metadata, tensors):
        tensors["output_norm.weight"] = constant_tensor(np.full(256, np.nan))

    for given in (text, *models):
        with pytest.raises(OutputError, match="is the input"):
            measure_perplexity(models[1], text, reference=models[0], kl_divergence_base=given, force=True)
    out.write_bytes(b"older")
    with pytest.raises(OutputError, match="already exists"):
        measure_perplexity(models[0], text, kl_divergence_base=out, **SIZES)
    broken = rewrite(models[0], tmp_path / "nan.gguf", spoil)
    with pytest.raises(InputError, match="NaN"):
        measure_perplexity(broken, text, kl_divergence_base=out, force=True, **SIZES)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"older"]
    measure_perplexity(models[0], text, kl_divergence_base=out, force=True, **SIZES)
    assert out.read_bytes() == base.read_bytes()
