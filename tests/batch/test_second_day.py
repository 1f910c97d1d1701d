"""A publisher's second day: files that are only on the Hub, and metadata that has changed."""

import json
import os
import re
from itertools import pairwise

import pytest
from click.testing import CliRunner
from support.chats import WITH_TOOLS
from support.checkpoints import edit_json
from support.ggufs import stored
from support.hub import point_at, serve
from support.jobs import contents, statuses, steps_in
from support.quota import set_quota, used_bytes
from support.receiving_hub import TOKEN, receive
from support.stand_in_gpus import emulate_gpus

from ggufsmith import OutputError, manage_cache, quantize_ladder, quantize_model, run_batch, verify_model
from ggufsmith.batch import run
from ggufsmith.cli.commands import commands
from ggufsmith.formats.gguf_reader import read_gguf

pytestmark = pytest.mark.usefixtures("in_process")

FREEING = {"upload": True, "delete_uploaded": True}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with receive() as found:
        point_at(monkeypatch, found.address, tmp_path / "hf", TOKEN)
        yield found


@pytest.fixture
def template(tmp_path):
    (tmp_path / "fixed.jinja").write_text(f"Fixed. {WITH_TOOLS}")
    return tmp_path / "fixed.jinja"


def actions(caplog):
    return {step.split()[0] for step in steps_in(caplog) if step[0].islower()}


def models_in(folder):
    return sorted(path.name for path in folder.glob("*-Q*.gguf"))


@pytest.mark.parametrize("form", [{}, {"split_max_size": "500kB", "modelfile": True}])
def test_new_metadata_gives_the_files_of_a_new_run_without_rounding(
    job, template, folder, tmp_path, caplog, form, monkeypatch
):
    monkeypatch.setattr("ggufsmith.base.digests._LARGE", 1000)  # so that digests are taken while writing
    first = run_batch(job(**form))
    caplog.clear()
    changed = {"chat_template": str(template), "set": ["general.license=str:mit"], **form}
    second = run_batch(job(**changed))
    assert actions(caplog) == {"relabel"}
    assert [file.validation for file in second.files] == [file.validation for file in first.files]
    assert all(verify_model(file.path).ok for file in second.files)
    assert (run_batch(job(**changed)).files[0].reused, steps_in(caplog)) == (True, [])

    (tmp_path / "quants").rename(tmp_path / "relabelled")
    anew = run_batch(job(**changed))
    for ours, theirs in zip(second.files, anew.files, strict=True):
        ours_now = tmp_path / "relabelled/llama" / ours.path.name
        assert stored(ours_now) == stored(theirs.path)
        assert ours.size == theirs.size
        assert read_gguf(ours_now).metadata["tokenizer.chat_template"].data.startswith("Fixed.")
    if not form:
        assert contents(tmp_path / "relabelled/llama") == contents(folder)


def test_a_key_that_the_model_computes_by_makes_the_files_again(job, caplog):
    run_batch(job(presets="Q4_K_M"))
    caplog.clear()
    run_batch(job(presets="Q4_K_M", set=["llama.rope.freq_base=77"]))
    assert {"write", "score"} <= actions(caplog)


@pytest.mark.full
def test_a_file_that_its_header_would_take_past_its_size_is_made_again(job, template, caplog):
    settings = {"presets": [], "sizes": "900kB", "validate": False}
    size = run_batch(job(**settings)).files[0].size
    template.write_text("{#" + "x" * (900_001 - size + 5000) + "#}" + WITH_TOOLS)
    caplog.clear()
    [file] = run_batch(job(chat_template=str(template), **settings)).files
    assert "write" in actions(caplog)
    assert file.path.stat().st_size <= 900_000


def test_a_new_name_takes_the_tensors_of_the_old_folder(job, caplog):
    [old] = run_batch(job(presets="Q4_K_M", name="Draft")).files
    caplog.clear()
    [new] = run_batch(job(presets="Q4_K_M", name="Final")).files
    assert "write" not in actions(caplog)
    assert (new.path.name, new.validation) == ("Final-Q4_K_M.gguf", old.validation)
    assert stored(new.path) == stored(old.path)


