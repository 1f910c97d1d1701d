"""The names of a folder's files, their sizes, and what several `-t` add to a folder."""

import json
import re
import shutil

import pytest
from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE
from support.checkpoints import edit_weights
from support.jobs import contents, stamps, statuses, steps_in, uploaded, write_job

from ggufsmith import OptionError, quantize_ladder, run_batch
from ggufsmith.batch import inventory

pytestmark = pytest.mark.usefixtures("in_process")

PLAIN = {"calibration": "none", "validate": False}


def matched_by(tag, names):
    """The model files that llama.cpp's `-hf REPO:TAG` accepts. It takes the first."""
    return [name for name in sorted(names) if name.endswith(".gguf") and re.search(f"(?i){tag}[.-]", name)]


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def test_each_tag_names_one_file(job, tmp_path):
    budgets = {"sizes": ["1.1MB", "1MB", "11MB"], "bpws": [4.5, 5]}
    files = run_batch(job(presets=["Q4_K_M", "Q5_K_M", "Q8_0"], **budgets), dry_run=True).files
    names = [file.path.name for file in files]
    assert {file.name: matched_by(file.name, names) for file in files} == {
        file.name: [file.path.name] for file in files
    }


def test_the_card_gives_another_tag_where_one_presets_name_ends_with_anothers(gguf_of, folder):
    batch = quantize_ladder(gguf_of("llama"), ["F16", "BF16"], folder.parent, **PLAIN)
    tags = {file["name"]: file["tag"] for file in report_of(folder)["files"]}
    for name, tag in tags.items():
        assert matched_by(tag, uploaded(batch)) == [f"llama-{name}.gguf"]
    assert "`-hf` the tag llama-F16" in (folder / "README.md").read_text()


def test_a_file_that_is_too_large_for_the_hub_is_split(gguf_of, folder, tmp_path, monkeypatch, caplog):
    assert inventory.LARGEST_FILE == MAX_HTTP_DOWNLOAD_SIZE
    model = {"source": gguf_of("llama"), "presets": ["Q8_0", "Q4_0"], "modelfile": True}
    job = write_job(tmp_path, model, **PLAIN)
    large, small = run_batch(job, dry_run=True).files
    limit = (large.size + small.size) // 2
    monkeypatch.setattr(inventory, "LARGEST_FILE", limit)
    sizes = {
        name: (folder / name).stat().st_size for name in uploaded(run_batch(job)) if name.endswith(".gguf")
    }
    assert sorted(sizes) == ["llama-Q4_0.gguf", *(f"llama-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2))]
    assert max(sizes.values()) <= limit
    assert [f"--split-max-size {limit}" in file["command"] for file in report_of(folder)["files"]] == [
        True,
        False,
    ]

    before = stamps(folder)
    caplog.clear()
    assert [file.reused for file in run_batch(job).files] == [True, True]
    assert (steps_in(caplog), stamps(folder)) == ([], before)

    whole = run_batch(write_job(tmp_path, model | {"split_max_size": "1GB"}, **PLAIN))
    assert [name for name in uploaded(whole) if "-of-" in name] == []


def test_several_presets_are_added_to_the_files_of_earlier_runs(gguf_of, folder, tmp_path, caplog):
    variant = {"name": "mine", "preset": "Q4_0", "tensor_types": ["attn_v=Q8_0"]}
    model = {"source": gguf_of("llama"), "presets": "Q5_0", "variants": [variant], "repo": "me/ours"}
    run_batch(write_job(tmp_path, model, **PLAIN))
    earlier = stamps(folder, "*.gguf")
    caplog.clear()
    batch = quantize_ladder(gguf_of("llama"), ["Q6_K", "Q8_0"], folder.parent, modelfile=True, **PLAIN)
    assert steps_in(caplog) == ["write Q6_K", "write Q8_0"]
    assert earlier.items() <= stamps(folder).items()
    assert [*statuses(batch)] == ["Q6_K", "Q8_0", "Q5_0", "mine"]
    assert uploaded(batch) == {*contents(folder)}
    assert batch.uploads[0].startswith("hf upload me/ours ")
    assert all(f"[{name}]" in (folder / "README.md").read_text() for name in statuses(batch))

    again = tmp_path / "again"
    again.mkdir()
    for path in (folder / "llama.job.toml", gguf_of("llama")):
        shutil.copy(path, again)
    remade = contents(run_batch(again / "llama.job.toml").files[0].path.parent)
    models = {name: data for name, data in contents(folder).items() if name.startswith("llama-")}
    assert {name: data for name, data in remade.items() if name.startswith("llama-")} == models


@pytest.mark.full
def test_earlier_files_keep_their_calibration_and_are_measured_on_the_new_text(job, gguf_of, folder):
    run_batch(job(presets="Q4_K_M", max_kld=10))
    earlier = stamps(folder, "*Q4_K_M*")
    batch = quantize_ladder(gguf_of("llama"), ["Q6_K", "Q8_0"], folder.parent, calibration="none", chunks=2)
    assert earlier.items() <= stamps(folder).items()
    assert len({(file.validation.tokens, file.validation.reference_ppl) for file in batch.files}) == 1
    assert uploaded(batch) == {*contents(folder)}
    assert "--calibration calibration.txt" in report_of(folder)["files"][-1]["command"]
    assert "# Q4_K_M was made with other settings" in (folder / "llama.job.toml").read_text()


def test_files_of_another_model_stay_but_are_not_listed_as_this_ones(editable, folder, caplog):
    source = editable()
    quantize_ladder(source, ["Q4_0", "Q5_0"], folder.parent, **PLAIN)
    edit_weights(source, lambda tensors: tensors["lm_head.weight"].neg_())
    batch = quantize_ladder(source, ["Q5_0", "Q8_0"], folder.parent, **PLAIN)
    assert [*statuses(batch)] == ["Q5_0", "Q8_0"]
    assert (folder / "llama-Q4_0.gguf").exists()
    assert "Q4_0 from another model" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"), {"chunks": 4, "seed": 1, "activations": "float", "revision": "v2"}.items()
)
def test_an_option_that_no_preset_uses_is_refused(gguf_of, folder, key, value):
    with pytest.raises(OptionError, match=f"--{key} would have no effect"):
        quantize_ladder(gguf_of("llama"), ["Q4_0", "Q8_0"], folder.parent, **PLAIN, **{key: value})
    assert not folder.parent.exists()
