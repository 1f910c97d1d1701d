"""Q2_0, NVFP4 and F8_E4M3, against the newest llama.cpp."""

import functools

import gguf
import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_weights
from support.families import family_of
from support.ggufs import rewrite
from support.models import MODELS
from support.running import our_logits

import ggufsmith
from ggufsmith.arch.tensor_scales import ARCHITECTURES
from ggufsmith.formats.blocks import F8_E4M3, NVFP4, Q2_0
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.source import LazyTensor, constant_tensor
from ggufsmith.kernels.codec import decode
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.presets import PRESETS

pytestmark = pytest.mark.full
TOKENS = torch.randint(800, (1, 60), generator=torch.Generator().manual_seed(0))
UP = "blk.0.ffn_up.weight"


def assert_runs_alike(newest, file):
    """What remains is llama.cpp's rounding of activations. Two different models are about 1 apart."""
    errors = newest.logits(file, TOKENS[0].tolist()) - our_logits(file, TOKENS)[0].numpy()
    assert np.median(np.sqrt((errors**2).mean(-1))) < 0.08


def values(file, name=UP):
    tensor = open_model(file, wide=True).tensors[name]
    return decode(tensor.read_all(), tensor.type)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_q2_0_runs_in_llama_cpp_and_is_closer_than_its_own(newest, gguf_of, text, out, tmp_path, effort):
    original = gguf_of("llama")
    theirs = tmp_path / "theirs.gguf"
    ggufsmith.quantize_model(
        original, out, preset="Q2_0", effort=effort, calibration=text, chunks=2, validate=False
    )
    newest.quantize(original, theirs, PRESETS["Q2_0"].file_type)
    for file in (out, theirs):
        assert read_gguf(file).tensors[UP].type == Q2_0
        assert_runs_alike(newest, file)
    ours, others = (np.linalg.norm(values(file) - values(original)) for file in (out, theirs))
    assert ours < 0.7 * others
    assert ggufsmith.verify_model(out, reference=original).ok


def test_a_budget_takes_q2_0_only_where_nothing_else_meets_it(newest, gguf_of, text, out, caplog):
    options = {"calibration": text, "chunks": 1, "validate": False, "force": True}
    roomy = ggufsmith.quantize_model(gguf_of("bloom"), out, bpw=4.2, **options)
    assert "Q2_0" not in {x.type for x in roomy.tensors} and "Q2_0" not in caplog.text
    tight = ggufsmith.quantize_model(gguf_of("bloom"), out, bpw=3, **options)
    assert "Q2_0" in {x.type for x in tight.tensors} and "only Q2_0" in caplog.text
    assert_runs_alike(newest, out)


def with_random_codes(type):
    def change(metadata, tensors):
        random = np.random.default_rng(0)
        for name in [name for name, x in tensors.items() if "ffn_" in name and x.rows > 8]:
            shape = tensors[name].shape
            rows = tensors[name].rows
            codes = random.integers(0, 256, (rows, type.row_bytes(shape[-1])), np.uint8)
            if type == NVFP4:
                codes.reshape(-1, type.bytes)[:, :4] = random.integers(0, 64, (codes.size // type.bytes, 4))
            else:
                codes &= 0b10111111
            scales = random.uniform(0.03, 0.1, tensors[name].matrices)
            tensors[name] = LazyTensor(shape, type, lambda start, stop, codes=codes: codes[start:stop])
            tensors[name.replace("weight", "scale")] = constant_tensor(scales)
            tensors[name.replace("weight", "input_scale")] = constant_tensor(np.ones_like(scales))

    return change


every_minifloat = pytest.mark.parametrize("type", [NVFP4, F8_E4M3], ids=str)


@every_minifloat
@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
def test_a_file_of_minifloats_runs_as_in_llama_cpp(newest, gguf_of, out, type, name):
    assert_runs_alike(newest, rewrite(gguf_of(name), out, with_random_codes(type)))


@every_minifloat
def test_their_values_are_those_of_other_decoders(gguf_of, out, type):
    tensors = read_gguf(rewrite(gguf_of("llama"), out, with_random_codes(type))).tensors
    codes = tensors[UP].read_all()
    scale = tensors["blk.0.ffn_up.scale"].read_all().view("f4")
    if type == NVFP4:
        expected = gguf.dequantize(codes, gguf.GGMLQuantizationType.NVFP4)
    else:
        expected = torch.tensor(codes).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(values(out), expected * scale)


@every_minifloat
def test_the_commands_on_files_keep_them(gguf_of, out, tmp_path, type):
    rewrite(gguf_of("llama"), out, with_random_codes(type))
    assert type.name in {x.type for x in ggufsmith.inspect_model(out).tensors}
    assert ggufsmith.verify_model(out).ok
    ggufsmith.split_model(out, tmp_path / "part.gguf", split_max_tensors=10)
    whole = tmp_path / "whole.gguf"
    ggufsmith.merge_model(min(tmp_path.glob("part-*")), whole)
    assert whole.read_bytes() == out.read_bytes()
    ggufsmith.edit_model(whole, metadata=["general.name=other"], in_place=True)
    np.testing.assert_array_equal(
        read_gguf(whole).tensors[UP].read_all(), read_gguf(out).tensors[UP].read_all()
    )


def packed_by_modelopt(folder, type):
    """Each matrix of a layer gets a scale of its own."""

    def change(tensors):
        torch.manual_seed(0)
        for name, weight in [*tensors.items()]:
            if (
                ".layers." not in name
                or not name.endswith("weight")
                or weight.ndim != 2
                or min(weight.shape) < 64
            ):
                continue
            scale = 2 ** torch.rand(()) / 256
            (rows, columns) = weight.shape
            if type == F8_E4M3:
                tensors |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
            elif columns % 16 == 0:
                codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
                groups = torch.randint(2, 6, (rows, columns // 16)).to(torch.float8_e4m3fn)
                tensors |= {name: codes, f"{name}_scale": groups, f"{name}_scale_2": scale}

    edit_weights(folder, change)
    edit_json(folder / "config.json", {"quantization_config": {"quant_method": "modelopt"}})
    return folder


@every_minifloat
@pytest.mark.parametrize("name", [x for x in MODELS if family_of(x).name in ARCHITECTURES])
def test_a_checkpoints_own_codes_are_kept(newest, evaluator, editable, out, type, name):
    folder = packed_by_modelopt(editable(name), type)
    if name == "llama2-linear" or (name, type) == ("odd", NVFP4):  # by its biases, or by its widths
        with pytest.raises(ggufsmith.OptionError, match=r"no matrix that llama\.cpp runs"):
            ggufsmith.convert_model(folder, out, type=type.name)
        return
    file = ggufsmith.convert_model(folder, out, type=type.name)
    assert sum(x.type == type.name for x in file.tensors) > 3
    for key, tensor in open_model(folder).tensors.items():
        if tensor.type.name == "F32":
            np.testing.assert_allclose(values(out, key), decode(tensor.read_all(), tensor.type), rtol=1e-6)
    assert ggufsmith.verify_model(out, reference=folder).ok
    assert_runs_alike(newest, out)
    if type == NVFP4 and not family_of(name).since:
        assert np.median(evaluator.errors(out, functools.partial(our_logits, out))) < 0.08


def test_codes_are_not_kept_where_a_build_would_ignore_their_scales(editable, out):
    with pytest.raises(ggufsmith.OptionError, match=r"no matrix that llama\.cpp runs in NVFP4"):
        ggufsmith.convert_model(packed_by_modelopt(editable("qwen2"), NVFP4), out, type="nvfp4")
