"""What earlier releases stored still opens.

Commit fdaf768 wrote the files in the folder of that name, from a tiny random Nemotron-H and an adapter for
its queries and keys. logits.npy has transformers' last logits for TOKENS, without and with that adapter.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.running import our_logits

import ggufsmith

TOKENS = [*range(100, 116)]
PROMPT = "The loop goes on and on"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("fdaf768"), tmp_path / "stored"))


def test_a_nemotron_file_and_its_adapter_give_their_model(out):
    plain, adapted = np.load("logits.npy")
    np.testing.assert_allclose(our_logits("nemotron.gguf", [TOKENS])[0, -1], plain, atol=0.005)
    ggufsmith.quantize_model("nemotron.gguf", out, preset="F32", lora="adapter.gguf", validate=False)
    np.testing.assert_allclose(our_logits(out, [TOKENS])[0, -1], adapted, atol=0.005)


@pytest.mark.full
def test_converting_a_nemotron_file_mends_it_for_the_newest_llama_cpp(newest, out):
    assert not ggufsmith.verify_model("nemotron.gguf").ok
    ggufsmith.convert_model("nemotron.gguf", out, type="f32")
    np.testing.assert_allclose(newest.logits(out, TOKENS)[-1], np.load("logits.npy")[0], atol=0.005)


def test_a_state_file_loads():
    def ids(**options):
        return ggufsmith.generate_text("nemotron.gguf", PROMPT, tokens=8, **options).sequences[0].ids

    assert ids(load_state="prompt.state") == ids()


def test_shards_a_recipe_and_an_imatrix_give_one_model(out):
    made = Path("quants/nemotron")
    options = {"recipe": made / "nemotron-Q4_0.recipe.toml", "imatrix": made / "nemotron.imatrix.gguf"}
    ggufsmith.quantize_model("nemotron.gguf", out, validate=False, **options)
    np.testing.assert_allclose(
        our_logits(out, [TOKENS]), our_logits("shard-00002-of-00002.gguf", [TOKENS]), atol=0.01
    )


def test_a_job_makes_its_files_again_and_keeps_what_was_changed():
    folder = Path("quants/nemotron")
    (folder / "README.md").write_text("mine")
    report = (folder / "report.json").read_bytes()
    [file] = ggufsmith.run_batch("job.toml").files
    assert (file.status, file.reused) == ("ready", False)
    assert (folder / "README.md").read_text() == "mine"
    assert (folder / "report.json").read_bytes() != report
