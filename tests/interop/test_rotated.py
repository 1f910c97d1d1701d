"""GGUFs whose matrices are stored in a rotated basis, under the prism.hadamard keys."""

import re

import numpy as np
import pytest
import torch
from support import adapters
from support.ggufs import rewrite
from support.layouts import EXPERT_JOIN, QKV_JOIN, joined, rotated
from support.newest import Refused
from support.running import distance, our_logits, sweep

import ggufsmith
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.formats.metadata import Kind, Value
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.running import open_to_run
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.model import Model

TOKENS = torch.randint(800, (1, 48), generator=torch.Generator().manual_seed(0))
KEY = "prism.hadamard."
SOME = r"blk\.\d+\.(attn_(k|v|gate)|ffn_up(_exps|_shexp)?)\.weight"  # others with their inputs stay plain

FORMS = {
    "identity": ("llama", [rotated(signs=False, block_size=256)]),
    "signs": ("llama", [rotated(embedding=True, block_size=128)]),
    "tied": ("llama3", [rotated(embedding=True)]),
    "tied and plain": ("llama3", [rotated()]),
    "joined": ("qwen3next", [joined(QKV_JOIN | EXPERT_JOIN), rotated()]),
    "experts": ("mixtral", [rotated()]),
    "grouped heads": ("qwen35", [rotated(embedding=True, grouped=True)]),
    "tiled heads": ("qwen35moe", [rotated()]),
    "some": ("qwen35moe", [rotated(SOME)]),
    "qwen3": ("qwen3", [rotated()]),
    "qwen3next": ("qwen3next", [rotated(grouped=True)]),
}


@pytest.fixture
def rotated_file(gguf_of, tmp_path):
    """A rotated file by its form, and the plain one that it was made from."""

    def make(form):
        name, changes = FORMS[form]
        path = rewrite(gguf_of(name), tmp_path / "rotated.gguf", lambda *file: [c(*file) for c in changes])
        return path, gguf_of(name)

    return make


@pytest.mark.parametrize("form", ["signs", "grouped heads", "some"])
def test_a_rotated_file_computes_what_the_plain_one_does(rotated_file, form):
    file, plain = rotated_file(form)
    assert distance(our_logits(file, TOKENS), our_logits(plain, TOKENS)) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("form", FORMS)
def test_our_logits_and_imatrix_are_llama_cpps(newest, rotated_file, text, out, form):
    file, _ = rotated_file(form)
    assert distance(our_logits(file, TOKENS)[0], newest.logits(file, TOKENS[0].tolist())) < 0.005

    tokens = ggufsmith.tokenize_file(file, text)[:64]
    ours = {}

    def observe(name, x, route, y):
        rows = x if route is None or route.input_rows is None else x[route.input_rows]
        ours[name] = rows.square().sum(0).numpy()

    model = Model(open_to_run(file, {}), CpuOps(1, False))
    [normed] = sweep(model, torch.tensor([tokens]), Hooks(matmul=observe))
    observe(model.head_name, model.head_input(normed), None, None)
    theirs = newest.imatrix(file, tokens)
    assert ours.keys() == theirs.keys()
    for name, (sums, _) in theirs.items():
        np.testing.assert_allclose(ours[name], sums.sum(0), rtol=0.02, err_msg=name)


def test_an_imatrix_is_of_the_rotated_inputs(rotated_file, imatrix_of, text, out):
    """A rotation keeps the sum over each of its blocks, and changes the single columns."""
    file, plain = rotated_file("some")
    found = read_imatrix(ggufsmith.compute_imatrix(file, out, texts=text, chunks=2).path).entries
    expected = read_imatrix(imatrix_of("qwen35moe")).entries
    for name in found.keys() & read_gguf(plain).tensors:
        ours, theirs = (entries[name].sums.sum(0) for entries in (found, expected))
        assert np.allclose(ours, theirs, rtol=0.05) != bool(re.fullmatch(SOME, name)), name
        np.testing.assert_allclose(ours.reshape(-1, 32).sum(1), theirs.reshape(-1, 32).sum(1), rtol=0.05)


@pytest.mark.full
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("signs", {"preset": "Q4_0", "effort": "best"}),
        ("tied", {"bpw": 4.5}),
        ("some", {"preset": "Q4_0"}),
        ("grouped heads", {"preset": "Q4_0"}),
    ],
)
def test_a_quantized_file_keeps_the_keys_and_gains_from_calibration(
    newest, rotated_file, text, out, form, options
):
    file, plain = rotated_file(form)
    tokens = ggufsmith.tokenize_file(file, text)[:500]
    expected = newest.logits(plain, tokens)

    def error(**given):
        ggufsmith.quantize_model(file, out, validate=False, force=True, **given)
        return np.median(np.square(newest.logits(out, tokens) - expected).mean(1))

    uncalibrated = error(preset="Q4_0", calibration="none")
    calibrated = error(calibration=text, chunks=8, **options)
    assert calibrated < 0.9 * uncalibrated
    keys = [{k: v for k, v in read_gguf(x).metadata.items() if k.startswith(KEY)} for x in (file, out)]
    assert keys[0] == keys[1]


