import inspect
import re

import pytest

import ggufsmith
from ggufsmith import InputError, UnsupportedError
from ggufsmith.batch.job import read_job
from ggufsmith.batch.settings import FILE, MODEL, TARGETS

JOB = """output = "quants"
calibration = ["texts/a é.txt"]
chunks = 64
effort = "best"

[[models]]
source = "org/model"
presets = ["Q8_0", "Q4_K_M"]
sizes = ["90MB"]
effort = "fast"

[[models.variants]]
name = "Q4_K_L"
preset = "Q4_K_M"
token_embedding_type = "Q8_0"
effort = "balanced"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return read_job(tmp_path / "job.toml")

    return read


def test_settings_reach_down_and_paths_start_at_the_job(read, tmp_path):
    job = read(JOB)
    [model] = job.models
    assert (job.output, model.name, model.repo) == (tmp_path / "quants", "model", "model-GGUF")
    assert model.options == {"calibration": [str(tmp_path / "texts/a é.txt")], "chunks": 64}
    assert {variant.label: variant.options for variant in model.variants} == {
        "Q8_0": {"preset": "Q8_0", "effort": "fast"},
        "Q4_K_M": {"preset": "Q4_K_M", "effort": "fast"},
        "90MB": {"size": "90MB", "effort": "fast"},
        "Q4_K_L": {"preset": "Q4_K_M", "effort": "balanced", "token_embedding_type": "Q8_0"},
    }


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\r\n", "utf-16"),
        ('["texts/a é.txt"]', "'texts/a é.txt'", "utf-8"),
        ('"Q4_K_M"', '" q4_k_m"', "utf-8"),
        ('"fast"', '"Fast"', "utf-8"),
        ("token_embedding_type", "Token-Embedding-Type", "utf-8"),
        ('[[models.variants]]\nname = "Q4_K_L"', "[models.variants.Q4_K_L]", "utf-8"),
        ("[[models]]", "[models]", "utf-8"),
        ("output", "version = 1\noutput", "utf-8"),
    ],
)
def test_other_ways_to_save_or_type_it_give_the_same_job(read, old, new, encoding):
    assert read(JOB.replace(old, new), encoding) == read(JOB)


@pytest.mark.parametrize(
    ("old", "new", "message", "hint"),
    [
        ("chunks", "chunck", "the job has the unknown key 'chunck'", "Did you mean chunks"),
        ("presets", "preset", "model 1 has the unknown key 'preset'", "Did you mean presets"),
        ("sizes", "output", "unknown key 'output'", "before the first"),
        (
            "token_embedding_type",
            "text",
            "a variant of model 1 has the unknown key 'text'",
            "before the first",
        ),
        ("chunks = 64", 'seed = "64"', "seed in the job is '64'", "whole number"),
        ('"90MB"', "4.5", "sizes in model 1 is 4.5", "such as 4.5GB"),
        ("= 64", "= true", "chunks in the job is True", "whole number"),
        ('"Q8_0", ', '"Q8_O", ', "Q8_O", "Q8_0"),
        ('"Q8_0", ', '"q4_k_m", ', "two files named Q4_K_M", "Drop one"),
        ("90MB", "4,5GB", "a comma", "4.5GB"),
        ('"fast"', '"quick"', "effort cannot be 'quick'", "fast"),
        ('source = "org/model"', "", "model 1 has no source", "source ="),
        ('"Q4_K_L"', '"../Q4_K_L"', "has the name '../Q4_K_L'", "letters"),
        ('preset = "Q4_K_M"', 'preset = "Q4_K_M"\nbpw = 4', "has preset and bpw", "one of"),
        ("texts/a", r"texts\b", "calibration in the job is", "backslash"),
        ("texts/a", r"C:\Users", "not valid TOML", "Windows"),
        (
            "[[models]]",
            '[[models]]\nsource = "other/model"\n[[models]]',
            "share the folder model",
            "folder =",
        ),
        ('"Q4_K_L"', '"Imp-Q4_K_M"', "`-hf REPO:Q4_K_M` would take the file Imp-Q4_K_M", "Name the variants"),
        ("sizes", 'folder = "../up"\nsizes', "cannot name the folder", "another"),
    ],
)
def test_a_mistake_is_named(read, old, new, message, hint):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        read(JOB.replace(old, new))
    assert hint in refusal.value.hint
    assert "job.toml" in str(refusal.value)


def test_a_setting_may_serve_only_some_files_or_be_turned_off_below(read):
    top = 'context = 8192\nsystem = "Hi."\ntext = "a.txt"\nchunks = 64'
    text = JOB.replace("chunks = 64", top).replace("sizes", 'validate = false\nfits = "8GB"\nsizes')
    [model] = read(text + "modelfile = true").models
    assert "text" not in model.options
    assert [variant.label for variant in model.variants if "context" in variant.options] == ["fit8GB"]
    assert [variant.label for variant in model.variants if "system" in variant.options] == ["Q4_K_L"]


def test_a_later_version_is_refused(read):
    with pytest.raises(UnsupportedError, match="version 2"):
        read("version = 2\n" + JOB)


def test_a_job_can_say_all_that_quantize_can():
    of_the_run = {"model", "output", "save_recipe", "dry_run", "threads", "device", "memory", "force"}
    of_the_run |= {"stream", "tokenizer", "ladder", "upload", "delete_uploaded"}
    of_the_run |= {"repo", "private"}  # which a job has apart from these options
    of_the_run |= {"mtp_only", "drafts_for"}  # a job's files are models, and `mtp_file` adds their drafter
    assert {*MODEL, *FILE, *TARGETS} == {*inspect.signature(ggufsmith.quantize_model).parameters} - of_the_run


@pytest.mark.parametrize(
    ("old", "new", "setting"),
    [
        ("chunks = 64", "context = 8192", "`context` in the job"),
        ("chunks = 64", 'system = "Hi."', "`system` in the job"),
        ("chunks = 64", 'text = "a.txt"\nvalidate = false', "`text` in the job"),
        ("chunks = 64", "validation_chunks = 2\nvalidate = false", "`validation_chunks` in the job"),
        ('["texts/a é.txt"]', '"none"\nvalidate = false', "`chunks` in the job"),
        ('calibration = ["texts/a é.txt"]', "parse_special = true", "`parse_special` in the job"),
        ('"org/model"', '"./model"\nrevision = "v2"', "`revision` in model 1"),
        ('effort = "fast"', 'effort = "best"\nimatrix = "a.gguf"', "`imatrix` in model 1"),
        ('preset = "Q4_K_M"', 'bpw = 4\ntypes = "preset"', "`types` in the variant Q4_K_L of model 1"),
    ],
)
def test_a_stored_job_with_an_unused_setting_opens_and_names_it(read, caplog, old, new, setting):
    assert read(JOB.replace(old, new)).models
    assert f"{setting} has no effect" in caplog.text
