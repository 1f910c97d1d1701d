import numpy as np
import pytest
from support.ggufs import hollow
from support.running import our_logits

import ggufsmith
from ggufsmith import quantize_model
from ggufsmith.formats.blocks import F16, NVFP4, Q2_0, TYPES
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import Entry, Imatrix, read_imatrix, write_imatrix
from ggufsmith.kernels.codec import decode
from ggufsmith.quant.planner import Overrides, make_plan
from ggufsmith.quant.presets import PRESETS

OF_THE_NEWEST = {name: preset for name, preset in PRESETS.items() if name != "NVFP4"}
OF_BUILD_9222 = {name: preset for name, preset in OF_THE_NEWEST.items() if name != "Q2_0"}
SHAPES = {
    "dense": {},
    "tied": {"tied": True, "layers": 22, "kv_heads": 4},
    "gqa": {"kv_heads": 2, "layers": 35},
    "8 experts": {"experts": 8, "kv_heads": 2},
    "32 experts": {"experts": 32, "layers": 24, "tied": True},
    "2 experts": {"experts": 2, "layers": 9},
    "shared experts": {"arch": "qwen2moe", "experts": 16},
    "odd width": {"hidden": 384, "tied": True},
    "odd width, untied": {"hidden": 384, "ffn": 640, "layers": 3},
    "falcon": {"arch": "falcon", "kv_heads": 1},
    "70b": {"layers": 80, "kv_heads": 2},
    "80 layers, ungrouped": {"layers": 80},
    "80 layers, 8 experts": {"layers": 80, "kv_heads": 2, "experts": 8},
    "qwen 72b": {"arch": "qwen2", "layers": 80},
}


def flat_imatrix(source, path):
    shapes = {
        name: (x.matrices, x.columns)
        for name, x in source.tensors.items()
        if name.startswith("blk") and x.rows > 1
    }
    entries = {
        name: Entry(np.ones(shape, np.float32), np.ones(shape[0], np.float32))
        for name, shape in shapes.items()
    }
    write_imatrix(Imatrix("flat", entries, ("none",), 1, 512), path)
    return path


@pytest.mark.parametrize(
    ("shape", "has_imatrix"),
    [
        *((shape, True) for shape in SHAPES),
        *(pytest.param(x, False, marks=[pytest.mark.full] * (x not in ("gqa", "8 experts"))) for x in SHAPES),
    ],
)
@pytest.mark.parametrize("build", ["llama", pytest.param("newest", marks=pytest.mark.full)])
def test_every_preset_picks_llama_quantizes_types(request, build, tmp_path, shape, has_imatrix):
    oracle = request.getfixturevalue(build)
    model = hollow(tmp_path / "m.gguf", **SHAPES[shape])
    source = read_gguf(model)
    flags = ["--imatrix", flat_imatrix(source, tmp_path / "i.gguf")] if has_imatrix else []
    differences = {}
    for name, preset in (OF_THE_NEWEST if build == "newest" else OF_BUILD_9222).items():
        plan = make_plan(source, preset, Overrides(), has_imatrix=has_imatrix)
        if build == "newest":
            importance = flags and {key: x.means() for key, x in read_imatrix(flags[1]).entries.items()}
            expected = oracle.planned_types(model, preset.file_type, importance)
        else:
            expected = oracle.planned_types(model, name, *flags)
        if wrong := [
            (key, x.type.name, expected[key])
            for key, x in plan.tensors.items()
            if x.type.name != expected[key]
        ]:
            differences[name] = wrong[:3]
    assert not differences


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--pure", {"pure": True}),
        ("--leave-output-tensor", {"leave_output_tensor": True}),
        ("--output-tensor-type q8_0", {"output_tensor_type": "q8_0"}),
        ("--token-embedding-type q5_0", {"token_embedding_type": "q5_0"}),
        (
            "--output-tensor-type q8_0 --token-embedding-type q5_0",
            {"output_tensor_type": "q8_0", "token_embedding_type": "q5_0"},
        ),
        ("--tensor-type ffn_up=q6_k", {"tensor_types": ["ffn_up=q6_k"]}),
    ],
)
def test_overrides_do_what_llama_quantizes_do(llama, tmp_path, tied, flags, options):
    model = hollow(tmp_path / "m.gguf", tied=tied)
    if tied and "leave_output_tensor" in options:  # it does nothing there, and so we refuse it
        options = {}
    found = {tensor.name: tensor.type for tensor in quantize_model(model, dry_run=True, **options).tensors}
    assert found == llama.planned_types(model, "Q4_K_M", *flags.split())


