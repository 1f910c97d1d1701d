"""Layers for multi-token prediction. transformers does not run them, so llama.cpp's drafts are the oracle."""

import functools
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_weights
from support.drafters import echoing, with_mtp
from support.ggufs import rewrite
from support.hub import point_at, serve
from support.jobs import write_job
from support.layouts import only_mtp, only_trunk, rotated
from support.running import our_logits

import ggufsmith
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.acceptance import acceptance
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.mtp import add_mtp_layers
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.planner import Overrides, make_plan
from ggufsmith.quant.presets import PRESETS
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.model import Model

TOKENS = torch.randint(800, (1, 60), generator=torch.Generator().manual_seed(0))
KEPT = (
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen4exp",
    "glm4moe",
    "glm-dsa",
    "deepseek3",
    "deepseek32",
    "hy_v3",
    "nemotron_h_moe",
)


def our_drafts(path):
    model = Model(open_model(path), CpuOps(1, False), F32)
    batch = TokenBatch.whole(TOKENS)
    x = model.embed(batch)
    for depth in range(model.depth + 1):
        x = model.layer(depth)(x, batch)
    own = f"blk.{model.depth}.nextn.shared_head_head.weight"
    head = model.weights(own if own in model.source.tensors else model.head_name, 0, 1024)
    return (model.head_input(x[:-1, :256]) @ head.T).numpy()


@pytest.mark.full
@pytest.mark.parametrize("name", KEPT)
def test_our_drafts_are_llama_cpps_and_calibration_brings_them_closer(newest, editable, text, out, name):
    file = ggufsmith.convert_model(with_mtp(editable(name), name), out.with_name("whole.gguf")).path
    expected = newest.draft_logits(file, TOKENS[0].tolist())
    assert np.abs(our_drafts(file) - expected).max() < 0.005

    def error(**options):
        """With only the MTP layer rounded, on the calibration's own text."""
        layer = open_model(file).metadata
        tokens = ggufsmith.tokenize_file(file, text)[:500]
        last = layer[f"{layer.architecture}.block_count"].data - 1
        types = [rf"^blk\.{last}\.=Q4_0"]
        ggufsmith.quantize_model(
            file, out, preset="F32", tensor_types=types, validate=False, force=True, **options
        )
        return np.median(
            np.square(newest.draft_logits(out, tokens) - newest.draft_logits(file, tokens)).mean(1)
        )

    assert error(calibration=text, chunks=8) < 0.9 * error(calibration="none")


@pytest.mark.parametrize("name", ["qwen35", pytest.param("glm4moe", marks=pytest.mark.full)])
def test_they_change_nothing_else_and_are_in_an_imatrix(
    evaluator, editable, gguf_of, text, tmp_path, caplog, name
):
    folder = with_mtp(editable(name), name)
    plain = open_model(gguf_of(name))
    kept = ggufsmith.convert_model(folder, tmp_path / "kept.gguf").path
    evaluator.agrees(kept, functools.partial(our_logits, gguf_of(name)))
    assert torch.equal(our_logits(kept, TOKENS), our_logits(gguf_of(name), TOKENS))
    for index, source in enumerate((folder, kept)):
        dropped = open_model(ggufsmith.convert_model(source, tmp_path / str(index), mtp=False).path)
        assert dropped.tensors.keys() == plain.tensors.keys()
        assert dropped.metadata.keys() == plain.metadata.keys()
        assert dropped.metadata[f"{name}.block_count"].data == 2

    imatrices = [
        ggufsmith.compute_imatrix(x, tmp_path / x.name[::-1], texts=text, chunks=1).path
        for x in (kept, gguf_of(name))
    ]
    assert [b"blk.2.attn_q.weight" in path.read_bytes() for path in imatrices] == [True, False]
    options = {"validate": False, "force": True}
    for target in (
        {"preset": "IQ2_XXS", "imatrix": imatrices[1], "effort": "fast"},
        {"bpw": 3.5, "calibration": text, "chunks": 1, "effort": "best"},
    ):
        file = ggufsmith.quantize_model(kept, tmp_path / "small.gguf", **target, **options)
        assert {t.type for t in file.tensors if t.name == "blk.2.attn_q.weight"} == {"Q4_K"}
        assert np.isfinite(evaluator.llama.log_probs(file.path, text)[1]).all()
    ggufsmith.quantize_model(
        kept, tmp_path / "small.gguf", imatrix=imatrices[0], mtp=False, effort="fast", **options
    )
    assert "lacks" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3next", "deepseek3", "nemotron_h_moe"])
