"""Quantized checkpoints, against transformers, compressed-tensors, bitsandbytes and auto-round."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from support.adapters import TOKENS, logits, train
from support.checkpoints import edit_json, edit_weights
from support.running import our_logits
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from ggufsmith import GgufsmithError, convert_model
from ggufsmith.convert.packed.weights import fields
from ggufsmith.pipeline.opening import open_model

FP8 = {"quant_method": "fp8"}
UP = "model.layers.1.mlp.up_proj"


def fp8(weight, block=None, key="weight_scale_inv", flat=False):
    """transformers decodes only whole blocks, so it is given a padded matrix."""
    *stack, rows, columns = weight.shape
    height, width = (size or whole for size, whole in zip(block or (0, 0), (rows, columns), strict=True))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    codes = (padded * 448 / weight.abs().max()).to(torch.float8_e4m3fn)
    scales = torch.rand(*stack, padded.shape[-2] // height, padded.shape[-1] // width) / 1000
    decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)[..., :rows, :columns]
    parts = {"weight": codes[..., :rows, :columns], key: scales.squeeze() if flat else scales}
    return parts | {"qscale_act" if "qscale" in key else "activation_scale": torch.ones(())}, decoded


def compressed(format, **scheme):
    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        theirs, (rows, columns) = QuantizationScheme(targets=["Linear"], weights=scheme), weight.shape
        grid = {"tensor": (1,), "channel": (rows, 1), "group": (rows, columns // 32)}
        shape = grid.get(scheme["strategy"], (rows // 64, columns // 128))
        state = {"weight": weight, "weight_scale": (1 + torch.rand(shape)) / 2 ** (scheme["num_bits"] + 2)}
        if not scheme.get("symmetric", True):
            state["weight_zero_point"] = torch.randint(-4, 4, shape, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(format)
        packed = compressor.compress(state, theirs)
        return packed, compressor.decompress(packed, theirs)["weight"]

    config = {"quant_method": "compressed-tensors", "format": format}
    return "llama", config | {"config_groups": {"group_0": {"weights": scheme}}}, pack


def powers_of_two(weight, dtype):
    codes, exponents = (
        fp8(weight, (128, 128))[0]["weight"],
        torch.randint(112, 118, [n // 128 for n in weight.shape]),
    )
    decoded = Fp8Dequantize(None)._dequantize_one(codes, exponents.byte(), torch.float32)
    return {"weight": codes, "weight_scale_inv": exponents.byte().view(dtype)}, decoded


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def nvfp4(weight, modelopt=False):
    """ModelOpt has the same codes under other names, and the inverse of the overall scale."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme, (rows, columns) = QuantizationScheme(targets=["Linear"], weights=NVFP4), weight.shape
    scales = torch.randint(4, 16, (rows, columns // 16)).float()
    state = {"weight": weight, "weight_scale": scales, "weight_global_scale": torch.tensor([256.0])}
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    packed = compressor.compress(state, scheme)
    decoded = compressor.decompress(packed, scheme)["weight"]
    packed["weight_scale"] = packed["weight_scale"].to(torch.float8_e4m3fn)
    if not modelopt:
        return packed | {"input_global_scale": torch.ones(1)}, decoded
    parts = {"weight": packed["weight_packed"], "weight_scale": packed["weight_scale"]}
    return parts | {"weight_scale_2": torch.tensor(1 / 256), "input_scale": torch.ones(())}, decoded


def microscaled(bits):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(f"MXFP{bits}A16", ["Linear"])
    return scheme, BaseCompressor.get_value_from_registry(MX_FORMATS[bits])


def mxfp(weight, bits):
    scheme, compressor = microscaled(bits)
    exponents = torch.randint(-7, -4, (len(weight), weight.shape[1] // 32))
    packed = compressor.compress({"weight": weight, "weight_scale": 2.0**exponents}, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"]


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def round_integers(weight, module, bits, group_size=32):
    """Packed by a layer of auto-round's, and decoded by that layer's forward pass."""
    layers = pytest.importorskip(f"auto_round_extension.torch.{module}", reason="needs the oracles extra")
    rows, columns = weight.shape
    zeros = torch.randint(1, 2**bits, (rows, columns // group_size))
    scales = ((1 + torch.rand(zeros.shape)) / 2 ** (bits + 2)).half().float()
    codes = torch.randint(2**bits, weight.shape) - zeros.repeat_interleave(group_size, 1)
    layer = layers.QuantLinear(bits, group_size, columns, rows, False)
    layer.device = "cpu"
    layer.pack(as_linear(codes * scales.repeat_interleave(group_size, 1)), scales, zeros, device="cpu")
    parts = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    return parts, layer.float()(torch.eye(columns)).T


def round_mixed(weight):
    """The widest matrices have a scheme of their own."""
    return round_integers(weight, "qlinear_torch_zp", *((8, 64) if weight.shape[1] > 256 else (2, 32)))


def round_awq(weight):
    awq = pytest.importorskip("auto_round.export.export_to_awq.utils", reason="needs the oracles extra")
    _, zeros, scales, _, decoded = grouped(weight, 4)
    layer = awq.WQLinear_GEMM.from_linear(as_linear(decoded), 4, 32, False, scales, zeros, "cpu")
    parts = layer.state_dict()
    return parts, awq.dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T


def round_floats(weight, data_type, bits):
    """Packed by auto-round. Its format is compressed-tensors', which decodes it."""
    path = "auto_round.export.export_to_autoround.qlinear_fp"
    layers = pytest.importorskip(path, reason="needs the oracles extra")
    rows, columns = weight.shape
    layer = layers.QuantLinear(bits, 32, columns, rows, False, data_type=data_type, act_bits=16)
    layer.pack(as_linear(weight), torch.randint(-4, -2, (rows, columns // 32)).float(), device="cpu")
    scheme, compressor = microscaled(bits)
    return layer.state_dict(), compressor.decompress(dict(layer.state_dict()), scheme)["weight"]


def bnb4(weight, **options):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(weight, **options)
    parts = {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    return parts | {"weight": packed}, functional.dequantize_4bit(packed, state)


def bnb8(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, amax, _ = functional.int8_vectorwise_quant(weight.half())
    parts = {"weight": codes, "SCB": amax, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, functional.int8_vectorwise_dequant(codes, amax)


def words(codes, bits, order=None):
    """Along each row."""
    shifts = bits * np.array(order or range(32 // bits))
    return torch.from_numpy(
        (codes.numpy().reshape(len(codes), -1, len(shifts)) << shifts).sum(-1).astype("i4")
    )


def grouped(weight, bits, shuffled=False):
    """Random codes, zero points, scales and groups, all with the inputs first, and what they stand for."""
    outputs, inputs = weight.shape
    codes, zeros = (
        torch.randint(2**bits, (inputs, outputs)),
        torch.randint(1, 2**bits, (inputs // 32, outputs)),
    )
    scales, groups = (torch.rand(zeros.shape) / 2 ** (bits + 2)).half(), torch.arange(inputs) // 32
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    return codes, zeros, scales, groups, ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(weight, bits=4, shuffled=True, version=1):
    codes, zeros, scales, groups, decoded = grouped(weight, bits, shuffled)
    parts = {
        "qweight": words(codes.T, bits).T,
        "qzeros": words(zeros - int(version == 1), bits),
        "scales": scales,
    }
    return parts | {"bias": torch.zeros(len(weight))} | ({"g_idx": groups.int()} if shuffled else {}), decoded


def awq(weight):
    codes, zeros, scales, _, decoded = grouped(weight, 4)
    order = [0, 4, 1, 5, 2, 6, 3, 7]
    return {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}, decoded


GPTQ, BNB = {"quant_method": "gptq", "group_size": 32}, {"quant_method": "bitsandbytes"}
MX_FORMATS = {4: "mxfp4-pack-quantized", 8: "mxfp8-quantized"}
MODELOPT = {"quant_method": "modelopt"}
GROUPS = {"strategy": "group", "group_size": 32}


def auto_round(packing, pack, **settings):
    packing = packing and f"auto_round:{packing}".removesuffix(":own")
    return (
        "llama",
        {"quant_method": "auto-round", "group_size": 32, "packing_format": packing} | settings,
        pack,
    )


CASES = {
    "fp8 blocks": ("llama", FP8, partial(fp8, block=(128, 128))),
    "fp8 ragged": ("odd", FP8 | {"weight_block_size": [32, 64]}, partial(fp8, block=(32, 64))),
    "fp8 tensor": ("odd", FP8 | {"weight_block_size": None}, partial(fp8, flat=True)),
    "fp8 mistral": ("odd", FP8, partial(fp8, key="qscale_weight", flat=True)),
    "fp8 rows": ("odd", {"quant_method": "fbgemm_fp8"}, partial(fp8, block=(1, 0), key="weight_scale")),
    "fp8 experts": ("qwen3moe", FP8, partial(fp8, block=(128, 128))),
    "fp8 stacked": ("gpt-oss", FP8, partial(fp8, block=(128, 128))),
    "fp8 e8m0": ("llama", FP8 | {"scale_fmt": "ue8m0"}, partial(powers_of_two, dtype=torch.float8_e8m0fnu)),
    "fp8 exponents": ("llama", FP8, partial(powers_of_two, dtype=torch.uint8)),
    "modelopt fp8": ("odd", MODELOPT | {"quant_algo": "FP8"}, partial(fp8, key="weight_scale", flat=True)),
    "nvfp4 modelopt": ("qwen3moe", MODELOPT | {"quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)),
    "nvfp4": (*compressed("nvfp4-pack-quantized", **NVFP4)[:2], nvfp4),
    **{
        f"mxfp{bits}": (
            *compressed(name, num_bits=bits, type="float", **GROUPS)[:2],
            partial(mxfp, bits=bits),
        )
        for bits, name in MX_FORMATS.items()
    },
    **{
        f"round {bits} {packing}": auto_round(packing, partial(round_integers, module=module, bits=bits))
        for packing, module in (("auto_gptq", "qlinear_torch_zp"), ("own", "qlinear_torch"))
        for bits in (2, 3, 4, 5, 8)
    },
    "round mixed": auto_round(
        "auto_gptq", round_mixed, extra_config={".*down_proj": {"bits": 8, "group_size": 64}}
    ),
    "round awq": auto_round("auto_awq", round_awq),
    "round mxfp4": auto_round("llm_compressor", partial(round_floats, data_type="mx_fp", bits=4)),
    "round mxfp8": auto_round("llm_compressor", partial(round_floats, data_type="mx_fp", bits=8)),
    "round nvfp4": auto_round("llm_compressor", nvfp4, data_type="nv_fp"),
    "round fp8": auto_round(None, partial(fp8, block=(1, 0), key="weight_scale", flat=True), fmt="e4m3"),
    "round early": auto_round(
        None, partial(gptq, shuffled=False), quant_method="intel/auto-round", backend="gptq:exllamav2"
    ),
    "gptq 3": ("llama", GPTQ | {"bits": 3}, partial(round_integers, module="qlinear_torch_zp", bits=3)),
    "float8 rows": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "float8 blocks": compressed(
        "float-quantized", num_bits=8, type="float", strategy="block", block_structure=[64, 128]
    ),
    "int8 tensor": compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "pack 4": compressed("pack-quantized", num_bits=4, **GROUPS),
    "pack 4 zeros": compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPS),
    "pack 8": compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
    "gptq 4": ("llama", GPTQ | {"desc_act": True}, gptq),
    "gptq 8": ("llama", GPTQ | {"bits": 8}, partial(gptq, bits=8, shuffled=False)),
    "gptq 2": ("llama", GPTQ | {"bits": 2}, partial(gptq, bits=2)),
    "gptq v2": ("llama", GPTQ | {"checkpoint_format": "gptq_v2"}, partial(gptq, version=2)),
    "awq": ("llama", {"quant_method": "awq", "version": "gemm"}, awq),
    "nf4 nested": ("odd", BNB, partial(bnb4, quant_type="nf4", compress_statistics=True)),
    "fp4 as floats": ("llama", BNB, partial(bnb4, quant_type="fp4", quant_storage=torch.bfloat16)),
    "llm.int8": ("odd", BNB, bnb8),
}
COVERING = (
    "fp8 ragged",
    "fp8 mistral",
    "pack 4 zeros",
    "gptq 4",
    "awq",
    "nf4 nested",
    "llm.int8",
    "round early",
)


@pytest.fixture
def folders(editable):
    def build(case, dtype=torch.float32):
        name, config, pack = CASES[case]
        torch.manual_seed(0)
        packed, decoded = editable(name), {}
        plain = shutil.copytree(packed, packed.with_name("plain"))

        def change(tensors):
            for name in list(tensors):
                if name.endswith(("_proj.weight", "_proj")):
                    parts, weight = pack(tensors.pop(name))
                    decoded[name] = weight.float().contiguous()
                    for key, part in parts.items():
                        bare = name + (key.removeprefix("weight") if "weight" in key else f"_{key}")
                        tensors[name[:-6] + key if name.endswith("weight") else bare] = part.contiguous()
                else:
                    tensors[name] = decoded[name] = tensors[name].to(dtype)

        edit_weights(packed, change)
        edit_json(packed / "config.json", {"quantization_config": config})
        edit_weights(
            plain, lambda tensors: tensors.update({name: x.to(dtype) for name, x in decoded.items()})
        )
        return packed, plain

    return build


@pytest.mark.parametrize(
    "case", [x if x in COVERING else pytest.param(x, marks=pytest.mark.full) for x in CASES]
)
def test_a_packed_checkpoint_gives_the_weights_that_it_stands_for(folders, case, caplog):
    ours, theirs = (open_model(folder).tensors for folder in folders(case))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        cut = min(13, tensor.rows - 1)
        found = (
            np.concatenate([tensor.read(0, cut), tensor.read(cut, tensor.rows)]) if cut else tensor.read_all()
        )
        np.testing.assert_allclose(
            found.view("f4"), theirs[name].read_all().view("f4"), rtol=3e-7, err_msg=name
        )
    narrow = "8" not in case
    assert ("that loss stays in the result" in caplog.text) == narrow


@pytest.mark.parametrize("bits", range(2, 9))
def test_fields_may_straddle_words(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, 64))
    numbers = (sum(code << bits * index for index, code in enumerate(row)) for row in codes.tolist())
    packed = np.stack([np.frombuffer(number.to_bytes(8 * bits, "little"), "<i4") for number in numbers])
    np.testing.assert_array_equal(fields(packed, bits), codes)


@pytest.mark.full
def test_modelopt_may_describe_its_work_in_a_file_of_its_own(folders):
    packed, plain = folders("nvfp4 modelopt")
    edit_json(packed / "config.json", lambda config: config.pop("quantization_config"))
    (packed / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
    )
    assert torch.equal(our_logits(packed, TOKENS), our_logits(plain, TOKENS))


def test_an_adapter_is_merged_into_a_packed_base(folders, out, tmp_path):
    packed, plain = folders("awq")
    expected = logits(train(plain, tmp_path / "adapter"))
    convert_model(tmp_path / "adapter", out, base=packed)
    torch.testing.assert_close(our_logits(out, TOKENS), expected, atol=1e-4, rtol=0)


def test_decoded_weights_take_the_type_of_the_others(folders, tmp_path):
    packed, plain = (
        convert_model(x, tmp_path / f"{x.name}.gguf", name="x") for x in folders("fp8 blocks", torch.bfloat16)
    )
    assert packed.preset == "BF16"
    assert packed.path.read_bytes() == plain.path.read_bytes()


@pytest.mark.parametrize(
    ("case", "damage", "message"),
    [
        ("fp8 blocks", lambda x: x.pop(f"{UP}.weight_scale_inv"), f"lacks the tensor {UP}.weight_scale"),
        ("fp8 blocks", lambda x: x.update({f"{UP}.weight_scale_inv": torch.ones(8, 4)}), r"is F32 \[8, 4\]"),
        ("fp8 blocks", lambda x: x[f"{UP}.weight"].view(torch.uint8)[3, 3].fill_(127), f"{UP}.weight .* NaN"),
        ("round early", lambda x: x.pop(f"{UP}.qzeros"), f"lacks the tensor {UP}.qzeros"),
        pytest.param(
            "mxfp4",
            lambda x: x[f"{UP}.weight_scale"][3].fill_(255),
            f"{UP}.weight .* NaN",
            marks=pytest.mark.full,
        ),
        pytest.param(
            "nvfp4",
            lambda x: x.pop(f"{UP}.weight_global_scale"),
            "lacks .*global_scale",
            marks=pytest.mark.full,
        ),
        ("gptq 4", lambda x: x.pop(f"{UP}.g_idx"), f"lacks the tensor {UP}.g_idx"),
        ("gptq 4", lambda x: x[f"{UP}.g_idx"][0].fill_(-1), "groups that have no scale"),
        ("gptq 4", lambda x: x[f"{UP}.bias"][0].fill_(1), f"does not use: {UP}.bias"),
    ],
)
def test_a_damaged_one_is_refused(folders, out, case, damage, message):
    edit_weights(packed := folders(case)[0], damage)
    with pytest.raises(GgufsmithError, match=message):
        convert_model(packed, out)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing_format": "auto_round:fake"}, "packing_format = 'auto_round:fake'"),
        ({"backend": "auto_round:exllamav2"}, "backend = 'auto_round:exllamav2'"),
        ({"extra_config": {UP: {"data_type": "mx_int"}}}, "data_type = 'mx_int'"),
        ({"rotation_config": {"hadamard_type": "hadamard"}}, "rotation_config"),
        ({"group_size": 64}, "g_idx"),
    ],
)
def test_what_auto_round_leaves_unclear_is_refused(folders, out, settings, message):
    packed = folders("round early")[0]
    edit_json(packed / "config.json", lambda config: config["quantization_config"].update(settings))
    with pytest.raises(GgufsmithError, match=message):
        convert_model(packed, out)
