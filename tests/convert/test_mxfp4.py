"""gpt-oss as it is published."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from support.adapters import STACKED, TOKENS, logits, train
from support.checkpoints import edit_json, edit_weights, their_logits
from support.running import our_logits
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ggufsmith import InputError, convert_model, quantize_model


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    """The packed folder, and one with what transformers decodes from it."""
    packed, plain = (
        shutil.copytree(checkpoint("gpt-oss"), tmp_path_factory.mktemp("oss") / "model") for _ in range(2)
    )
    decoded, random = {}, torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": random}
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
            scales = tensors[f"{name}_scales"] = torch.randint(119, 123, shape, **options)
            decoded[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()

    edit_weights(packed, pack)
    edit_json(packed / "config.json", {"quantization_config": {"quant_method": "mxfp4"}})
    edit_weights(plain, lambda tensors: tensors.update(decoded))
    return packed, plain


def experts(path):
    return {x.name: x for x in gguf.GGUFReader(path).tensors if x.name.endswith("_exps.weight")}


def test_the_repacked_experts_are_the_published_ones(published, out):
    convert_model(published[0], out)
    assert [tensor.tensor_type.name for tensor in experts(out).values()] == ["MXFP4"] * 6
    torch.testing.assert_close(our_logits(out, TOKENS), their_logits(published[1], TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"effort": "fast"},
        pytest.param({"effort": "balanced"}, marks=pytest.mark.full),
        pytest.param({"effort": "best"}, marks=pytest.mark.full),
        pytest.param({"size": "1.7MB"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_quantizing_keeps_their_codes(published, out, text, llama, options):
    whole = convert_model(published[0], out.with_name("whole.gguf")).path
    quantize_model(published[0], out, calibration=text, chunks=1, validate=False, threads=1, **options)
    kept = experts(out)
    for name, tensor in experts(whole).items():
        np.testing.assert_array_equal(kept[name].data, tensor.data)
    assert np.isfinite(llama.log_probs(out, text, chunks=1)[1]).all()


def test_an_adapter_is_merged_into_decoded_experts(published, tmp_path):
    model = train(published[1], tmp_path, target_modules=["q_proj"], target_parameters=STACKED[:1])
    merged = convert_model(tmp_path, tmp_path / "merged.gguf", base=published[0]).path
    torch.testing.assert_close(our_logits(merged, TOKENS), logits(model), atol=1e-4, rtol=0)


def test_a_scale_that_llama_cpp_rejects_is_refused(published, out, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "model")
    edit_weights(folder, lambda x: x["model.layers.1.mlp.experts.down_proj_scales"][2, 3, 4].fill_(255))
    with pytest.raises(InputError, match=r"down_proj_scales .* NaN"):
        convert_model(folder, out)