def test_without_them_a_file_is_for_older_builds(editable, gguf_of, out, caplog, name):
    caplog.set_level(logging.INFO)
    folder = with_mtp(editable(name), name)
    assert ggufsmith.convert_model(folder, out, mtp=False).path.read_bytes() == gguf_of(name).read_bytes()
    open_model(folder)
    assert "--no-mtp leaves them out" in caplog.text


def test_a_layer_that_the_config_omits_is_not_taken_for_an_mtp_layer(editable):
    folder = editable("deepseek3")
    edit_json(folder / "config.json", {"num_hidden_layers": 1})
    with pytest.raises(ggufsmith.InputError, match=r"config does not use: model\.layers\.1\."):
        open_model(folder)


@pytest.fixture
def separate_files(editable, tmp_path):
    """A model with its MTP layer, that layer alone, and the rest alone."""

    def make(name):
        whole = ggufsmith.convert_model(with_mtp(editable(name), name), tmp_path / "whole.gguf").path
        drafter = rewrite(whole, tmp_path / "mtp-model.gguf", only_mtp)
        return whole, drafter, rewrite(whole, tmp_path / "trunk.gguf", only_trunk)

    return make


def test_a_file_of_mtp_layers_alone_is_quantized_and_sound(separate_files, text, out):
    whole, drafter, trunk = separate_files("qwen35")
    file = ggufsmith.quantize_model(drafter, out)
    assert {t.type for t in file.tensors if t.name == "blk.2.attn_q.weight"} == {"Q4_K"}
    for model in (out, trunk):
        assert ggufsmith.verify_model(model, reference=whole).ok
    assert torch.equal(our_logits(trunk, TOKENS), our_logits(whole, TOKENS))

    refused = out.with_name("refused.gguf")
    for options in ({"calibration": text}, {"bpw": 6}, {"max_kld": 1}, {"mtp": False}):
        with pytest.raises(ggufsmith.OptionError, match="holds only MTP layers"):
            ggufsmith.quantize_model(drafter, refused, **options)
    with pytest.raises(ggufsmith.OptionError, match="holds only MTP layers"):
        ggufsmith.generate_text(drafter, "a")
    assert [*out.parent.iterdir()] == [out]

    rewrite(drafter, refused, lambda _, tensors: tensors.pop("blk.2.attn_k.weight"))
    assert not ggufsmith.verify_model(refused).ok


@pytest.mark.full
@pytest.mark.parametrize("name", KEPT)
def test_a_file_of_mtp_layers_gets_llama_quantizes_types_and_drafts(newest, separate_files, text, out, name):
    whole, drafter, trunk = separate_files(name)
    source = read_gguf(ggufsmith.convert_model(drafter, out, type="f16").path)
    for preset in (PRESETS[key] for key in ("Q4_K_M", "Q4_K_S", "Q3_K_M", "Q2_K", "IQ4_XS", "Q5_K_M")):
        plan = make_plan(source, preset, Overrides(), has_imatrix=False).tensors
        assert {key: x.type.name for key, x in plan.items()} == newest.planned_types(out, preset.file_type)

    tokens = TOKENS[0].tolist()
    expected = newest.draft_logits(whole, tokens)
    for index, model in enumerate((whole, trunk)):
        imatrix = ggufsmith.compute_imatrix(model, out.with_name(str(index)), texts=text, chunks=1).path
        ggufsmith.quantize_model(drafter, out, preset="Q6_K", imatrix=imatrix, force=True)
        assert np.median(np.abs(newest.draft_logits(whole, tokens, out) - expected)) < 0.1 * expected.std()
        assert ggufsmith.verify_model(out, reference=whole).ok


@pytest.mark.full
def test_mtp_layers_that_we_do_not_run_are_no_fault(gguf_of, out):
    def add_a_layer(metadata, tensors):
        add_mtp_layers(metadata, 1)
        tensors["blk.3.nextn.enorm.weight"] = tensors["blk.0.attn_norm.weight"]

    rewrite(gguf_of("deepseek4"), out, add_a_layer)
    assert torch.equal(our_logits(out, TOKENS), our_logits(gguf_of("deepseek4"), TOKENS))
    assert ggufsmith.verify_model(out).ok


@pytest.mark.full
def test_dropping_rotated_mtp_layers_drops_their_names(newest, separate_files, tmp_path, out):
    whole, *_ = separate_files("qwen35")
    file = rewrite(whole, tmp_path / "rotated.gguf", rotated(embedding=True))
    tokens = TOKENS[0].tolist()
    assert np.abs(our_drafts(file) - newest.draft_logits(file, tokens)).max() < 0.005
    ggufsmith.convert_model(file, out, mtp=False)
    assert np.abs(newest.logits(out, tokens) - newest.logits(whole, tokens)).max() < 0.005


