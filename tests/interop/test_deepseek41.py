"""DeepSeek V4.1, which transformers lacks. llama.cpp is its only oracle, besides its published config."""

import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_weights
from support.running import our_logits
from tokenizers import Tokenizer, decoders, models

import ggufsmith
from ggufsmith.arch.config import Config
from ggufsmith.arch.engram import head_sizes, multipliers, token_classes
from ggufsmith.formats.blocks import F16
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.model import Model

TOKENS = torch.randint(800, (1, 150), generator=torch.Generator().manual_seed(0))
SPARSE = {"index_topk": 12, "candidate_topk_blocks": 6, "candidate_block_size": 4}


def with_settings(editable, settings):
    folder = editable("deepseek41")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(settings))
    return folder


def test_the_published_config_gives_the_published_constants():
    published = {
        **{"engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682]},
        **{"engram_max_ngram_size": 4, "engram_vocab_size": 16000000, "engram_n_heads": 8},
    }
    sizes = head_sizes(Config("config.json", published))
    assert [sum(sizes[:24]), sum(sizes[24:])] == published["engram_num_embeddings"]
    found = multipliers(Config("config.json", published | {"engram_compressed_vocab_size": 99092}))
    assert (found[0], found[7]) == (76632096046245, 82619226485591)  # as in the model's public GGUFs


def test_tokens_that_read_alike_share_a_class(tmp_path):
    tokens = ["the", "ĠThe", "thÃ©", "Ġ", "ĊĊ", "then", "Ã", "Ä"]  # the last two are parts of characters
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert token_classes(tmp_path / "tokenizer.json") == [0, 0, 0, 1, 1, 2, 3, 4]


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engram_compressed_vocab_size": 820}, "1024 tokens in 820 classes"),
        ({"engram_num_embeddings": [420, 509]}, "engram_num_embeddings"),
        ({"index_source_layer_ids": [1, 4]}, "layer 3"),
        ({"candidate_topk_blocks": 2}, "top_k_blocks"),
        ({"gate_temp": 2.0}, "gate_temp"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(editable, out, settings, cause):
    with pytest.raises(ggufsmith.GgufsmithError, match=cause):
        ggufsmith.convert_model(with_settings(editable, settings), out)


@pytest.mark.full
@pytest.mark.parametrize("settings", [SPARSE, {"index_topk": 12}, {"num_experts_per_tok": 1}])
def test_choices_are_llama_cpps(newest, editable, gguf_of, out, settings):
    ggufsmith.convert_model(with_settings(editable, settings), out)
    ours = our_logits(out, TOKENS)[0]
    assert np.abs(newest.logits(out, TOKENS[0].tolist()) - ours.numpy()).max() < 0.005
    assert (ours - our_logits(gguf_of("deepseek41"), TOKENS)[0]).abs().max() > 0.1


@pytest.mark.full
def test_sequences_of_any_length_step_together(editable, out):
    options = {"calibration": "none", "validate": False}
    ggufsmith.quantize_model(with_settings(editable, SPARSE), out, preset="Q8_0", **options)
    ops = CpuOps(1, round_activations=True)
    expected = our_logits(out, TOKENS, ops, F16)[0]
    model = Model(open_model(out), ops, F16)
    decoder = Decoder(model)
    cache = KvCache(model, 2, 150)
    decoder.step(cache, [0], TOKENS[:, :47])
    for short, long in enumerate(range(47, 80)):
        found = decoder.step(cache, [1, 0], TOKENS[0, [short, long], None])
        assert torch.equal(found, expected[[short, long]])


@pytest.mark.full
def test_the_published_form_has_tables_in_fp8_and_parts_that_are_left_out(editable):
    folder = editable("deepseek41")
    plain = shutil.copytree(folder, folder.with_name("plain"))
    decoded = {}

    def as_published(tensors):
        for name in [name for name in tensors if name.endswith("engram.embed.weight")]:
            exponents = torch.randint(120, 123, (len(tensors[name]), 2), dtype=torch.uint8)
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", "scale")] = exponents.view(torch.float8_e8m0fnu)
            decoded[name] = tensors[name].float() * (2 ** (exponents - 127.0)).repeat_interleave(32, 1)
        for name in [*tensors]:
            tensors[name.removeprefix("model.")] = tensors.pop(name)
        spare = "vision.norm.weight", "aligner.w1.weight", "image_newline", "mtp.0.attn.wkv.weight"
        tensors |= {name: torch.ones(4) for name in (*spare, "layers.0.ffn.gate.bias_vl")}

    edit_weights(folder, as_published)
    edit_weights(plain, lambda tensors: tensors.update(decoded))
    packing = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    vision = {"model_type": "deepseek_v41_vision"}
    edit_json(folder / "config.json", {"quantization_config": packing, "vision_config": vision})
    assert torch.equal(our_logits(folder, TOKENS[:, :30]), our_logits(plain, TOKENS[:, :30]))
