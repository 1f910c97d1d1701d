"""The ways to name a model on the Hub, and what is downloaded of it."""

import os
import shutil
import subprocess
import sys

import pytest
from support.adapters import train
from support.checkpoints import edit_json
from support.hub import serve
from support.running import run

from ggufsmith import InputError, OptionError
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.pipeline.opening import locate, model_name


@pytest.fixture
def hub_variables(tmp_path):
    """For a process of its own, since the library takes its address when it is imported."""
    home = str(tmp_path / "hf")
    return lambda address: os.environ | {"HF_ENDPOINT": address, "HF_HOME": home, "HF_HUB_OFFLINE": "0"}


@pytest.fixture
def repository(checkpoint, tmp_path):
    """It has a card at its top, and a model in a subfolder."""
    folder = tmp_path / "repository"
    shutil.copytree(checkpoint("llama"), folder / "runs/best")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


def weights_of(path):
    return {name: tensor.read_all().tobytes() for name, tensor in read_gguf(path).tensors.items()}


@pytest.mark.parametrize(
    ("text", "revision", "subfolder", "name"),
    [
        ("https://huggingface.co/org/tiny", None, "", "tiny"),
        ("https://huggingface.co/org/tiny/?library=transformers", None, "", "tiny"),
        ("https://huggingface.co/org/tiny/tree/v2", "v2", "", "tiny"),
        ("hf.co/org/tiny/tree/refs%2Fpr%2F3/runs/best", "refs/pr/3", "runs/best", "tiny-runs-best"),
        ("org/tiny/runs/best/", None, "runs/best", "tiny-runs-best"),
    ],
)
def test_what_an_address_names(text, revision, subfolder, name):
    found = locate(text)
    assert (found.id, found.revision, found.subfolder) == ("org/tiny", revision, subfolder)
    assert model_name(text) == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://huggingface.co/org", "not the address of a model"),
        ("https://huggingface.co/datasets/org/texts", "is a dataset"),
        ("org/tiny/../../other", "does not exist"),
        ("out/run/checkpoint-9", "does not exist"),
    ],
)
def test_what_is_no_model_on_the_hub(tmp_path, monkeypatch, text, message):
    (tmp_path / "out/run").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        locate(text)


def test_an_address_and_the_option_may_not_disagree():
    with pytest.raises(OptionError, match="names the revision v2, but --revision is v3"):
        locate("https://huggingface.co/org/tiny/tree/v2", "v3")


@pytest.mark.parametrize(
    "model",
    [
        "https://huggingface.co/org/tiny/tree/main/runs/best",
        pytest.param("org/tiny/runs/best", marks=pytest.mark.full),
    ],
)
def test_a_subfolder_converts_as_the_local_folder_does(repository, hub_variables, gguf_of, out, model):
    with serve(repository) as (address, _):
        done = run("convert", model, "-o", out.parent, env=hub_variables(address))
    assert done.returncode == 0, done.stderr
    path = out.with_name("tiny-runs-best-F32.gguf")
    assert weights_of(path) == weights_of(gguf_of("llama"))
    assert read_gguf(path).metadata["general.license"].data == "mit"


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("https://huggingface.co/org/tiny", "such as org/tiny/runs/best"),
        ("org/tiny/runs/worst", "holds a model: org/tiny/runs/best"),
        ("https://huggingface.co/org/tiny/tree/no-such-revision", "has no revision no-such-revision"),
    ],
)
def test_a_wrong_folder_or_revision_is_named(repository, hub_variables, out, model, advice):
    with serve(repository) as (address, _):
        done = run("convert", model, "-o", out, env=hub_variables(address))
    assert (done.returncode, out.exists()) == (1, False)
    assert advice in done.stderr


def test_a_rotated_checkpoint_is_refused_before_its_weights_are_fetched(editable, hub_variables, out):
    (folder := editable()).joinpath("hadamard_packing.json").write_text('{"schema_version": 1}')
    with serve(folder) as (address, downloads):
        done = run("convert", "org/tiny", "-o", out, env=hub_variables(address))
    assert (done.returncode, out.exists()) == (1, False)
    assert "Hadamard rotation" in done.stderr
    assert "model.safetensors" not in downloads


@pytest.mark.full
def test_the_bytes_to_download_are_those_of_an_adapters_base(checkpoint, hub_variables, tmp_path):
    adapter = tmp_path / "out/checkpoint-26"
    train(checkpoint("llama"), adapter)
    edit_json(adapter / "adapter_config.json", {"base_model_name_or_path": "org/tiny"})
    script = (
        "import sys; from ggufsmith.pipeline.opening import open_model; source = open_model(sys.argv[1]);"
        "print(source.metadata['general.name'].data, source.remote.disk_bytes);"
        "source.download(); print(source.remote.disk_bytes)"
    )
    with serve(checkpoint("llama")) as (address, _):
        printed = subprocess.check_output([sys.executable, "-c", script, adapter], env=hub_variables(address))
    size = (checkpoint("llama") / "model.safetensors").stat().st_size
    assert printed.decode().split() == ["tiny-finetune", str(size), "0"]


@pytest.mark.full
def test_a_dry_run_fetches_no_weights_of_a_tower(vision_model, hub_variables, out):
    with serve(vision_model("gemma3")) as (address, downloads):
        done = run("quantize", "org/tiny", "-o", out, "--dry-run", env=hub_variables(address))
    assert "mmproj-tiny-F16.gguf" in done.stdout
    assert "model.safetensors" not in downloads