@pytest.mark.full
@pytest.mark.parametrize("name", KEPT)
def test_mtp_only_writes_a_file_that_drafts_as_the_whole_model(newest, editable, gguf_of, tmp_path, name):
    folder = with_mtp(editable(name), name)
    whole = ggufsmith.convert_model(folder, tmp_path / "whole.gguf").path
    drafter = ggufsmith.convert_model(folder, tmp_path, mtp_only=True).path
    assert drafter.name == f"mtp-{folder.name}-F32.gguf"
    assert drafter.read_bytes() == rewrite(whole, tmp_path / "cut.gguf", only_mtp).read_bytes()
    tokens = TOKENS[0].tolist()
    expected = newest.draft_logits(whole, tokens)
    assert np.array_equal(newest.draft_logits(gguf_of(name), tokens, drafter), expected)

    file = ggufsmith.quantize_model(folder, tmp_path, mtp_only=True, preset="Q6_K", chunks=1)
    found = newest.draft_logits(gguf_of(name), tokens, file.path)
    assert np.median(np.abs(found - expected)) < 0.1 * expected.std()
    assert file.acceptance.same_draft > 0.7
    assert ggufsmith.verify_model(file.path, reference=folder).ok


@pytest.mark.full
def test_acceptance_counts_what_llama_cpp_would_accept(newest, editable, tmp_path):
    folder = echoing(editable("qwen35moe"))
    whole = ggufsmith.convert_model(folder, tmp_path / "whole.gguf").path
    options = {"mtp_only": True, "preset": "Q2_K", "calibration": "none", "validate": False}
    rounded = ggufsmith.quantize_model(folder, tmp_path / "rounded.gguf", **options).path
    drafter = ggufsmith.convert_model(rounded, tmp_path / "drafter.gguf", type="f32").path

    tokens = TOKENS[0].tolist()
    wanted = newest.logits(whole, tokens)[1:-1].argmax(1)
    drafts, originals = (newest.draft_logits(whole, tokens, x)[:-1].argmax(1) for x in (drafter, None))
    target = Model(open_model(whole), CpuOps(1, False), F32)
    passages = [Passage(TOKENS[0].numpy(), [slice(1, None)])]
    found = acceptance(target, open_model(drafter), open_model(folder), passages)
    assert found.tokens == len(wanted)
    assert found.rate == (drafts == wanted).mean()
    assert found.reference_rate == (originals == wanted).mean()
    assert found.same_draft == (drafts == originals).mean()
    assert 0.1 < found.rate < found.reference_rate < 1


def test_quantize_reports_the_acceptance_of_a_models_own_layers(editable, gguf_of, out):
    folder = echoing(editable("qwen35moe"))
    file = ggufsmith.quantize_model(folder, out, preset="Q4_0", calibration="none", chunks=1)
    assert file.acceptance == ggufsmith.measure_acceptance(out, reference=folder, chunks=1)
    assert file.acceptance.tokens == file.validation.tokens
    assert file.acceptance.reference_rate > 0.3
    assert abs(file.acceptance.rate - file.acceptance.reference_rate) < 1 - file.acceptance.same_draft < 0.3
    with pytest.raises(ggufsmith.OptionError, match="has no MTP layers"):
        ggufsmith.measure_acceptance(gguf_of("qwen35moe"))


@pytest.mark.parametrize("name", [KEPT[0], *(pytest.param(x, marks=pytest.mark.full) for x in KEPT[1:])])
def test_a_model_without_its_mtp_layers_gets_them_back(checkpoint, editable, gguf_of, tmp_path, out, name):
    base = with_mtp(editable(name), name)
    whole = open_model(ggufsmith.convert_model(base, tmp_path / "whole.gguf").path)
    drafter = ggufsmith.convert_model(base, tmp_path, mtp_only=True).path
    for model, donor in ((checkpoint(name), base), (gguf_of(name), drafter)):
        found = open_model(ggufsmith.convert_model(model, out, mtp_from=donor, force=True).path)
        assert found.tensors.keys() == whole.tensors.keys()
        assert all(
            np.array_equal(x.read_all(), whole.tensors[key].read_all()) for key, x in found.tensors.items()
        )
        assert all(
            found.metadata[key] == x for key, x in whole.metadata.items() if not key.startswith("general.")
        )