@pytest.mark.full
def test_an_adapter_gets_the_plain_input_and_merges(newest, checkpoint, rotated_file, tmp_path, out):
    file, _ = rotated_file("signs")
    expected = adapters.logits(adapters.train(checkpoint("llama"), tmp_path / "adapter"))[0]
    lora = ggufsmith.convert_model(tmp_path / "adapter", tmp_path / "lora.gguf", adapter_only=True).path
    assert distance(newest.logits(file, TOKENS[0].tolist(), lora), expected) < 0.005

    model = Model(open_to_run(file, {"lora": [lora]}), CpuOps(1, False))
    assert distance(model.head()(sweep(model, TOKENS)[0]), expected) < 0.005
    ggufsmith.quantize_model(file, out, preset="F32", lora=[lora], validate=False)
    assert distance(newest.logits(out, TOKENS[0].tolist()), expected) < 0.005


@pytest.mark.full
def test_an_adapter_of_a_rotated_embedding_is_refused(newest, checkpoint, rotated_file, tmp_path):
    file, _ = rotated_file("signs")
    adapters.train(checkpoint("llama"), tmp_path / "adapter", target_modules=["embed_tokens"])
    lora = ggufsmith.convert_model(tmp_path / "adapter", tmp_path / "lora.gguf", adapter_only=True).path
    with pytest.raises(Refused):
        newest.logits(file, [1, 2], lora)
    with pytest.raises(ggufsmith.UnsupportedError, match="stores rotated"):
        open_to_run(file, {"lora": [lora]})


def put(**keys):
    return lambda metadata, _: [metadata.put(KEY + key, value) for key, value in keys.items()]


def drop(key):
    return lambda metadata, _: metadata.pop(KEY + key)


FAULTS = [
    ("signs", put(version=3), "version = 3"),
    ("signs", put(version=2), "version must be 2"),
    ("signs", put(version=2, tied_output=True), "version must be 2"),
    ("tied", put(version=1, tied_output=False), "version must be 2"),
    ("signs", put(block_size=96), "no power of two"),
    ("identity", put(block_size=512), "has 256 columns"),
    ("signs", lambda metadata, _: metadata.update({KEY + "block_size": Value(Kind.INT32, 128)}), "uint32"),
    ("signs", put(transform="fourier"), "transform = 'fourier'"),
    ("signs", drop("axis"), "axis"),
    ("signs", put(sign_mode="random"), "sign_mode = 'random'"),
    ("signs", put(sign_values=[1] * 767), "768 signs"),
    ("signs", put(sign_values=[2] * 768), "768 signs"),
    ("signs", put(sign_widths=[768]), "lacks 256"),
    ("signs", put(weight_names=["output.weight"] * 2), "each once"),
    ("signs", put(weight_names=["blk.7.attn_q.weight"]), "the model lacks"),
    ("tied and plain", put(weight_names=["output.weight"]), "the model lacks"),
    ("some", put(weight_names=["blk.0.ssm_beta.weight"]), "does not rotate"),
    ("some", put(weight_names=["blk.0.ffn_gate_inp.weight"]), "does not rotate"),
    ("signs", put(inverse_weight_names=["output.weight"]), "may list only"),
]


@pytest.mark.parametrize(("form", "change", "message"), [FAULTS[3], FAULTS[12]])
def test_a_fault_in_the_keys_fails_verify(rotated_file, out, form, change, message):
    checks = ggufsmith.verify_model(rewrite(rotated_file(form)[0], out, change)).checks
    assert any(check.status == "failed" and message in check.detail for check in checks)


@pytest.mark.full
@pytest.mark.parametrize(("form", "change", "message"), FAULTS)
def test_we_refuse_the_keys_that_llama_cpp_refuses(newest, rotated_file, out, form, change, message):
    rewrite(rotated_file(form)[0], out, change)
    with pytest.raises(Refused):
        newest.logits(out, [1, 2])
    with pytest.raises(ggufsmith.GgufsmithError, match=message):
        our_logits(out, TOKENS)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen2", "qwen3vl", "mistral3", "granite", "qwen4exp"])
def test_another_architecture_is_refused(newest, gguf_of, out, name):
    rewrite(gguf_of(name), out, rotated(r"blk\.1\.attn_q\.weight"))
    with pytest.raises(Refused):
        newest.logits(out, [1, 2])
    with pytest.raises(ggufsmith.InputError, match=f"in the architecture {name}"):
        our_logits(out, TOKENS)


@pytest.mark.parametrize("form", ["grouped heads", pytest.param("joined", marks=pytest.mark.full)])
def test_verify_compares_across_the_rotation_and_names_the_llama_cpp(rotated_file, out, form):
    file, plain = rotated_file(form)
    for model, reference in ((file, plain), (plain, file)):
        found = ggufsmith.verify_model(model, reference=reference)
        assert found.ok
        assert len(found.tensors) == len(read_gguf(model).tensors)
        assert any("build 9222" in (check.detail or "") for check in found.checks) == (model == file)

    def lose_the_keys(metadata, _):
        for key in [key for key in metadata if key.startswith(KEY)]:
            del metadata[key]

    assert not ggufsmith.verify_model(rewrite(file, out, lose_the_keys), reference=file).ok
