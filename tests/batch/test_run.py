import hashlib
import json
import os
import re
import shlex
from collections import Counter

import pytest
import yaml
from click.testing import CliRunner
from markdown_it import MarkdownIt
from support.checkpoints import edit_weights
from support.ggufs import stored
from support.jobs import contents, stamps, statuses, steps_in, uploaded, write_job

from ggufsmith import compare_models, manage_cache, quantize_model, run_batch
from ggufsmith.batch import inventory
from ggufsmith.calibrate import capture, imatrix
from ggufsmith.cli.commands import commands
from ggufsmith.evaluate import last_states
from ggufsmith.pipeline.opening import ModelOptions
from ggufsmith.quant import costs

pytestmark = pytest.mark.usefixtures("in_process")

LARGER = {"name": "Q4_K_L", "preset": "Q4_K_M", "token_embedding_type": "Q8_0", "output_tensor_type": "Q8_0"}


def test_a_folder_is_ready_to_publish_and_its_report_reproduces_it(
    job, editable, folder, tmp_path, monkeypatch
):
    source = editable()
    (source / "LICENSE").write_text("Do as you please.")
    (source / "NOTICE").symlink_to(tmp_path / "held-out.txt")
    variants = [LARGER | {"effort": "balanced", "split_max_size": "1MB", "modelfile": True}]
    batch = run_batch(
        job(source="llama", sizes=["1.1MB"], variants=variants, set=["general.license=str:mit"])
    )
    assert set(statuses(batch).values()) == {"ready"}
    assert batch.uploads[0].startswith(f"hf upload llama-GGUF {folder} . --include ")
    assert uploaded(batch) == {*contents(folder)}
    assert batch.files[2].size <= 1_100_000

    files = contents(folder)
    assert {"LICENSE", "llama.imatrix.gguf", "llama-Q8_0.recipe.toml", "quality.png", "report.json"} < {
        *files
    }
    assert "NOTICE" not in files
    assert not any(os.fsencode(tmp_path) in data for data in files.values())
    sums = dict(line.split()[::-1] for line in files.pop("SHA256SUMS").decode().splitlines())
    _, front, card = files.pop("README.md").decode().split("---\n", 2)
    assert sums == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert yaml.safe_load(front)["license"] == "mit"
    assert all(f"{file.validation.kld:.6f}" in card and file.path.name in card for file in batch.files)
    assert len(json.loads(files["report.json"])["files"]) == 4

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "another cache"))
    lines = (each["command"] for each in json.loads(files["report.json"])["files"])
    for line, file in zip(lines, sorted(batch.files, key=lambda f: -f.size), strict=True):
        done = CliRunner().invoke(commands, [*shlex.split(line)[1:], "--json"], catch_exceptions=False)
        alone = json.loads(done.stdout)
        assert alone["validation"]["kld"] == file.validation.kld
        assert all((tmp_path / name).read_bytes() == files[name] for name in alone["files"])


def test_shared_work_is_done_once(gguf_of, tmp_path, monkeypatch):
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    for counted in [(imatrix, "measure_imatrix"), (capture.Capture, "head_inputs")]:
        count(*counted)
    count(costs, "Trace")
    count(last_states.OriginalStates, "_scored")
    fast = [{"name": name, "preset": name, "effort": "fast"} for name in ("Q5_K_M", "IQ4_XS")]
    model = {"source": gguf_of("mixtral"), "presets": ["Q4_K_M", "Q3_K_M"], "bpws": [4, 5], "variants": fast}
    batch = run_batch(write_job(tmp_path, model, chunks=1))
    assert [*statuses(batch).values()] == ["ready"] * 6
    assert calls == {"measure_imatrix": 1, "head_inputs": 2, "Trace": 1, "_scored": 1}
    assert {entry.kind for entry in manage_cache().entries} == {"imatrix", "costs", "reference"}

    manage_cache("clear")
    alone = quantize_model(
        gguf_of("mixtral"), tmp_path / "alone.gguf", preset="Q3_K_M", chunks=1, validate=False
    )
    assert alone.path.read_bytes() == batch.files[1].path.read_bytes()


