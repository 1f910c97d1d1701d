"""What commit 1a89dfd stored still opens.

That commit wrote the files in the folder of its name, from a tiny random glm-dsa, whose state file also holds
an indexer's cache. Its job has a key without effect, which that commit accepted.
"""

import json
import shutil
from pathlib import Path

import pytest
from support.ggufs import stored

import ggufsmith

MODEL = "indexed.gguf"
MADE = Path("quants/indexed")


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("1a89dfd"), tmp_path / "stored"))


def test_a_model_gives_the_probabilities_of_its_base_file():
    score = ggufsmith.measure_perplexity(MODEL, kl_divergence_base="base.bin", kl_divergence=True)
    assert score.ppl == pytest.approx(1138.8635, rel=1e-5)
    assert score.kld < 1e-5


def test_a_state_file_loads():
    def written(**options):
        return ggufsmith.generate_text(MODEL, "The loop goes on and on", tokens=8, **options).sequences

    assert written(load_state="prompt.state") == written()


def test_a_recipe_gives_its_types_again_and_an_imatrix_fits(out):
    def types(path):
        return {name: type for name, (type, _) in stored(path).items()}

    recipe = MADE / "indexed-Q4_0.recipe.toml"
    ggufsmith.quantize_model(MODEL, out, recipe=recipe, chunks=1, validate=False)
    assert types(out) == types(MADE / "indexed-Q4_0.gguf")
    imatrix = MADE / "indexed.imatrix.gguf"
    assert (
        ggufsmith.quantize_model(MODEL, out, recipe=recipe, imatrix=imatrix, force=True).validation.kld < 0.01
    )


def test_a_job_takes_the_files_of_its_receipts_for_its_own(caplog):
    earlier = json.loads((MADE / "report.json").read_text())
    [file] = ggufsmith.run_batch("job.toml").files
    assert file.status == "ready"
    assert "`context` in the job has no effect" in caplog.text
    # The file is made again by today's method, which must be no worse.
    assert 0.95 < file.validation.kld / earlier["files"][0]["validation"]["kld"] <= 1.001
