"""`verify --llama-cpp`, with build 9222 and with stand-ins for builds that misread a file."""

import shlex

import pytest

import ggufsmith


def statuses(model, folder):
    found = ggufsmith.verify_model(model, llama_cpp=folder, threads=1)
    return [(x.status, x.detail) for x in found.checks if x.check.startswith("llama.cpp")], found.ok


def altered(llama, folder, **extra):
    """Its programs get those further arguments."""
    (folder := folder / "build/bin").mkdir(parents=True)
    for name in ("tokenize", "perplexity"):
        real = shlex.quote(str(llama.folder / f"llama-{name}"))
        (program := folder / f"llama-{name}").write_text(
            f'#!/bin/sh\nexec {real} "$@" {extra.get(name, "")}\n'
        )
        program.chmod(0o755)
    return folder.parents[1]


@pytest.mark.parametrize("name", ["llama", pytest.param("granitemoe", marks=pytest.mark.full)])
def test_a_sound_file_passes(llama, gguf_of, out, name):
    ggufsmith.quantize_model(gguf_of(name), out, preset="Q4_K_M", calibration="none", validate=False)
    found, ok = statuses(out, llama.folder.parent)
    assert ok
    assert [status for status, _ in found] == ["ok"] * 3
    assert "on 126 tokens" in found[2][1]


def test_an_embedder_is_run_and_its_tokens_compared(llama, gguf_of):
    found, _ = statuses(gguf_of("bert"), llama.folder)
    assert [status for status, _ in found] == ["ok", "ok", "skipped"]


@pytest.mark.parametrize(
    ("extra", "expected", "cause"),
    [
        ({"perplexity": "--rope-freq-base 50"}, ["ok", "ok", "failed"], "rounding explains"),
        ({"tokenize": "--no-parse-special"}, ["ok", "failed", "ok"], "it has the token"),
        ({"perplexity": "--override-kv llama.block_count=int:9"}, ["failed"], "llama-perplexity fails"),
    ],
)
def test_a_build_that_misreads_it_fails(llama, gguf_of, tmp_path, extra, expected, cause):
    found, ok = statuses(gguf_of("llama"), altered(llama, tmp_path, **extra))
    assert not ok
    assert [status for status, _ in found] == expected
    assert cause in found[expected.index("failed")][1]


def test_the_builds_own_error_is_shown(llama, gguf_of, tmp_path):
    program = altered(llama, tmp_path) / "build/bin/llama-perplexity"
    program.write_text("#!/bin/sh\necho 'I loading\nE error loading model: too new\nI bye' >&2; exit 1\n")
    found, _ = statuses(gguf_of("llama"), tmp_path)
    assert found == [("failed", "llama-perplexity fails: E error loading model: too new")]


def test_a_folder_without_the_programs_is_refused(gguf_of, tmp_path):
    with pytest.raises(ggufsmith.OptionError, match="has no llama-tokenize"):
        ggufsmith.verify_model(gguf_of("llama"), llama_cpp=tmp_path)
