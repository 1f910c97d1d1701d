"""Disk and memory: what a run says that it needs, and what it refuses before it starts."""

import logging
import re
import resource
from types import SimpleNamespace

import pytest
from support.ggufs import hollow, stored
from support.running import run

from ggufsmith import OptionError, OutputError, convert_model, measure_perplexity, quantize_model
from ggufsmith.base.sizes import parse_size

LAYERS_OF_70B = {"layers": 2, "hidden": 8192, "ffn": 28672, "heads": 64}


@pytest.fixture
def free_disk(monkeypatch):
    return lambda size: monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=size))


def stated_disk(caplog):
    return parse_size(re.findall("needs about (.+?) of disk", caplog.text)[-1])


def test_the_estimate_counts_the_copy_for_resuming(tmp_path, out, caplog):
    caplog.set_level(logging.INFO)
    model = hollow(tmp_path / "70B.gguf", **LAYERS_OF_70B)
    file = quantize_model(model, out, preset="Q4_K_M", dry_run=True)
    assert stated_disk(caplog) > 2 * file.size
    file = quantize_model(model, out, preset="Q4_K_M", effort="fast", chunks=1, dry_run=True)
    assert stated_disk(caplog) == pytest.approx(file.size, rel=0.01)


@pytest.mark.parametrize(
    ("command", "options"), [(convert_model, {}), (quantize_model, {"preset": "Q8_0", "validate": False})]
)
def test_the_model_and_its_projector_must_fit_together(
    vision_model, tmp_path, out, free_disk, command, options
):
    file = command(vision_model("idefics3"), tmp_path / "first.gguf", **options)
    free_disk(file.size + file.projector.size - 1)
    with pytest.raises(OutputError, match=r"for the model, .* for the projector"):
        command(vision_model("idefics3"), out, **options)
    assert not list(out.parent.iterdir())
    free_disk(file.size + file.projector.size)
    assert command(vision_model("idefics3"), out, **options).written


def test_memory_that_cannot_be_kept_to_is_refused_with_a_size_that_can(tmp_path, out, caplog, monkeypatch):
    monkeypatch.setattr("ggufsmith.runtime.memory_limit.usable_memory", lambda: 64 * 10**9)
    model = hollow(tmp_path / "70B.gguf", **LAYERS_OF_70B)
    with pytest.raises(OptionError, match=r"needs at least .* and --memory allows 4.00 GB") as refused:
        quantize_model(model, out, memory="4GB")
    assert not list(out.parent.iterdir())
    quantize_model(model, out, memory="4GB", dry_run=True)
    assert "a real run would be refused: this needs at least" in caplog.text

    caplog.clear()
    quantize_model(model, out, memory=re.search(r"--memory (\w+)", refused.value.hint)[1], dry_run=True)
    assert "refused" not in caplog.text


def test_a_machine_that_is_too_small_is_refused(tmp_path, out, monkeypatch):
    for module in ("base.machine", "runtime.memory_limit"):
        monkeypatch.setattr(f"ggufsmith.{module}.usable_memory", lambda: 4 * 10**9)
    with pytest.raises(OptionError, match=r"this machine has 4\.00 GB") as refused:
        quantize_model(hollow(tmp_path / "70B.gguf", **LAYERS_OF_70B), out)
    assert "--effort fast" in refused.value.hint


def test_every_command_that_runs_a_model_keeps_to_its_memory(gguf_of, text):
    with pytest.raises(OptionError, match=r"--memory allows 100\.0 MB"):
        measure_perplexity(gguf_of("llama"), text, memory="100MB")


def test_more_shards_are_written_than_a_process_may_keep_open(tmp_path, out):
    model = hollow(tmp_path / "model.gguf", layers=10, hidden=32, ffn=32, heads=2, kv_heads=2)
    options = ["-o", out, "--split-max-tensors", 1]
    done = run(
        "split", model, *options, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert done.returncode == 0, done.stderr
    shards = sorted(out.parent.iterdir())
    assert len(shards) > 64
    assert stored(*shards) == stored(model)


def test_a_killed_runs_shards_are_removed_by_the_next(gguf_of, out):
    for name in (".model.gguf.0123abcd.partial", ".model.gguf.0123abcd.7.partial"):
        out.with_name(name).write_bytes(b"half")
    convert_model(gguf_of("llama"), out)
    assert [*out.parent.iterdir()] == [out]