@pytest.mark.full
def test_a_new_commit_with_the_same_weights_downloads_none(editable, monkeypatch, tmp_path, caplog):
    source = editable()

    def make(commit):
        with serve(source, commit=commit * 40) as (address, traffic):
            point_at(monkeypatch, address, tmp_path / "hf")
            caplog.clear()
            batch = quantize_ladder("org/tiny", ["Q8_0", "Q4_0"], tmp_path, chunks=1)
        return batch, traffic

    make("1")
    (source / "chat_template.jinja").write_text(f"Fixed. {WITH_TOOLS}")
    edit_json(source / "config.json", {"transformers_version": "9.9"})
    batch, traffic = make("2")
    assert actions(caplog) == {"relabel"}
    assert "model.safetensors" not in traffic
    assert read_gguf(batch.files[1].path).metadata["tokenizer.chat_template"].data.startswith("Fixed.")
    assert json.loads((tmp_path / "tiny/report.json").read_text())["commit"] == "2" * 40


def test_what_the_hub_has_is_not_made_again(hub, job, folder, tmp_path, caplog):
    batch = run_batch(job(), **FREEING)
    assert (models_in(folder), len(hub.sent)) == ([], 3)
    assert {"llama-Q8_0.gguf", "llama-Q4_K_M.gguf"} < hub.files.keys()
    assert all(oid in hub.files["SHA256SUMS"].decode() for oid in hub.sent)
    caplog.clear()
    commits = len(hub.commits)
    again = run_batch(job(), upload=True)
    assert (steps_in(caplog), len(hub.commits)) == ([], commits)
    assert [(file.reused, file.validation) for file in again.files] == [
        (True, x.validation) for x in batch.files
    ]

    (tmp_path / "held-out.txt").write_text("More. " + (tmp_path / "held-out.txt").read_text())
    assert set(statuses(run_batch(job(), **FREEING)).values()) == {"ready"}
    assert (actions(caplog), len(hub.fetched), models_in(folder)) == ({"reference", "score"}, 2, [])

    hub.files["llama-Q8_0.gguf"] += b"changed on the Hub"
    run_batch(job(), **FREEING)
    assert "write Q8_0" in steps_in(caplog)


def test_a_file_that_did_not_arrive_is_not_deleted(hub, job, folder):
    hub.full = True
    batch = run_batch(job(), **FREEING)
    assert statuses(batch)["upload"] == "failed"
    assert len(models_in(folder)) == 2


@pytest.mark.parametrize("metadata_shard", [False, True])
def test_a_new_template_for_files_that_are_only_on_the_hub(
    hub, job, template, folder, tmp_path, caplog, metadata_shard, llama
):
    run_batch(job(metadata_shard=metadata_shard), **FREEING)
    sent = len(hub.sent)
    caplog.clear()
    batch = run_batch(job(metadata_shard=metadata_shard, chat_template=str(template)), **FREEING)
    assert (actions(caplog), set(statuses(batch).values())) == ({"relabel"}, {"ready"})
    assert len(hub.fetched) == (0 if metadata_shard else 2)
    if metadata_shard:
        assert sum(len(hub.stored[oid]) for oid in hub.sent[sent:]) < batch.files[1].size / 4

    (tmp_path / "user").mkdir()
    for name, data in hub.files.items():
        (tmp_path / "user" / name).write_bytes(data)
    first = tmp_path / "user" / batch.files[1].path.name
    model = read_gguf(first)
    assert model.metadata["tokenizer.chat_template"].data.startswith("Fixed.")
    assert sum(path.stat().st_size for path in model.files) == batch.files[1].size
    llama.run("perplexity", "-m", first, "-f", tmp_path / "held-out.txt", "--chunks", 1, "-c", 64)


