"""What a card says, and what becomes of one that its user has changed."""

import json
import re
import shutil

import pytest
import yaml
from support.jobs import contents, statuses, uploaded
from support.running import run

import ggufsmith
from ggufsmith.batch.merging import merged
from ggufsmith.evaluate.plot import Point, plot
from ggufsmith.formats.gguf_reader import read_gguf

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_fine_tunes_card_says_what_it_is_and_how_to_run_it(job, editable, tmp_path):
    source = editable().rename(tmp_path / "ticket-sorter")
    (source / "README.md").write_text(
        "---\nbase_model: org/base\nlanguage: [en, no]\n"
        "tags: [support, peft, 'base_model:adapter:/home/x']\n---\n"
    )
    ggufsmith.run_batch(job(source=source, repo="me/sorter-GGUF", modelfile=True))
    folder = tmp_path / "quants/ticket-sorter"
    metadata = read_gguf(folder / "ticket-sorter-Q8_0.gguf").metadata
    assert [metadata[f"general.{key}"].data for key in ("name", "languages", "tags")] == [
        "ticket-sorter",
        ["en", "no"],
        ["support"],
    ]
    _, front, text = (folder / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front) == {
        "base_model": "org/base",
        "base_model_relation": "finetune",
        "language": ["en", "no"],
        "pipeline_tag": "text-generation",
        "tags": ["gguf", "ggufsmith", "imatrix", "support"],
    }
    assert re.search(r"(?m)^\| 0\.0\d GiB \| \[Q8_0\]\(ticket-sorter-Q8_0.gguf\) \|$", text)
    running = re.search(
        r"hf download me/sorter-GGUF (\S+).gguf \1.Modelfile --local-dir .\nllama-server -m \1", text
    )
    assert f"({running[1]}.gguf)" in text.partition("## Which file")[2].partition("##")[0]
    assert "<|turn|>user\n{prompt}<|end|>" in text
    tail = json.loads((folder / "report.json").read_text())["files"][1]["validation"]["kld_percentiles"]["99"]
    assert f"| {tail:.4f} |" in text
    links = set(re.findall(r"\]\(([^):]+)\)", text))
    assert {"ticket-sorter.imatrix.gguf", "ticket-sorter-Q8_0.Modelfile"} <= links <= {*contents(folder)}


@pytest.mark.full
def test_the_published_job_makes_the_same_files(job, gguf_of, folder, tmp_path):
    variants = [{"name": "mine", "preset": "Q4_0", "tensor_types": ['attn_"?v=Q8_0'], "effort": "balanced"}]
    ggufsmith.run_batch(job(bpws=[5.5], variants=variants))
    (again := tmp_path / "again").mkdir()
    for path in (folder / "llama.job.toml", gguf_of("llama"), *tmp_path.glob("*.txt")):
        shutil.copy(path, again)
    assert str(tmp_path) not in (again / "llama.job.toml").read_text()
    assert set(statuses(ggufsmith.run_batch(again / "llama.job.toml")).values()) == {"ready"}
    assert contents(again / "quants/llama") == contents(folder)


def test_a_checkpoints_own_folder_is_not_named_where_the_job_names_another(job, editable, tmp_path):
    run = ggufsmith.run_batch(
        job(source=editable().rename(tmp_path / "acme-run"), folder="Sorter", presets="Q8_0")
    )
    assert read_gguf(run.files[0].path).metadata["general.name"].data == "Sorter"
    assert not [name for name, data in contents(tmp_path / "quants/Sorter").items() if b"acme-run" in data]


