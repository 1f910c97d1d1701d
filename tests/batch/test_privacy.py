"""Nothing that is local to the user's machine is published."""

import json
import shutil
from dataclasses import replace

import pytest
from support.adapters import train
from support.chats import chat, json_lines
from support.checkpoints import edit_json
from support.ggufs import rewrite
from support.jobs import contents, statuses, uploaded, write_job
from support.texts import PROSE

import ggufsmith
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix, write_imatrix

pytestmark = pytest.mark.usefixtures("in_process")

MARK = "zyxcorp"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder, which also holds the cache."""
    folder = tmp_path / f"{MARK}-home"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(folder / f"{MARK}-cache"))
    return folder


def marked_chats(path, start):
    system = {"role": "system", "content": f"You work for {MARK}."}
    texts = [PROSE[at : at + 900] for at in range(start, start + 3600, 900)]
    return json_lines(path, [[system, *chat(f"{MARK}: {text}", f"Yes, {MARK}.")] for text in texts])


def multimodal_model(home, vision_model):
    folder = shutil.copytree(vision_model("idefics3"), home / f"{MARK}-vision")
    edit_json(folder / "config.json", {"_name_or_path": f"{MARK}/earlier-run"})
    card = f"---\nmodel_name: {MARK}-run\nlicense: other\nlicense_link: /{MARK}/terms\n---\n"
    (folder / "README.md").write_text(card)
    (folder / f"LICENSE-{MARK}.txt").write_text(MARK)
    return {"source": folder, "name": "Public", "presets": "Q8_0"}


def adapter_model(home, checkpoint, imatrix_of):
    """PEFT writes the base's relative path, which looks like a Hub id, into the config and the card."""
    base = shutil.copytree(checkpoint("llama"), home / "clients" / MARK).relative_to(home)
    adapter = home / f"{MARK}-out/checkpoint-26"
    train(base, adapter)
    assert f"base_model: clients/{MARK}" in (adapter / "README.md").read_text()
    imatrix = replace(read_imatrix(imatrix_of("llama")), datasets=(f"/{MARK}/chats.txt",))
    write_imatrix(imatrix, home / f"{MARK}.imatrix.gguf")
    template = home / f"{MARK}.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[assistant] ")
    recipe = home / f"{MARK}.recipe.toml"
    ggufsmith.quantize_model(base, preset="Q5_0", dry_run=True, save_recipe=recipe)
    files = {"imatrix": f"{MARK}.imatrix.gguf", "chat_template": template, "recipes": [recipe]}
    return {"source": adapter, "folder": "Tuned", "presets": "Q4_0", **files}


def gguf_model(home, gguf_of, adapter):
    """llama.cpp's converter cuts a folder's name into three keys."""

    def name_for_folder(metadata, _):
        for key in ("name", "basename", "finetune"):
            metadata.put(f"general.{key}", MARK)

    path = home / f"{MARK}.gguf"
    rewrite(gguf_of("llama"), path, name_for_folder)
    lora = ggufsmith.convert_model(adapter, home / f"{MARK}-lora.gguf", adapter_only=True).path
    return {"source": path, "folder": "Renamed", "presets": "Q4_0", "lora": f"{lora}:0.5"}


@pytest.mark.full
def test_a_job_with_a_mark_in_every_local_name_and_text_publishes_no_mark(
    home, vision_model, checkpoint, gguf_of, imatrix_of
):
    tuned = adapter_model(home, checkpoint, imatrix_of)
    models = multimodal_model(home, vision_model), tuned, gguf_model(home, gguf_of, tuned["source"])
    job = write_job(
        home,
        *models,
        output=f"{MARK}-quants",
        calibration=marked_chats(home / f"{MARK}-chats.jsonl", 0),
        text=marked_chats(home / f"{MARK}-held-out.jsonl", 9000),
        chunks=1,
        effort="fast",
        modelfile=True,
    )
    batch = ggufsmith.run_batch(job.rename(home / f"{MARK}.toml"))
    assert [file.error for file in batch.files] == [None] * 5
    published = {}
    for folder in {file.path.parent for file in batch.files}:
        published |= {f"{folder.name}/{name}": data for name, data in contents(folder).items()}
    marked = [name for name, data in published.items() if MARK.encode() in name.encode() + data.lower()]
    assert marked == []
    assert {"Public/mmproj-Public-F16.gguf", "Tuned/Tuned-recipe.Modelfile"} <= published.keys()
    assert [command.split()[2] for command in batch.uploads] == ["Public-GGUF", "Tuned-GGUF", "Renamed-GGUF"]


def test_a_cards_base_model_that_is_a_local_folder_is_not_taken_for_a_hub_id(home, editable, out):
    (home / "clients" / MARK).mkdir(parents=True)
    source = editable()
    (source / "README.md").write_text(f"---\nbase_model: [clients/{MARK}, org/base]\n---\n")
    metadata = read_gguf(ggufsmith.convert_model(source, out).path).metadata
    urls = [value.data for key, value in metadata.items() if key.endswith(".repo_url")]
    assert urls == ["https://huggingface.co/org/base"]


def test_a_modelfile_has_the_system_prompt_that_the_job_gives(job, folder):
    for system in ("Be brief.", "Be kind."):
        batch = ggufsmith.run_batch(job(presets="Q8_0", validate=False, modelfile=True, system=system))
        assert statuses(batch) == {"Q8_0": "ready"}
        assert "llama-Q8_0.Modelfile" in uploaded(batch)
        assert f'SYSTEM """{system}"""' in (folder / "llama-Q8_0.Modelfile").read_text()
    assert "--system 'Be kind.'" in json.loads((folder / "report.json").read_text())["files"][0]["command"]