@pytest.mark.parametrize("statistics", [False, pytest.param(True, marks=pytest.mark.full)])
def test_six_files_are_published_from_a_disk_that_holds_two(
    hub, gguf_of, monkeypatch, tmp_path, caplog, statistics
):
    """With room for `statistics`, the Hessians are measured once for all passes."""
    if statistics:
        monkeypatch.setattr("ggufsmith.batch.grouping.on_one_disk", lambda *folders: False)
        monkeypatch.setattr("ggufsmith.cache.store.free_bytes", lambda folder: 10**9)
    presets = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K"]
    options = {"types": "measured", "chunks": 1, "output": tmp_path / "quants"}
    sizes = [file.size for file in quantize_ladder(gguf_of("llama"), presets, dry_run=True, **options).files]
    quota = sizes[0] + sizes[1] + 200_000  # with the imatrix, the plot and the card
    set_quota(monkeypatch, quota, tmp_path / "quants")
    with pytest.raises(OutputError, match="for the job's files"):
        quantize_ladder(gguf_of("llama"), presets, upload=True, **options)

    used = []
    place = run._place
    monkeypatch.setattr(run, "_place", lambda *a: used.append(used_bytes(tmp_path / "quants")) or place(*a))
    batch = quantize_ladder(gguf_of("llama"), presets, **FREEING, **options)
    assert [file.status for file in batch.files] == ["ready"] * 6
    assert max(used) <= quota
    assert "(file 2 of 6)" in caplog.text
    assert ("hessians" in {entry.kind for entry in manage_cache().entries}) == statistics
    monkeypatch.undo()
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "other cache"))
    alone = quantize_model(
        gguf_of("llama"), tmp_path, preset="Q3_K_M", types="measured", chunks=1, validate=False
    )
    assert hub.files["llama-Q3_K_M.gguf"] == alone.path.read_bytes()


def test_one_command_publishes_the_usual_sizes(hub, gguf_of, tmp_path):
    words = ["quantize", gguf_of("llama"), "--ladder", "--upload", "--repo", "us/Tiny-GGUF", "--chunks", 1]
    words.append("--no-private")
    done = CliRunner().invoke(commands, [*map(str, words), "-o", os.fspath(tmp_path)], catch_exceptions=False)
    assert "Uploaded to us/Tiny-GGUF" in done.stdout
    assert hub.private is False
    files = json.loads(hub.files["report.json"])["files"]
    types = {file["name"]: file["types"] for file in files}
    assert {"Q8_0": "preset", "Q4_K_M": "measured", "Q3_K_M": "measured"}.items() <= types.items()
    assert min(file["bpw"] for file in files) > 3  # since the model is tiny
    card = hub.files["README.md"].decode()
    tag = re.search(r"(?m)^llama-server -hf us/Tiny-GGUF:(\w+) ", card)[1]
    assert f"llama-{tag}.gguf" in hub.files
    assert f"\nollama run hf.co/us/Tiny-GGUF:{tag}\n" in card


def test_a_ladder_has_no_two_files_of_nearly_one_size(gguf_of, tmp_path):
    files = quantize_ladder(gguf_of("odd"), output=tmp_path, dry_run=True).files
    sizes = [file.size for file in files]
    assert 2 < len(files) < 6
    assert all(smaller < 0.98 * larger for larger, smaller in pairwise(sizes))


@pytest.mark.full
@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_on_a_gpu_a_streamed_ladder_has_the_files_of_quantize(checkpoint, monkeypatch, tmp_path, effort):
    emulate_gpus(monkeypatch)
    options = {"types": "measured", "effort": effort, "chunks": 1, "device": "xpu"}
    with serve(checkpoint("llama")) as (address, _):
        point_at(monkeypatch, address, tmp_path / "hf")
        batch = quantize_ladder("org/tiny", ["Q8_0", "Q5_K_M", "Q4_K_M"], tmp_path, stream=True, **options)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "other cache"))
    alone = quantize_model(checkpoint("llama"), tmp_path / "alone.gguf", preset="Q4_K_M", **options)
    assert stored(batch.files[2].path) == stored(alone.path)
    assert batch.files[2].validation == alone.validation
