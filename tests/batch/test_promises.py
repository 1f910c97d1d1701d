"""A job refuses early, goes on after any stop, evaluates all of a gate's text, and prints lines that work."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.chats import chat, json_lines
from support.jobs import contents, statuses, until, uploaded, write_job
from support.texts import PROSE

from ggufsmith import InputError, OptionError, OutputError, run_batch
from ggufsmith.batch import actions
from ggufsmith.cli.commands import commands
from ggufsmith.evaluate import gate
from ggufsmith.quant.model import QuantizedModel

pytestmark = pytest.mark.usefixtures("in_process")

PLAIN = {"calibration": "none", "validate": False}


def test_wait_is_refused_without_a_scheduler(job):
    with pytest.raises(OptionError, match="--wait would have no effect"):
        run_batch(job(), wait=60)


def test_a_key_at_the_top_serves_the_models_of_its_kind(vision_model, checkpoint, gguf_of, tmp_path, caplog):
    settings = PLAIN | {"presets": "Q8_0", "mmproj_type": "bf16", "pad_embeddings": True}
    text_models = [{"source": checkpoint("llama"), "folder": "text"}, {"source": gguf_of("llama")}]
    job = write_job(tmp_path, {"source": vision_model("idefics3")}, *text_models, **settings)
    files = run_batch(job).files
    assert [file.error for file in files] == [None] * 4
    assert files[1].path.name == "mmproj-idefics3-BF16.gguf"
    assert "no model has a projector" not in caplog.text
    run_batch(write_job(tmp_path, *text_models, **settings))
    assert "no model has a projector" in caplog.text


def test_a_dry_run_tries_its_scheduler(job):
    with pytest.raises(InputError, match="cannot reach a Dask scheduler"):
        run_batch(job(), scheduler="nonsense://127.0.0.1:1", dry_run=True)


def test_files_that_cannot_keep_to_the_memory_fail_before_any_step(job, folder):
    assert all("--memory allows" in file.error for file in run_batch(job(), memory="10MB").files)
    assert not list(folder.glob("*.gguf"))


def test_room_for_all_files_is_checked_before_the_first(gguf_of, folder, tmp_path, monkeypatch, caplog):
    def with_free(size, job, **options):
        usage = shutil.disk_usage(tmp_path)._replace(free=size)
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: usage)
            return run_batch(job, **options)

    model = {"source": gguf_of("llama"), "presets": ["Q8_0", "Q5_0", "Q4_0"]}
    job = write_job(tmp_path, model, **PLAIN)
    sizes = [file.size for file in with_free(0, job, dry_run=True).files]
    assert "a real run would be refused" in caplog.text
    with pytest.raises(OutputError, match="for the job's files"):
        with_free(sum(sizes) - 1, job)
    assert not folder.exists()
    assert {*statuses(with_free(sum(sizes), job)).values()} == {"ready"}

    renamed = write_job(tmp_path, model | {"set": ["general.license=mit"]}, **PLAIN)
    assert {*statuses(with_free(max(sizes) + 1000, renamed)).values()} == {"ready"}  # each replaces one


def stop_after_a_commit(job, monkeypatch):
    """Runs a job until it has committed a part of its first file."""
    commit = QuantizedModel.commit

    def stopping(self, *args, **options):
        commit(self, *args, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuantizedModel, "commit", stopping)
        run_batch(job)


def test_a_stopped_file_is_resumed_and_needs_no_room_twice(gguf_of, folder, tmp_path, monkeypatch, caplog):
    model = {"source": gguf_of("llama"), "presets": "Q4_0", "chunks": 1, "validate": False}
    size = run_batch(write_job(tmp_path / "whole", model)).files[0].size
    job = write_job(tmp_path, model)
    stop_after_a_commit(job, monkeypatch)
    assert [*tmp_path.glob("quants/.work/**/*.unfinished")]
    assert not [*folder.rglob("*.unfinished")]

    usage = shutil.disk_usage(tmp_path)._replace(free=size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert statuses(run_batch(job)) == {"Q4_0": "ready"}
    assert "tensors that a stopped run wrote" in caplog.text
    assert contents(folder) == contents(tmp_path / "whole/quants/llama")
    assert not [*tmp_path.rglob("*.unfinished")]


def test_a_stopped_file_is_removed_when_the_job_returns_to_its_earlier_one(gguf_of, tmp_path, monkeypatch):
    model = {"source": gguf_of("llama"), "presets": "Q4_0"}
    run_batch(write_job(tmp_path, model, **PLAIN))
    stop_after_a_commit(write_job(tmp_path, model | {"pure": True}, **PLAIN), monkeypatch)
    assert [*tmp_path.rglob("*.unfinished")]
    assert run_batch(write_job(tmp_path, model, **PLAIN)).files[0].reused
    assert not [*tmp_path.rglob("*.unfinished")]


@pytest.mark.full
@pytest.mark.parametrize("settings", [PLAIN, {"chunks": 1, "effort": "fast", "modelfile": True}])
def test_a_job_that_is_stopped_after_any_rename_goes_on(gguf_of, tmp_path, monkeypatch, settings):
    """Every file of a job gets its name by a rename, so these are all the states that it can leave."""
    model = {"source": gguf_of("llama"), "presets": "Q4_0", "split_max_size": "500kB"}
    run_batch(write_job(tmp_path / "whole", model, **settings))
    expected = contents(tmp_path / "whole/quants/llama")
    rename, round_file = os.replace, actions.quantize
    for last in count():
        home = tmp_path / str(last)
        job = write_job(home, model, **settings)
        renames = count()

        def stopping(source, target, home=home, renames=renames, last=last):
            number = next(renames) if Path(target).is_relative_to(home) else -1
            if number <= last:
                rename(source, target)
            if number >= last:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", stopping)
            run_batch(job)
            break
        is_written = any(home.glob("quants/**/*Q4_0-00001-*.gguf"))
        with monkeypatch.context() as patch:
            patch.setattr(actions, "quantize", None if is_written else round_file)
            assert statuses(run_batch(job)) == {"Q4_0": "ready"}
        assert contents(home / "quants/llama") == expected
        assert not [*home.rglob("*.unfinished")]
    assert last > 15


@pytest.mark.full
def test_one_files_gate_has_all_files_evaluated_on_all_of_the_text(gguf_of, folder, tmp_path):
    chats = [chat(PROSE[at : at + 600], "Yes.") for at in range(0, 7200, 600)]
    settings = {"calibration": "none", "text": json_lines(tmp_path / "chats.jsonl", chats)}
    model = {"source": gguf_of("llama"), "presets": "Q8_0", "chunks": 1}
    [sampled] = run_batch(write_job(tmp_path, model, **settings)).files
    assert sampled.sample.used < sampled.sample.available == 12
    assert f"from a sample of the text: {sampled.sample}." in (folder / "README.md").read_text()
    assert json.loads((folder / "report.json").read_text())["files"][0]["sample"]["available"] == 12

    model["variants"] = [{"name": "Q4_0", "preset": "Q4_0", "max_kld": 10}]
    files = run_batch(write_job(tmp_path, model, **settings)).files
    assert [(file.replies.replies, file.sample) for file in files] == [(12, None)] * 2
    assert "sample" not in (folder / "README.md").read_text()


def test_the_reports_commands_have_no_option_that_quantize_refuses(
    job, gguf_of, folder, tmp_path, monkeypatch
):
    run_batch(job(validate=False, seed=3))
    shutil.copy(gguf_of("llama"), tmp_path)
    monkeypatch.chdir(tmp_path)
    for file in json.loads((folder / "report.json").read_text())["files"]:
        done = CliRunner().invoke(commands, shlex.split(file["command"])[1:], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        name = f"llama-{file['name']}.gguf"
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_a_file_that_has_lost_its_model_is_flagged_and_not_recommended(job, folder, monkeypatch, caplog):
    close, far = run_batch(job()).files
    monkeypatch.setattr(gate, "_LOST_KLD", (close.validation.kld + far.validation.kld) / 2)
    assert [bool(file.warning) for file in run_batch(job()).files] == [False, True]
    assert "llama Q4_K_M: this file no longer behaves as its model" in caplog.text
    advice, _, table = (folder / "README.md").read_text().partition("## All files")
    assert "Q4_K_M" not in advice
    assert "Warning for Q4_K_M" in table


def test_no_modelfile_is_offered_while_its_projector_has_failed(vision_model, tmp_path):
    model = {"source": vision_model("idefics3"), "presets": "Q8_0", "modelfile": True}
    job = write_job(tmp_path, model, **PLAIN)
    folder = tmp_path / "quants/idefics3"
    folder.mkdir(parents=True)
    (folder / "mmproj-idefics3-F16.gguf").write_text("in the way")
    batch = run_batch(job)
    assert statuses(batch) == {"Q8_0": "ready", "mmproj": "failed"}
    assert not [name for name in uploaded(batch) if b"mmproj-" in (folder / name).read_bytes()]
    assert not list(folder.glob("*.Modelfile"))
    (folder / "mmproj-idefics3-F16.gguf").unlink()
    assert "idefics3-Q8_0.Modelfile" in uploaded(run_batch(job))


def card_commands(folder):
    """The lines under "Running it", by their program. The last for llama-server has a local file."""
    block = "".join(
        re.findall(r"(?s)```sh\n(.*?)```", (folder / "README.md").read_text().split("## All files")[0])
    )
    return {words[0]: words[1:] for words in map(shlex.split, block.splitlines())}


def test_a_card_offers_no_shards_to_ollama(gguf_of, folder, tmp_path):
    model = {"source": gguf_of("llama"), "presets": "Q8_0", "split_max_size": "1MB", "modelfile": True}
    run_batch(write_job(tmp_path, model, **PLAIN))
    assert [*card_commands(folder)] == ["llama-server"]


def ask(port, path, request=None):
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if request else "GET", path, request and json.dumps(request))
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("name", "settings", "path", "request_"),
    [
        (
            "bert",
            {"set": ["bert.pooling_type=1"]},
            "/v1/embeddings",
            {"input": [7] * 700},
        ),
        # A random model may write half of a UTF-8 character, for which the server gives an error.
        (
            "llama",
            {"split_max_size": "1MB"},
            "/completion",
            {"prompt": "Hello", "n_predict": 2, "grammar": "root ::= [a-z]+"},
        ),
    ],
)
def test_the_cards_lines_download_all_that_llama_server_needs_to_answer(
    llama, gguf_of, tmp_path, name, settings, path, request_
):
    model = {"source": gguf_of(name), "presets": "Q8_0", "repo": "me/model", **settings}
    folder = run_batch(write_job(tmp_path, model, **PLAIN)).files[0].path.parent
    lines = card_commands(folder)
    for file in lines["hf"][2:-2]:
        shutil.copy(folder / file, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [
        llama.folder / "llama-server",
        *lines["llama-server"],
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            until(lambda: server.poll() is not None or ask(port, "/health") == 200)
            assert ask(port, path, request_) == 200
        finally:
            server.kill()
