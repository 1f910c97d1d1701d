"""Layers for multi-token prediction. transformers does not run them, so llama.cpp's drafts are the oracle."""

import functools
import logging

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_weights
from support.ggufs import rewrite
from support.layouts import only_mtp, only_trunk, rotated
from support.running import our_logits

import ggufsmith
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
    "hy_v3",
    "nemotron_h_moe",
)


def with_mtp(folder, name):
    """Copies of the last layers, and the tensors that join them to the model."""
    copied = {".layers.1.": "model.layers.2."}
    outer = "model.layers.2."
    matrices = {"eh_proj": (256, 512)}
    norms = {"enorm": 256, "hnorm": 256}
    if "qwen" in name:
        copied = {".layers.1.": "mtp.layers.0."}
        outer = "mtp."
        matrices = {"fc": (256, 512)}
        norms = {"pre_fc_norm_embedding": 256, "pre_fc_norm_hidden": 256, "norm": 256}
    if name == "qwen4exp":
        copied |= {".hyper_connection_mixer.": "mtp.hyper_connection_mixer."}
        matrices = dict.fromkeys(("fc_embedding", "fc_hidden"), (256, 256))
        norms = {"pre_fc_norm_embedding": 256, "pre_fc_norm_hidden": 1024}
    elif name == "nemotron_h_moe":
        copied = {".layers.2.": "mtp.layers.0.", ".layers.3.": "mtp.layers.1."}
        outer = "mtp.layers."
        matrices = {"0.eh_proj": (256, 512)}
        norms = dict.fromkeys(("0.enorm", "0.hnorm", "1.final_layernorm"), 256)
    elif "qwen" not in name:
        norms |= {"final_layernorm" if name == "hy_v3" else "shared_head.norm": 256}
        matrices |= (
            dict.fromkeys(("embed_tokens", "shared_head.head"), (1024, 256)) if name == "deepseek3" else {}
        )
        copied |= {".layers.0.self_attn.indexer.": "model.layers.2.self_attn.indexer."}

    def change(tensors):
        torch.manual_seed(0)
        for old, new in copied.items():
            tensors |= {
                new + key.partition(old)[2]: x.clone()
                for key, x in tensors.items()
                if old in key and "mtp" not in key
            }
        tensors |= {f"{outer}{key}.weight": 0.06 * torch.randn(shape) for key, shape in matrices.items()}
        tensors |= {f"{outer}{key}.weight": 1 + 0.2 * torch.randn(size) for key, size in norms.items()}

    edit_weights(folder, change)
    return folder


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
