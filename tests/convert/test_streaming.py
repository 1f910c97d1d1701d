"""`--stream`, against a stand-in for the Hub."""

import logging
import os
import shutil
import subprocess
import threading
from itertools import count
from pathlib import Path

import pytest
from support import checkpoints
from support.adapters import train
from support.hub import point_at, serve
from support.models import MODELS
from support.quota import set_quota, used_bytes
from support.running import COMMAND
from transformers import AutoModelForCausalLM

import ggufsmith
from ggufsmith.convert import remote_file, streaming

LAYERS = 6
QUICK = {"chunks": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that is mostly layers. Its matrices are too large to count as small tensors."""
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": 256, "intermediate_size": 768}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS, "deep", ("llama", "tokenizer.json", sizes))
        (folder := tmp_path_factory.mktemp("streamed") / "tiny").mkdir()
        return checkpoints.build("deep", folder)


@pytest.fixture
def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.fixture
def traffic(folder, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(streaming, "_CHUNK", 100_000)
    monkeypatch.setattr(streaming, "_SMALL", 4096)
    monkeypatch.setattr(remote_file, "_PAUSES", (0, 0))
    caplog.set_level(logging.INFO)
    with serve(folder) as (address, traffic):
        point_at(monkeypatch, address, tmp_path / "hf")
        yield traffic


def downloaded(folder, tmp_path, **options):
    """The file from the same checkpoint on this machine, with a cache of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGUFSMITH_CACHE", str(tmp_path / "other cache"))
        return ggufsmith.quantize_model(folder, tmp_path / "local.gguf", **options)


@pytest.mark.parametrize(
    ("options", "passes", "words"),
    [
        pytest.param({}, 3, "3 times", marks=pytest.mark.full),
        ({"preset": "Q4_K_M"}, 1, "once"),
        ({"preset": "Q8_0"}, 1, "once"),
        pytest.param({"preset": "Q4_0", "effort": "fast"}, 2, "twice", marks=pytest.mark.full),
        pytest.param({"preset": "Q3_K_M", "effort": "best"}, 1, "once", marks=pytest.mark.full),
        pytest.param({"rotate": True}, 3, "3 times", marks=pytest.mark.full),
    ],
)
def test_it_gives_the_same_file_in_as_many_passes_as_it_says(
    folder, size, traffic, tmp_path, out, caplog, options, passes, words
):
    cache = Path(os.environ["GGUFSMITH_CACHE"])
    windows = []
    traffic.fault = lambda *span: windows.append(used_bytes(cache / "window"))
    file = ggufsmith.quantize_model("org/tiny", out, stream=True, **QUICK, **options)
    assert f"downloaded {words}" in caplog.text
    assert size <= traffic.ranged_bytes <= 1.1 * passes * size
    assert max(windows) < 3 * size / LAYERS
    assert not any(name.endswith(".safetensors") for name in traffic)
    assert not used_bytes(cache / "window")
    expected = downloaded(folder, tmp_path, **QUICK, **options)
    assert out.read_bytes() == expected.path.read_bytes()
    assert file.validation == expected.validation


def test_it_is_chosen_where_the_checkpoint_and_the_output_do_not_fit(folder, size, traffic, monkeypatch, out):
    set_quota(monkeypatch, int(1.5 * size), out.parent)
    with pytest.raises(ggufsmith.OutputError, match="for the download"):
        ggufsmith.convert_model("org/tiny", out, stream=False)
    ggufsmith.convert_model("org/tiny", out)
    assert size <= traffic.ranged_bytes < 1.1 * size
    set_quota(monkeypatch, 10 * size)
    assert ggufsmith.convert_model(folder, out.with_name("local.gguf")).path.read_bytes() == out.read_bytes()


def test_a_dropped_connection_and_a_rate_limit_cost_no_byte_again(folder, size, traffic, tmp_path, out):
    requests = count()
    traffic.fault = lambda *span: {0: "limit", 9: "drop", 20: "drop", 30: "limit"}.get(next(requests))
    ggufsmith.convert_model("org/tiny", out, stream=True)
    assert traffic.ranged_bytes < 1.001 * size  # a norm may be fetched twice
    assert out.read_bytes() == ggufsmith.convert_model(folder, tmp_path / "local.gguf").path.read_bytes()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("grow", "as its commit lists it"), ("whole", "the whole file"), ("flip", "earlier read")],
)
def test_other_data_is_refused(size, traffic, out, fault, cause):
    traffic.fault = lambda *span: fault if traffic.ranged_bytes > 1.5 * size else None
    with pytest.raises(ggufsmith.InputError, match=cause):
        ggufsmith.quantize_model("org/tiny", out, stream=True, **QUICK)
    assert not out.exists()


def test_a_file_that_is_cut_short_on_the_hub_is_refused(editable, monkeypatch, tmp_path, out):
    weights = editable() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with serve(weights.parent) as (address, _):
        point_at(monkeypatch, address, tmp_path / "hf")
        with pytest.raises(ggufsmith.InputError, match="cut short or damaged on the Hub"):
            ggufsmith.convert_model("org/tiny", out, stream=True)