@pytest.mark.parametrize("preset", OF_BUILD_9222)
@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        pytest.param("llama", marks=pytest.mark.full),
        pytest.param("odd", marks=pytest.mark.full),
    ],
)
def test_every_preset_loads_checked_and_means_the_same_to_llama_cpp(
    llama, gguf_of, imatrix_of, text, out, name, preset
):
    quantize_model(gguf_of(name), out, preset=preset, imatrix=imatrix_of(name), validate=False)
    tokens, expected = llama.log_probs(out, text, context=32)
    found = our_logits(out, tokens, cache=F16)[:, 16:-1].log_softmax(-1).numpy()
    # What remains is llama.cpp's rounding of activations. Two different models are about 1 apart.
    assert np.median(np.sqrt(((found - expected) ** 2).mean(-1))) < 0.08


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoe", {"preset": "IQ2_M"}),
        ("llama3", {"bpw": 3.3, "effort": "best"}),
        ("odd", {"size": "0.5MB"}),
    ],
)
def test_files_made_with_feedback_mean_the_same_to_llama_cpp(llama, gguf_of, text, out, name, options):
    quantize_model(gguf_of(name), out, calibration=text, chunks=1, validate=False, **options)
    tokens, expected = llama.log_probs(out, text, context=32)
    tokens[:, :1] = ggufsmith.tokenize_file(out, text)[0] if name == "llama3" else tokens[:, :1]
    found = our_logits(out, tokens, cache=F16)[:, 16:-1].log_softmax(-1).numpy()
    assert np.median(np.sqrt(((found - expected) ** 2).mean(-1))) < 0.08


@pytest.mark.parametrize(
    "type",
    [
        pytest.param(x, marks=[pytest.mark.full] * ("IQ1" in x.name))
        for x in TYPES.values()
        if x.quantized and x not in (Q2_0, NVFP4)  # test_nvfp4.py has the type that needs a scale
    ],
    ids=str,
)
def test_llama_cpp_decodes_our_blocks_as_we_do_and_rounds_no_better(
    llama, gguf_of, imatrix_of, tmp_path, type
):
    name = "blk.1.ffn_down.weight"
    imatrix = imatrix_of("llama")
    ours, theirs, dequantized = (tmp_path / f"{stem}.gguf" for stem in ("ours", "theirs", "dequantized"))
    rule = f"{name}={type}"
    quantize_model(
        gguf_of("llama"), ours, preset="Q8_0", tensor_types=[rule], imatrix=imatrix, validate=False
    )
    llama.run("quantize", "--imatrix", imatrix, "--tensor-type", rule, gguf_of("llama"), theirs, "Q8_0")
    llama.run("quantize", "--allow-requantize", ours, dequantized, "F32")

    def values(path):
        tensor = read_gguf(path).tensors[name]
        assert tensor.type == (type if path in (ours, theirs) else TYPES["F32"])
        return decode(tensor.read_all(), tensor.type)

    np.testing.assert_array_equal(values(ours), values(dequantized))
    importance = read_imatrix(imatrix).entries[name].means()
    our_error, their_error = (
        np.sum(importance * (values(path) - values(gguf_of("llama"))) ** 2) for path in (ours, theirs)
    )
    assert our_error <= 1.02 * their_error
