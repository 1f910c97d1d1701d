import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import add_token, edit_json, edit_weights
from support.running import our_logits
from support.tokenizers import VOCABULARY

from ggufsmith import GgufsmithError, UnsupportedError, convert_model

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
OUTSIDE = "../outside.safetensors", "/outside.safetensors", "..", "", "*", "a" * 300
UP = "model.layers.1.mlp.up_proj.weight"


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", changes)


def unfinished(folder):
    size = (path := folder / "model.safetensors").stat().st_size
    os.truncate(path, size * 9 // 10)
    os.truncate(path, size)


def index(shard):
    def change(folder):
        (folder / "model.safetensors").rename(folder / "first.safetensors")
        (folder / "model.safetensors.index.json").write_text(
            f'{{"weight_map": {{"a": "first.safetensors", "b": "{shard}"}}}}'
        )

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: (folder / "model.safetensors").write_text(POINTER),
            "model.safetensors is a Git LFS pointer",
        ),
        (
            lambda folder: (folder / "tokenizer.json").write_text(POINTER),
            "tokenizer.json is a Git LFS pointer",
        ),
        (
            lambda folder: os.truncate(folder / "model.safetensors", 1_000_000),
            "model.safetensors is cut short",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer files .* are malformed"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (index("second.safetensors"), "second.safetensors is missing"),
        *((index(name), "not a file in its own folder") for name in OUTSIDE),
        (config(transformers_weights="../outside.safetensors"), "not a file in its own folder"),
        (unfinished, "model.safetensors looks like an unfinished download"),
        (config(vocab_size=2**31 - 1), "vocab_size = 2147483647, which is not at most"),
        (config(rms_norm_eps=10**400), "rms_norm_eps = 1000.*float32"),
        (lambda folder: add_token(folder, id=2**31), "2,147,483,649 tokens, and the limit"),
        (
            lambda folder: edit_json(folder / "tokenizer_config.json", {"chat_template": "\ud800"}),
            "tokenizer_config.json .* half of a surrogate pair",
        ),
        (config(num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (config(num_hidden_layers=1), "does not use: model.layers.1"),
        (config(intermediate_size=500), r"shape \[512, 256\].*implies \[500, 256\]"),
        (config(hidden_size="256"), "hidden_size = '256'"),
        (config(model_type="rwkv", architectures=["RwkvForCausalLM"]), "unsupported family: RwkvForCausalLM"),
        (config(hidden_act="gelu"), "hidden_act = 'gelu'"),
        (config(rope_parameters={"rope_type": "spiral", "factor": 2}), "rope_type = 'spiral'"),
        (config(quantization_config={"quant_method": "hqq"}), "already quantized, by hqq"),
        (config(quantization={"group_size": 64, "bits": 4}), "already quantized, by MLX"),
        (config(quantization_config={"quant_method": "gptq", "bits": 1}), "bits = 1"),
        (config(quantization_config={"quant_method": "gptq", "checkpoint_format": "marlin"}), "'marlin'"),
        (config(quantization_config={"quant_method": "awq", "version": "gemv"}), "version = 'gemv'"),
        (
            config(
                quantization_config={"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}
            ),
            "mxfp6",
        ),
        (
            lambda folder: edit_weights(folder, lambda x: x.update({UP: x[UP].to(torch.int8)})),
            f"{UP} is stored as I8",
        ),
        (
            lambda folder: edit_weights(folder, lambda x: x[UP][5, 5].fill_(torch.nan)),
            "blk.1.ffn_up.weight .* NaN",
        ),
        (add_token, "'<new>' has the id 1024"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_leaves_nothing(editable, out, damage, message):
    folder = editable()
    damage(folder)
    with pytest.raises(GgufsmithError, match=message) as refusal:
        convert_model(folder, out)
    assert refusal.value.hint
    assert not list(out.parent.iterdir())


def test_padding_gives_a_new_token_the_mean_logit(editable, out):
    folder = editable()
    add_token(folder)
    logits = our_logits(convert_model(folder, out, pad_embeddings=True).path, [[5, VOCABULARY, 7]])
    torch.testing.assert_close(logits[..., -1], logits[..., :-1].mean(-1), atol=1e-5, rtol=0)


def as_mlx(folder, rename=lambda name: name):
    tensors = {rename(name): x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    return folder


def test_a_checkpoint_from_mlx_is_converted_or_named(editable, gguf_of, out):
    assert convert_model(as_mlx(editable()), out).path.read_bytes() == gguf_of("llama").read_bytes()
    own_names = as_mlx(editable("qwen3moe"), lambda name: name.replace("experts", "switch_mlp"))
    for folder in (own_names, as_mlx(editable("qwen35"))):
        with pytest.raises(UnsupportedError, match="was saved by MLX"):
            convert_model(folder, out, force=True)


def test_a_trainers_folder_names_its_checkpoints(editable, tmp_path, out):
    (run := tmp_path / "run").mkdir()
    for step in (500, 1000):
        editable().rename(run / f"checkpoint-{step}")
    with pytest.raises(GgufsmithError, match=r"checkpoints: checkpoint-1000.*checkpoint-500") as refusal:
        convert_model(run, out)
    assert str(run / "checkpoint-1000") in refusal.value.hint
