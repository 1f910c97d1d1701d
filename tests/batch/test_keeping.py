"""A job's files are of the inputs that it planned with, and it loses and leaks nothing of the user's."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from support.checkpoints import edit_json, edit_weights
from support.jobs import contents, statuses, uploaded

from ggufsmith import quantize_model, run_batch
from ggufsmith.batch.local import Local
from ggufsmith.formats.imatrix import read_imatrix, write_imatrix

pytestmark = pytest.mark.usefixtures("in_process")

CHANGES = {
    "weights": lambda home: edit_weights(home / "llama", lambda x: x["lm_head.weight"].neg_()),
    "config": lambda home: edit_json(home / "llama/config.json", {"rms_norm_eps": 0.01}),
    "text": lambda home: (home / "calibration.txt").write_text("Something else. " * 900),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_input_that_changes_between_two_steps_is_named(job, editable, tmp_path, out, monkeypatch, change):
    def run(self, step):
        if step.name.endswith("write Q4_K_M"):
            CHANGES[change](tmp_path)
        return perform(self, step)

    source, path, perform = editable(), job(source="llama", validate=False), Local.run
    with monkeypatch.context() as patch:
        patch.setattr(Local, "run", run)
        late = run_batch(path).files[1]
    assert "changed while the job was running" in late.error
    assert not list(tmp_path.glob("quants/**/*Q4_K_M.gguf"))
    options = {"calibration": tmp_path / "calibration.txt", "effort": "fast", "validate": False}
    for file in run_batch(path).files:
        calibrated = options | {"chunks": 1} if file.name == "Q4_K_M" else {"validate": False}
        quantize_model(source, out, preset=file.name, force=True, **calibrated)
        assert file.path.read_bytes() == out.read_bytes()


@pytest.mark.parametrize(
    "name", ["llama-Q4_K_M.recipe.toml", "llama-Q4_K_M.Modelfile", "report.json", "SHA256SUMS", "quality.png"]
)
@pytest.mark.full
def test_a_small_file_that_the_user_changed_is_never_replaced_or_removed(job, folder, name):
    run_batch(job(presets="Q4_K_M", modelfile=True))
    (folder / name).write_bytes(changed := (folder / name).read_bytes() + b"\n# mine\n")
    for settings in ({}, {"pure": True}, {"modelfile": False, "validate": False}, {"max_kld": 0}):
        assert run_batch(job(**{"presets": "Q4_K_M", "modelfile": True} | settings)).files[0].error is None
        assert (folder / name).read_bytes() == changed


def test_a_model_that_the_user_changed_is_replaced_only_by_force(job, folder):
    made = (path := run_batch(job(presets="Q8_0")).files[0].path).read_bytes()
    path.write_bytes(changed := made[:-1] + bytes([made[-1] ^ 1]))
    assert "was changed after the job made it" in run_batch(job(presets="Q8_0")).files[0].error
    assert path.read_bytes() == changed
    assert run_batch(job(presets="Q8_0"), force=True).files[0].path.read_bytes() == made


def test_a_good_file_stays_when_its_successor_misses_the_gate(job, folder):
    good = (file := run_batch(job(presets="Q8_0")).files[0]).path.read_bytes()
    batch = run_batch(job(presets="Q8_0", tensor_types="ffn=Q4_0", max_kld=2 * file.validation.kld))
    assert (statuses(batch), file.path.read_bytes()) == ({"Q8_0": "rejected"}, good)


def test_the_upload_lists_what_the_job_made_and_holds_no_local_name(
    job, editable, imatrix_of, folder, tmp_path
):
    for name in ("LICENSE.txt", "license_key.env", "LICENSE-of-acme.txt"):
        (tmp_path / name).write_text("terms" if name == "LICENSE.txt" else "acme")
    source = editable()
    for path in tmp_path.glob("[lL][iI]*"):
        path.rename(source / path.name)
    shutil.copy(tmp_path / "held-out.txt", tmp_path / "acme-mails.txt")
    shutil.copy(tmp_path / "calibration.txt", tmp_path / "acme-chats.txt")
    imatrix = replace(read_imatrix(imatrix_of("llama")), datasets=("/home/acme/chats.txt",))
    write_imatrix(imatrix, tmp_path / "acme.gguf")
    run_batch(job(source="llama", presets="Q5_0"))
    settings = {"text": "acme-mails.txt", "calibration": "acme-chats.txt", "imatrix": "acme.gguf"}
    variants = [
        {"name": "b", "preset": "Q4_0", "effort": "balanced"},
        {"preset": "Q2_K", "name": "c", "max_kld": 0},
    ]
    names = uploaded(run_batch(job(source="llama", presets="Q4_K_M", variants=variants, **settings)))
    assert names == {
        *(f"llama-{name}.{kind}" for name in ("Q4_K_M", "b") for kind in ("gguf", "recipe.toml")),
        *("llama.imatrix.gguf", "LICENSE.txt", "README.md", "report.json", "quality.png", "SHA256SUMS"),
        "llama.job.toml",
    }
    files = contents(folder)
    assert [name for name in names if b"acme" in files[name] or os.fsencode(tmp_path) in files[name]] == []


def test_the_card_states_differences_and_no_claim_for_llama_cpp_that_fails(job, editable, tmp_path):
    editable("gptj")
    assert "--accept-difference model_type" in run_batch(job(source="gptj", presets="Q8_0")).files[0].hint
    run_batch(job(source="gptj", presets="Q8_0", accept_differences="model_type"))
    files = contents(tmp_path / "quants/gptj")
    assert b"for llama.cpp" not in files["README.md"]
    assert b"llama.cpp does not load gptj" in files["README.md"]
    assert b"--accept-difference model_type" in files["report.json"]
    assert json.loads(files["report.json"])["in_llama_cpp"] is False