def test_after_an_outage_it_goes_on_where_it_was(folder, size, traffic, tmp_path, out):
    options = {"preset": "Q4_K_M", **QUICK}
    traffic.fault = lambda *span: "grow" if traffic.ranged_bytes > 0.7 * size else None
    with pytest.raises(ggufsmith.InputError) as stopped:
        ggufsmith.quantize_model("org/tiny", out, stream=True, **options)
    assert "Run the same command again" in stopped.value.hint
    traffic.fault = lambda *span: None
    ggufsmith.quantize_model("org/tiny", out, stream=True, **options)
    assert traffic.ranged_bytes < 1.1 * size + size / LAYERS
    assert out.read_bytes() == downloaded(folder, tmp_path, **options).path.read_bytes()


@pytest.mark.full
@pytest.mark.parametrize(
    ("types", "passes", "passes_done"),
    [
        ("preset", 1, 0.45),
        ("preset", 1, 0.8),
        ("measured", 3, 0.6),
        ("measured", 3, 1.5),
        ("measured", 3, 2.2),
    ],
)
def test_kill_9_costs_at_most_one_layer(folder, size, traffic, tmp_path, out, types, passes, passes_done):
    def run(limit):
        reached = threading.Event()
        traffic.fault = lambda *span: reached.set() if traffic.ranged_bytes > limit else None
        command = [*COMMAND, "quantize", "org/tiny", "--stream", "--types", types, "--chunks", "1", "-o", out]
        with subprocess.Popen(command) as child:
            while child.poll() is None and not reached.wait(0.01):
                pass
            child.kill()

    run(passes_done * size)
    assert not out.exists()
    run(10 * size)
    assert traffic.ranged_bytes <= passes * size + size / LAYERS
    assert out.read_bytes() == downloaded(folder, tmp_path, types=types, **QUICK).path.read_bytes()


@pytest.mark.full
def test_a_ladder_shares_its_passes(folder, size, traffic, tmp_path, caplog):
    presets = ["Q8_0", "Q5_K_M", "Q4_K_M"]
    options = {"types": "measured", **QUICK}
    batch = ggufsmith.quantize_ladder("org/tiny", presets, tmp_path / "quants", stream=True, **options)
    assert [file.status for file in batch.files] == ["ready"] * 3
    assert "downloaded 3 times" in caplog.text
    assert traffic.ranged_bytes < 3.2 * size
    expected = downloaded(folder, tmp_path, preset="Q4_K_M", **options)
    assert batch.files[2].path.read_bytes() == expected.path.read_bytes()
    assert batch.files[2].validation == expected.validation
    local = ggufsmith.quantize_ladder(folder, presets[1:], tmp_path / "local", **options)
    imatrices = (each.files[0].path.with_name("tiny.imatrix.gguf") for each in (batch, local))
    assert len({path.read_bytes() for path in imatrices}) == 1


def test_it_is_refused_where_it_cannot_serve(folder, out, text):
    with pytest.raises(ggufsmith.OptionError, match="not a checkpoint on the Hub"):
        ggufsmith.quantize_model(folder, out, stream=True)
    with pytest.raises(ggufsmith.OptionError, match="write replies"):
        ggufsmith.quantize_model("org/tiny", out, stream=True, text=text, min_expected=1)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    ["mixtral", "gemma4", "gpt-oss", "qwen4exp", "inkling2-loop", "bert", "vision", "adapter", "shards"],
)
def test_every_kind_of_model_gives_the_files_of_a_download(
    checkpoint, vision_model, monkeypatch, tmp_path, name
):
    """These have stacked and packed experts, tables in every layer, a loop, no head, and a projector."""
    monkeypatch.setattr(streaming, "_CHUNK", 70_001)
    monkeypatch.setattr(streaming, "_SMALL", 1024)
    model = "org/tiny"
    options = dict(QUICK)
    if name == "vision":
        folder = vision_model("gemma3")
    elif name == "adapter":
        folder = checkpoint("llama")
        model = tmp_path / "tuned"
        train(folder, model)
        options["base"] = "org/tiny"
    elif name == "shards":
        folder = Path(shutil.copytree(checkpoint("llama"), tmp_path / "sharded"))
        (folder / "model.safetensors").unlink()
        AutoModelForCausalLM.from_pretrained(checkpoint("llama")).save_pretrained(
            folder, max_shard_size="1MB"
        )
    else:
        folder = checkpoint(name)
        options["accept_differences"] = checkpoints.accepted_for(name)
        options["metadata"] = ["bert.pooling_type=1"] if name == "bert" else []

    def files(stream):
        monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / f"cache-{stream}"))
        file = ggufsmith.quantize_model(model, tmp_path / f"out-{stream}", stream=stream, **options)
        return [path.read_bytes() for path in file.files], file.validation, file.similarity

    with serve(folder) as (address, traffic):
        point_at(monkeypatch, address, tmp_path / "hf")
        streamed = files(True)
        assert not any(name.endswith(".safetensors") for name in traffic)
        passes = 8 if name == "inkling2-loop" else 6  # whose looped layers come again for each iteration
        assert traffic.ranged_bytes < passes * sum(
            path.stat().st_size for path in folder.glob("*.safetensors")
        )
        assert streamed == files(False)