def test_a_changed_input_redoes_only_what_depends_on_it(job, editable, folder, tmp_path, caplog):
    def rerun(**settings):
        caplog.clear()
        assert "failed" not in statuses(run_batch(job(source="llama", **settings))).values()
        return steps_in(caplog)

    def append(name):
        (tmp_path / name).write_text("More. " + (tmp_path / name).read_text())

    source = editable()
    assert len(rerun()) == 6
    before = stamps(folder)
    for name in ("calibration.txt", "llama/model.safetensors"):
        (tmp_path / name).touch()
    manage_cache("clear")
    assert (rerun(), stamps(folder)) == ([], before)

    append("held-out.txt")
    assert rerun() == ["reference", "score Q8_0", "score Q4_K_M"]
    append("calibration.txt")
    assert sorted(rerun()) == ["imatrix", "reference", "score Q4_K_M", "score Q8_0", "write Q4_K_M"]
    assert rerun(variants=[LARGER]) == ["imatrix", "write Q4_K_L", "reference", "score Q4_K_L"]
    assert stamps(folder)["llama-Q8_0.gguf"] == before["llama-Q8_0.gguf"]
    assert rerun() == []

    whole = (folder / "llama-Q8_0.gguf").read_bytes()
    (folder / "llama-Q8_0.gguf").unlink()
    assert rerun()[0] == "write Q8_0"
    assert (folder / "llama-Q8_0.gguf").read_bytes() == whole
    edit_weights(source, lambda tensors: tensors["lm_head.weight"][900, 3].add_(1))
    assert len(rerun()) == 6


def test_a_file_that_misses_its_gate_is_kept_apart_until_the_gate_is_raised(job, folder, caplog):
    limit = run_batch(job(max_kld=10)).files[0].validation.kld * 2
    caplog.clear()
    batch = run_batch(job(max_kld=limit))
    assert (statuses(batch), steps_in(caplog)) == ({"Q8_0": "ready", "Q4_K_M": "rejected"}, [])
    assert batch.files[1].path == folder.with_name("llama.rejected") / "llama-Q4_K_M.gguf"
    assert batch.files[1].path.exists()
    assert not any("Q4_K_M" in name for name in contents(folder))
    assert "Q4_K_M" not in (folder / "README.md").read_text() + (folder / "SHA256SUMS").read_text()
    assert run_batch(job(max_kld=0)).uploads == ()
    assert "README.md" not in contents(folder)
    assert (run_batch(job(max_kld=10)).files[1].path.parent, steps_in(caplog)) == (folder, [])


def test_one_failure_stops_nothing_else(editable, gguf_of, text, tmp_path):
    edit_weights(broken := editable("llama3"), lambda tensors: tensors["model.norm.weight"][0].div_(0))
    models = [
        {"source": "./absent"},
        {"source": broken, "presets": ["Q8_0", "Q4_0"]},
        {"source": gguf_of("llama"), "sizes": ["1kB"], "presets": ["Q4_0"]},
    ]
    batch = run_batch(write_job(tmp_path, *models, calibration=text, text=text, chunks=1, effort="fast"))
    errors = {(file.model, file.name): file.error for file in batch.files}
    assert "does not exist" in errors.pop(("absent", "Q4_K_M"))
    assert "smallest possible" in errors.pop(("llama", "1kB"))
    assert errors.pop(("llama", "Q4_0")) is None
    assert [*map(bool, map(re.compile("output_norm.*NaN").search, errors.values()))] == [True] * 3
    assert len(batch.uploads) == 1
    assert contents(tmp_path / "quants/llama3") == {}


def test_what_someone_else_put_in_the_folder_is_not_lost(job, folder, caplog):
    folder.mkdir(parents=True)
    (folder / "llama-Q8_0.gguf").write_text("mine")
    batch = run_batch(job())
    assert "already exists" in batch.files[0].error
    with (folder / "README.md").open("a") as card:
        card.write("My own words.")
    run_batch(job(presets=["Q4_K_M", "Q4_0"]))
    assert (folder / "llama-Q8_0.gguf").read_text() == "mine"
    assert "My own words." in (folder / "README.md").read_text()
    assert "[Q4_0]" in (folder / "README.md").read_text()
    assert "also holds llama-Q8_0.gguf" in caplog.text
    assert statuses(run_batch(job(), force=True)) == {"Q8_0": "ready", "Q4_K_M": "ready"}
    assert "My own words." not in (folder / "README.md").read_text()


def test_shards_replace_the_whole_file_that_the_job_made_before(job, folder):
    run_batch(job(presets="Q8_0", validate=False))
    batch = run_batch(job(presets="Q8_0", validate=False, split_max_size="1MB"))
    assert re.fullmatch(r"llama-Q8_0-00001-of-0000\d.gguf", batch.files[0].path.name)
    assert not {"llama-Q8_0.gguf", "quality.png"} & {*contents(folder)}


