"""However a model is stored, it gives one file."""

import os

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import edit_json, edit_weights, load
from support.hub import serve
from support.running import run

from ggufsmith import InputError, convert_model, inspect_model


def resave(folder, **options):
    model = load(folder)
    model.save_pretrained(folder / "new", **options)
    (folder / "model.safetensors").unlink()
    for path in (folder / "new").iterdir():
        path.replace(folder / path.name)


def pickle(folder, change=lambda tensors: tensors, **options):
    torch.save(change(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()


def as_views(tensors):
    """Tensors that start inside their storage, and ones that are not contiguous."""
    return {
        name: torch.cat([x, x])[len(x) :] if "mlp" in name else x.t().contiguous().t()
        for name, x in tensors.items()
    }


def as_transformers_4(folder):
    def change(config):
        rope = config.pop("rope_parameters")
        config.update(rope_theta=rope.pop("rope_theta"), rope_scaling={"type": rope.pop("rope_type"), **rope})
        del config["head_dim"]

    edit_json(folder / "config.json", change)


def named_by_the_config(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    (folder / "model.safetensors").write_bytes(b"stale")
    edit_json(folder / "config.json", {"transformers_weights": "tuned.safetensors"})


def with_extras(folder):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    edit_weights(
        folder, lambda x: x.update(extra, **{"lm_head.weight": x["model.embed_tokens.weight"].clone()})
    )
    (folder / "pytorch_model.bin").write_bytes(b"stale")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n"
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", lambda folder: resave(folder, max_shard_size="2MB")),
        ("mixtral", lambda folder: resave(folder, save_original_format=False)),
        ("granitemoe", lambda folder: resave(folder, save_original_format=False)),
        ("llama", pickle),
        ("llama", lambda folder: pickle(folder, as_views)),
        ("llama", lambda folder: pickle(folder, _use_new_zipfile_serialization=False)),
        ("llama3", as_transformers_4),
        ("llama2-linear", as_transformers_4),
        ("llama3", with_extras),
        ("llama", named_by_the_config),
    ],
)
def test_the_same_model_gives_the_same_bytes(editable, gguf_of, out, name, change):
    folder = editable(name)
    change(folder)
    convert_model(folder.rename(folder.with_name("an other näme")), out, name=name)
    assert out.read_bytes() == gguf_of(name).read_bytes()


@pytest.mark.parametrize(("dtype", "type"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_auto_keeps_the_stored_type_and_widens_vectors(editable, out, dtype, type):
    folder = editable()
    edit_weights(folder, lambda tensors: tensors.update({name: x.to(dtype) for name, x in tensors.items()}))
    convert_model(folder, out)
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}
    stored = load_file(folder / "model.safetensors")
    for ours, theirs, kind in [
        ("output.weight", "lm_head.weight", type),
        ("output_norm.weight", "model.norm.weight", "F32"),
    ]:
        assert written[ours].tensor_type.name == kind
        np.testing.assert_array_equal(
            gguf.dequantize(written[ours].data, written[ours].tensor_type), stored[theirs].float()
        )


def test_a_stored_head_that_differs_unties_the_model(editable):
    folder = editable("llama3")
    edit_weights(folder, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"] + 1}))
    assert "output.weight" in [tensor.name for tensor in inspect_model(folder).tensors]


def test_no_code_in_a_pickle_is_run(editable, out, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = editable()
    pickle(folder, lambda tensors: tensors | {"trap": Trap()})
    with pytest.raises(InputError, match="more than plain tensors"):
        convert_model(folder, out)
    assert not (tmp_path / "ran").exists()


def test_a_hub_model_downloads_its_weights_only_when_they_are_read(editable, gguf_of, tmp_path):
    folder = editable()
    (folder / "pytorch_model.bin").write_bytes(b"a second copy")
    with serve(folder) as (address, downloads):
        options = {
            "env": os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf")},
            "cwd": tmp_path,
        }
        assert "would write" in run("quantize", "org/tiny", "--dry-run", **options).stdout
        assert "not a file, a folder or a model" in run("convert", "org/other", **options).stderr
        assert "model.safetensors" not in downloads
        assert run("convert", "org/tiny", **options).returncode == 0
        assert "pytorch_model.bin" not in downloads
    assert (tmp_path / "tiny-F32.gguf").read_bytes()[-1_000_000:] == gguf_of("llama").read_bytes()[
        -1_000_000:
    ]
    options["env"]["HF_HUB_OFFLINE"] = "1"
    assert run("convert", "org/tiny", "--force", **options).returncode == 0


def test_an_unknown_family_is_refused_after_its_config_alone(editable, tmp_path):
    folder = editable()
    edit_json(folder / "config.json", {"model_type": "qwen9_moe", "architectures": ["Qwen9MoeForCausalLM"]})
    with serve(folder) as (address, downloads):
        env = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf")}
        error, hint = run("quantize", "org/tiny", env=env, cwd=tmp_path).stderr.splitlines()[-2:]
    assert "unsupported family: Qwen9MoeForCausalLM" in error
    assert "nearest supported are Qwen" in hint
    assert downloads == ["config.json"]