def test_the_users_text_stays_while_the_table_changes(job, folder, caplog):
    ggufsmith.run_batch(job(presets=["Q8_0"]))

    def edited(text):
        text = text.replace("tags:\n", "tags:\n- mine\n").replace(
            "## All files\n", "## All files\n\nTry them.\n"
        )
        return text.replace("GGUF\n", "GGUF\n\nFor tickets.\n", 1) + "\n## Thanks\n\nTo all.\n"

    card = folder / "README.md"
    card.write_bytes(edited(card.read_text()).replace("\n", "\r\n").encode())
    for presets in (["Q8_0", "Q4_0", "Q5_0"], ["Q8_0", "Q5_0"]):
        assert "README.md" in uploaded(ggufsmith.run_batch(job(presets=presets)))
        [plain] = (folder.parent / ".work").rglob("*/README.md/*/README.md")
        assert card.read_text() == edited(plain.read_text())
        assert ("[Q4_0]" in card.read_text()) == ("Q4_0" in presets)
    assert "README.md" not in caplog.text


def test_a_paragraph_that_the_user_changed_is_theirs():
    table = "| file | size |\n| --- | --- |\n"
    old = f"---\na: 1\n---\n\n# Title\n\n{table}| A | 1 |\n\nThe figures are old.\n\nGone soon.\n"
    new = f"---\nb: 2\n---\n\n# Title\n\nNew here.\n\n{table}| A | 2 |\n\nThe figures are new.\n"
    aligned = old.replace("| --- | --- |\n| A | 1 |", "| ---- | ---- |\n| A    | 1    |")
    assert merged(aligned, old, new) == (new, [])
    assert merged(new, old, new) == (new, [])
    text, kept = merged(old.replace("are old", "are mine").replace("a: 1", "a: 5"), old, new)
    assert text == new.replace("are new", "are mine").replace("b: 2", "a: 5")
    assert kept == ["---\na: 1\n---", "The figures are old."]


def test_files_with_the_same_weights_are_published_once(job, gguf_of, tmp_path):
    batch = ggufsmith.run_batch(job(source=gguf_of("odd"), presets=["IQ3_S", "Q8_0", "IQ3_XS"]))
    one, _, other = (read_gguf(file.path).tensors for file in batch.files)
    assert all((one[name].read_all() == other[name].read_all()).all() for name in one)
    assert [file.same_as for file in batch.files] == [None, None, "IQ3_S"]
    assert not [name for name in uploaded(batch) if "IQ3_XS" in name]
    assert "IQ3_XS would have the same weights as IQ3_S." in (tmp_path / "quants/odd/README.md").read_text()


def test_a_16_bit_file_does_not_stretch_the_plot():
    points = [Point("Q4", 100_000_000, 0.04, 4.5), Point("Q8", 180_000_000, 0.001, 8.5)]
    alone, beside = (
        plot("x", x, "svg").decode() for x in (points, [*points, Point("BF16", 340_000_000, 0, 16)])
    )
    labels = [set(re.findall("<!-- (.*) -->", text)) for text in (alone, beside)]
    assert labels[1] ^ labels[0] == {"BF16 is off the plot: 340 MB, 0.000000"}


def test_several_presets_make_a_ladder(gguf_of, tmp_path, out):
    flags = "--calibration", "none", "--no-validate", "--tensor-type", "attn_q=Q8_0"
    done = run("quantize", gguf_of("llama"), "-t", "q4_k_l,Q8_0", "-t", "Q4_0", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    made = contents(tmp_path / "quants/llama")
    assert {"README.md", "llama-Q4_K_L.gguf", "llama-Q8_0.gguf", "llama-Q4_0.gguf"} <= {*made}
    ends = {"token_embedding_type": "Q8_0", "output_tensor_type": "Q8_0", "tensor_types": "attn_q=Q8_0"}
    ggufsmith.quantize_model(
        gguf_of("llama"), out, preset="Q4_K_M", calibration="none", validate=False, **ends
    )
    assert made["llama-Q4_K_L.gguf"] == out.read_bytes()
    with pytest.raises(ggufsmith.OptionError, match="names one file"):
        ggufsmith.quantize_ladder(gguf_of("llama"), ["Q4_0", "Q8_0"], out)
