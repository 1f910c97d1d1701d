"""GGUF files and datasets on the Hub, against a stand-in."""

import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import pytest
from support.hub import point_at, serve
from support.jobs import write_job
from support.texts import PROSE

import ggufsmith
from ggufsmith.pipeline import hub_texts

ROUGH = {"calibration": "none", "validate": False}
SAMPLE = 200_000


@pytest.fixture
def on_the_hub(monkeypatch, tmp_path, request):
    """Serves the folder `repo` under a name, and gives the traffic."""
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub_texts, "_LEAST_SAMPLE", SAMPLE)

    def start(name):
        serving = serve(tmp_path / "repo", name)
        address, traffic = serving.__enter__()
        request.addfinalizer(lambda: serving.__exit__(None, None, None))
        point_at(monkeypatch, address, tmp_path / "hf")
        return traffic

    return start


def test_a_tag_names_a_gguf_wherever_a_model_goes(on_the_hub, gguf_of, tmp_path, out):
    def quantized(name, **options):
        return ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "repo" / name, **ROUGH, **options)

    mine = quantized("tiny-Q4_0.gguf", preset="Q4_0")
    sharded = quantized("tiny-Q8_0.gguf", preset="Q8_0", split_max_size="500kB")
    quantized("tiny-BF16.gguf", preset="BF16")
    quantized("tiny-F16.gguf", preset="F16")
    traffic = on_the_hub("rival/tiny-GGUF")

    names = ["rival/tiny-GGUF:q4_0", "hf.co/rival/tiny-GGUF:Q8_0"]
    theirs, shards, ours = ggufsmith.compare_models([*names, mine.path], gguf_of("llama"), chunks=1).models
    assert (theirs.name, theirs.size, theirs.validation) == (names[0], ours.size, ours.validation)
    assert shards.size == sharded.size
    assert sorted(traffic) == [mine.path.name, *(path.name for path in sharded.files)]
    assert {x.type for x in ggufsmith.inspect_model("rival/tiny-GGUF:F16").tensors} == {"F16", "F32"}
    assert ggufsmith.verify_model("https://huggingface.co/rival/tiny-GGUF/blob/main/tiny-Q4_0.gguf").ok
    assert (
        ggufsmith.quantize_model("rival/tiny-GGUF:BF16", preset="Q5_0", **ROUGH).path.name == "tiny-Q5_0.gguf"
    )
    with pytest.raises(ggufsmith.OptionError, match="cannot be edited in place"):
        ggufsmith.edit_model(names[0], in_place=True, name="Mine")
    with pytest.raises(ggufsmith.InputError, match="no GGUF file for Q2_K") as refused:
        ggufsmith.inspect_model("rival/tiny-GGUF:Q2_K")
    assert "tiny-Q8_0.gguf" in refused.value.hint


def passages(marker, count):
    """Texts that compress little."""
    words = PROSE.split()
    chance = random.Random(marker)
    return [f"{marker} {number} " + " ".join(chance.choices(words, k=150)) for number in range(count)]


def save(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pyarrow.table({"text": texts})
        options = {"row_group_size": 2000, "data_page_size": 1 << 14, "write_batch_size": 16}
        pyarrow.parquet.write_table(table, path, use_dictionary=False, **options)
        return
    records = [{"text": text} for text in texts]
    content = {
        ".jsonl": "".join(f"{json.dumps(record)}\n" for record in records),
        ".json": json.dumps(records),
        ".csv": "text\n" + "".join('"{}"\n'.format(text.replace('"', '""')) for text in texts),
        ".txt": "\n\n".join(texts),
    }[path.suffixes[0]].encode()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".jsonl.gz", ".json", ".csv", ".txt"])
def test_only_a_sample_of_the_right_split_is_downloaded(on_the_hub, tmp_path, suffix):
    for shard in range(2):
        save(tmp_path / f"repo/data/train-0000{shard}{suffix}", passages(f"TRAIN{shard}", 4000))
    save(tmp_path / f"repo/data/test{suffix}", passages("TEST", 20))
    (tmp_path / "repo/README.md").write_text("A dataset.")
    traffic = on_the_hub("datasets/org/prose")

    def sample(purpose):
        [path] = hub_texts.local_texts("org/prose", purpose, 1)
        return str(pyarrow.parquet.read_table(path).to_pylist()) if suffix == ".parquet" else path.read_text()

    calibration = sample("calibration")
    assert all(f"TRAIN{shard} 3 " in calibration for shard in range(2))
    assert "TEST" not in calibration
    assert len(calibration) > SAMPLE / 2
    assert traffic.ranged_bytes < sum(path.stat().st_size for path in (tmp_path / "repo/data").iterdir()) / 3
    assert sample("validation").count("TEST") == 20
    traffic.ranges.clear()
    assert (sample("calibration"), traffic.ranges, traffic) == (calibration, [], [])


def test_a_job_makes_the_file_of_quantize_and_does_not_publish_the_name(on_the_hub, gguf_of, tmp_path, out):
    save(tmp_path / "repo/secret/train.parquet", passages("TRAIN", 50))
    save(tmp_path / "repo/secret/test.parquet", passages("TEST", 50))
    save(tmp_path / "repo/other/train.parquet", passages("OTHER", 5))
    on_the_hub("datasets/org/prose")
    with pytest.raises(ggufsmith.InputError, match="several subsets: other, secret"):
        ggufsmith.quantize_model(gguf_of("llama"), out, calibration="org/prose")
    with pytest.raises(ggufsmith.InputError, match="not a file, a folder or a dataset"):
        ggufsmith.quantize_model(gguf_of("llama"), out, text="org/typo")

    options = {"calibration": "hf://datasets/org/prose/secret", "text": "org/prose/secret", "chunks": 1}
    alone = ggufsmith.quantize_model(gguf_of("llama"), out, preset="Q4_0", **options)
    [file] = ggufsmith.run_batch(
        write_job(tmp_path, {"source": gguf_of("llama"), "presets": "Q4_0"}, **options)
    ).files
    assert (file.path.read_bytes(), file.validation) == (out.read_bytes(), alone.validation)
    assert ggufsmith.quantize_ladder(gguf_of("llama"), dry_run=True, **options).files[0].status != "failed"
    assert not any(b"secret" in path.read_bytes() for path in file.path.parent.iterdir())


def test_all_of_a_large_dataset_is_refused_before_any_download(
    on_the_hub, gguf_of, monkeypatch, tmp_path, out
):
    save(tmp_path / "repo/train.jsonl", passages("TRAIN", 50))
    traffic = on_the_hub("datasets/org/prose")
    monkeypatch.setattr("ggufsmith.data.hub_samples._MOST_BYTES", 1000)
    with pytest.raises(ggufsmith.OptionError, match="the limit is"):
        ggufsmith.compute_imatrix(gguf_of("llama"), out, texts="org/prose")
    assert not traffic.ranges