def test_a_given_imatrix_serves_fast_and_is_published(job, gguf_of, imatrix_of, folder, out):
    variant = {"name": "better", "preset": "Q4_K_M", "effort": "balanced"}
    batch = run_batch(job(presets="IQ3_XXS", imatrix=imatrix_of("llama"), variants=[variant]))
    assert statuses(batch) == {"IQ3_XXS": "ready", "better": "ready"}
    assert stored(folder / "llama.imatrix.gguf") == stored(imatrix_of("llama"))
    quantize_model(gguf_of("llama"), out, preset="IQ3_XXS", imatrix=imatrix_of("llama"), validate=False)
    assert out.read_bytes() == batch.files[0].path.read_bytes()


def test_an_encoder_is_evaluated_by_its_embeddings(job, gguf_of, tmp_path):
    batch = run_batch(job(source=gguf_of("bert"), presets="Q8_0", set=["bert.pooling_type=1"]))
    assert batch.files[0].similarity.mean > 0.99
    assert "cosine similarity" in (tmp_path / "quants/bert/README.md").read_text()


def test_metadata_stays_text_in_the_card(job, folder):
    hostile = "x\n---\n# <script>a</script> ![b](http://c.d) `e` $f$ | www.g.h"
    run_batch(
        job(
            presets="Q8_0",
            folder="llama",
            name=hostile,
            set=[f"general.license=str:{hostile}\nbase_model: evil"],
        )
    )
    _, front, card = (folder / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front).keys() == {"license", "pipeline_tag", "tags"}
    parser = MarkdownIt("commonmark").enable("table")
    [sentence] = [token for token in parser.parse(card) if token.content.startswith("Quantized")]
    assert [child.type for child in sentence.children] == ["text"]
    assert hostile.replace("\n", " ") in sentence.children[0].content
    assert "<script>" not in parser.render(card)


def test_a_dry_run_gives_exact_sizes_and_makes_nothing(job, tmp_path):
    planned = run_batch(job(), dry_run=True)
    assert not (tmp_path / "quants").exists()
    made = run_batch(job())
    assert [(f.path, f.size) for f in planned.files] == [(f.path, f.path.stat().st_size) for f in made.files]
    assert planned.disk == sum(file.size for file in made.files)
    assert min(planned.memory, planned.seconds) > 0
    again = run_batch(job(), dry_run=True)
    assert (again.disk, again.seconds, {*statuses(again).values()}) == (0, 0, {"ready"})


def test_planning_many_files_opens_and_hashes_each_input_once(job, monkeypatch):
    calls = Counter()
    for name in ("source_key", "model_key", "path_key", "prepare_stages"):
        function = getattr(inventory, name)
        monkeypatch.setattr(
            inventory, name, lambda *a, n=name, f=function, **k: calls.update([n]) or f(*a, **k)
        )
    opened = ModelOptions.open
    monkeypatch.setattr(ModelOptions, "open", lambda *a: calls.update(["open"]) or opened(*a))
    variants = [{"name": f"v{index}", "preset": "Q4_K_M"} for index in range(100)]
    assert len(run_batch(job(presets=[], variants=variants), dry_run=True).files) == 100
    assert calls == {"open": 1, "source_key": 1, "model_key": 1, "path_key": 2, "prepare_stages": 100}


def test_compare_gives_the_figures_of_a_job_and_keeps_earlier_plots(job, gguf_of, tmp_path, monkeypatch):
    batch = run_batch(job())
    monkeypatch.chdir(tmp_path)
    files = [file.path for file in batch.files]
    first, second = (compare_models(files, gguf_of("llama"), texts="held-out.txt", chunks=1) for _ in "12")
    assert [(m.size, m.validation) for m in first.models] == [(f.size, f.validation) for f in batch.files]
    assert (first.plot.name, second.plot.name) == ("llama-comparison.png", "llama-comparison-2.png")
    assert first.plot.read_bytes() == (files[0].parent / "quality.png").read_bytes()


def test_outputs_are_never_mixed_with_the_model(editable, tmp_path):
    before = contents(editable())
    [file] = run_batch(write_job(tmp_path, {"source": "llama"}, output="."), force=True).files
    assert "would mix outputs with the inputs" in file.error
    assert contents(tmp_path / "llama") == before