@pytest.mark.full
def test_borrowed_layers_draft_with_the_fine_tunes_head(newest, editable, gguf_of, tmp_path, out):
    tuned = editable("qwen35moe")
    base = with_mtp(shutil.copytree(tuned, tmp_path / "base"), "qwen35moe")
    edit_weights(tuned, lambda tensors: tensors["lm_head.weight"].neg_())
    tokens = TOKENS[0].tolist()
    expected = -newest.draft_logits(ggufsmith.convert_model(base, tmp_path / "base.gguf").path, tokens)
    for only in (False, True):
        ggufsmith.convert_model(tuned, out, mtp_from=base, mtp_only=only, force=True)
        assert np.allclose(newest.draft_logits(gguf_of("qwen35moe"), tokens, out), expected, atol=1e-5)

    for model, options, match in (
        (base, {"mtp_from": base}, "MTP layers of its own"),
        (tuned, {"mtp_from": tuned}, "has no MTP layers"),
        (tuned, {"mtp_only": True}, "has no MTP layers"),
        (tuned, {"mtp_from": base, "mtp": False}, "would have no effect"),
        (gguf_of("qwen35"), {"mtp_from": base}, "is not the base of"),
        (out, {"mtp_only": True}, "only MTP layers already"),
    ):
        with pytest.raises(ggufsmith.GgufsmithError, match=match):
            ggufsmith.convert_model(model, tmp_path / "refused.gguf", **options)


@pytest.mark.full
def test_a_job_publishes_a_file_of_borrowed_layers_once(checkpoint, editable, tmp_path, out):
    base = with_mtp(editable("qwen35"), "qwen35")
    model = {"source": checkpoint("qwen35"), "folder": "tuned", "presets": ["Q8_0"], "chunks": 1}
    job = write_job(tmp_path / "job", model | {"mtp": False, "mtp_from": base, "mtp_file": "q4_0"})
    plain, drafter = ggufsmith.run_batch(job).files
    assert (drafter.name, drafter.status, drafter.path.name) == ("mtp", "ready", "mtp-tuned-Q4_0.gguf")
    assert "qwen35.nextn_predict_layers" not in open_model(plain.path).metadata

    options = {"mtp_from": base, "mtp_only": True, "preset": "Q4_0", "chunks": 1, "name": "tuned"}
    alone = ggufsmith.quantize_model(checkpoint("qwen35"), out, **options)
    assert out.read_bytes() == drafter.path.read_bytes()
    folder = drafter.path.parent
    assert json.loads((folder / "report.json").read_text())["mtp"]["acceptance"] == vars(alone.acceptance)
    assert all(drafter.path.name in (folder / name).read_text() for name in ("README.md", "SHA256SUMS"))
    published = (folder / "tuned.job.toml").read_text()
    assert 'mtp_from = "model-with-mtp"\nmtp_file = "Q4_0"' in published
    assert all(file.reused for file in ggufsmith.run_batch(job).files)


@pytest.mark.full
def test_a_streamed_checkpoint_gives_the_same_file_of_mtp_layers(editable, monkeypatch, tmp_path, out):
    folder = echoing(editable("qwen35moe"))
    options = {"mtp_only": True, "chunks": 1, "name": "tiny"}
    local = ggufsmith.quantize_model(folder, tmp_path / "local.gguf", **options)
    with serve(folder) as (address, traffic):
        point_at(monkeypatch, address, tmp_path / "hf")
        streamed = ggufsmith.quantize_model("org/tiny", out, stream=True, **options)
    assert not any(name.endswith(".safetensors") for name in traffic)
    assert out.read_bytes() == local.path.read_bytes()
    assert streamed.acceptance == local.acceptance


@pytest.mark.full
def test_a_rotated_file_has_an_acceptance_too(editable, out):
    options = {"preset": "Q4_0", "rotate": True, "chunks": 1}
    file = ggufsmith.quantize_model(echoing(editable("qwen35moe")), out, **options)
    assert file.requires
    assert file.acceptance.rate > 0.3
    assert file.acceptance.same_draft > 0.7
    with pytest.raises(ggufsmith.UnsupportedError, match="rotated"):
        ggufsmith.convert_model(out, out.parent, mtp_only=True)


@pytest.mark.full
def test_a_jobs_report_has_the_acceptance_of_a_files_own_layers(editable, tmp_path):
    folder = echoing(editable("qwen35moe"))
    model = {"source": folder, "presets": ["Q8_0"], "calibration": "none", "chunks": 1}
    [file] = ggufsmith.run_batch(write_job(tmp_path / "job", model)).files
    [entry] = json.loads((file.path.parent / "report.json").read_text())["files"]
    assert entry["acceptance"] == vars(ggufsmith.measure_acceptance(file.path, reference=folder, chunks=1))
