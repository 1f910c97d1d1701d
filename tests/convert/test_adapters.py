"""Adapters, merged as PEFT merges them and applied by llama.cpp."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.adapters import STACKED, TOKENS, logits, train, wearing
from support.checkpoints import edit_json, edit_weights, load, random_model
from support.ggufs import rewrite
from support.hub import serve
from support.models import FURTHER
from support.newest import Refused
from support.running import our_logits, run

from ggufsmith import GgufsmithError, UnsupportedError, convert_model, quantize_model, tokenize_file
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.source import constant_tensor
from ggufsmith.pipeline.opening import open_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
TRAINED = TOKENS[0, :3].tolist()
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": STACKED}
PATTERNS = {"rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 8}, "alpha_pattern": {"^model.layers.0.*": 11}}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def assert_gives(path, expected):
    torch.testing.assert_close(our_logits(path, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    train(checkpoint("llama"), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(trained, folder):
    return shutil.copytree(trained, folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"], "use_rslora": True, **PATTERNS}),
        ("llama", {"use_dora": True, **ENDS}),
        ("llama", {"trainable_token_indices": {"embed_tokens": TRAINED, "lm_head": TRAINED[:2]}}),
        ("llama2-linear", {"bias": "all"}),
        full("llama2-linear", {"lora_bias": True}),
        ("llama3", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
        ("mixtral", EXPERTS | {"target_parameters": [*STACKED[::-1], "gate.weight"]}),
        full("gpt-oss", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
        full("qwen3moe", {}),
        full("gptneox", {"modules_to_save": ["lm_head"]}),
        *(full(name, EXPERTS) for name in ("granitemoe", "gemma4-moe", "lfm2moe", "qwen35moe")),
    ],
    ids=str,
)
def test_a_merge_is_pefts(checkpoint, folder, name, options, monkeypatch):
    gelu = torch.nn.functional.gelu  # llama.cpp has only the tanh form, and so do we
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, approximate=None: gelu(x, approximate="tanh"))
    model = train(checkpoint(name), folder, **options)
    assert_gives(folder, logits(model.merge_and_unload()))


@pytest.mark.parametrize(
    "options",
    [
        ENDS,
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": TRAINED},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_head_is_as_it_was_in_training(checkpoint, folder, options):
    expected = logits(train(checkpoint("llama3"), folder, **options))
    assert_gives(folder, expected)


@pytest.mark.parametrize("name", [full("llama"), "llama3"])
def test_a_resized_embedding_comes_with_its_tokenizer(checkpoint, folder, tmp_path, name):
    model, tokenizer = load(checkpoint(name)), transformers.AutoTokenizer.from_pretrained(checkpoint(name))
    tokenizer.add_tokens(["<brand new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = logits(train(None, folder, model))
    tokenizer.save_pretrained(folder)
    assert_gives(folder, expected)
    (tmp_path / "text").write_text("<brand new>")
    assert tokenize_file(folder, tmp_path / "text")[-1] == len(tokenizer) - 1


@pytest.mark.full
def test_a_multimodal_adapter_gives_its_text_model(editable, folder):
    base = editable("gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=json.loads((base / "config.json").read_text()),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    random_model(config).save_pretrained(base)
    model = train(base, folder)
    assert any("vision" in name for name in load_file(folder / WEIGHTS))
    assert_gives(folder, logits(model.merge_and_unload()))


def test_experts_from_an_older_peft_are_transposed(checkpoint, folder):
    """Mixtral's down_proj is square here, so only the version tells."""
    expected = logits(train(checkpoint("mixtral"), folder, **EXPERTS))
    tensors = load_file(folder / WEIGHTS)
    for a in [name for name in tensors if "experts" in name and "lora_A" in name]:
        old_a, old_b = tensors[a].view(8, 4, -1), tensors[b := a.replace("lora_A", "lora_B")].view(-1, 4, 8)
        tensors[a], tensors[b] = old_b.permute(2, 1, 0).flatten(0, 1), old_a.permute(2, 1, 0).flatten(1)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / WEIGHTS)
    edit_json(folder / CONFIG, {"peft_version": "0.18.1"})
    assert_gives(folder, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", ENDS), ("llama", {"use_dora": True}), ("qwen3moe", EXPERTS)],
    ids=str,
)
def test_an_mlx_adapter_is_pefts_in_another_layout(checkpoint, folder, name, options):
    expected, tensors = logits(train(checkpoint(name), folder, **options)), {}
    for key, x in load_file(folder / WEIGHTS).items():
        module, _, kind = key.removeprefix("base_model.model.").removesuffix(".weight").partition(".lora_")
        side = f"lora_{kind[-1:].lower()}"
        if "experts" in module:
            x = x.view(4, 4, -1) if kind == "A" else x.view(-1, 4, 4).permute(2, 0, 1)
            names = ["gate_proj", "up_proj"] if "base_layer" in module else ["down_proj"]
            for own, half in zip(names, [x, x] if kind == "A" else x.chunk(len(names), 1), strict=False):
                tensors[f"{module.partition('experts')[0]}switch_mlp.{own}.{side}"] = half
        elif kind:
            tensors[f"{module}.{'m' if x.ndim == 1 else side}"] = x.t()
    shutil.rmtree(folder)
    folder.mkdir()
    save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / "adapters.safetensors")
    kind = {"fine_tune_type": "dora" if "use_dora" in options else "lora"}
    config = {"model": str(checkpoint(name)), "lora_parameters": {"rank": 4, "scale": 1.5}}
    (folder / CONFIG).write_text(json.dumps(config | kind))
    assert_gives(folder, expected)


def test_a_16_bit_base_gives_a_16_bit_file_and_f32_loses_nothing(editable, folder, out):
    edit_weights(base := editable(), lambda x: x.update({name: y.bfloat16() for name, y in x.items()}))
    expected = logits(train(base, folder, modules_to_save=["lm_head"]))
    assert {tensor.type for tensor in convert_model(folder, out).tensors if len(tensor.shape) > 1} == {"BF16"}
    assert_gives(convert_model(folder, out, type="f32", force=True).path, expected)


def test_an_adapter_has_its_own_name_and_the_bases_languages(adapter, editable, out):
    (base := editable()).joinpath("README.md").write_text("---\nbase_model: org/older\nlanguage: de\n---\n")
    edit_json(adapter / "adapter_config.json", {"base_model_name_or_path": "org/base"})
    (run := out.with_name("sorter")).mkdir()
    metadata = read_gguf(convert_model(adapter.rename(run / "checkpoint-90"), out, base=base).path).metadata
    assert (metadata["general.name"].data, metadata["general.languages"].data) == ("sorter", ["de"])
    assert "general.base_model.0.name" not in metadata  # a local path can look like a Hub id


def test_a_merge_needs_no_torch_and_has_the_same_bytes_anywhere(adapter, editable, out):
    convert_model(adapter, out)
    script = "import sys, ggufsmith as g; g.convert_model(*sys.argv[1:3], base=sys.argv[3], threads=1); "
    command = [sys.executable, "-c", script + "assert 'torch' not in sys.modules"]
    (other := adapter.with_name("other")).mkdir()
    arguments = adapter.rename(other / adapter.name), out.with_name("again.gguf"), editable()
    subprocess.run([*command, *arguments], check=True, env=os.environ | {"GGUFSMITH_ISA": "baseline"})
    assert arguments[1].read_bytes() == out.read_bytes()


@pytest.mark.parametrize("function", [convert_model, quantize_model])
def test_no_input_is_overwritten(adapter, editable, function):
    base = editable()
    for path in (adapter / WEIGHTS, base / "model.safetensors"):
        with pytest.raises(GgufsmithError, match="input"):
            function(adapter, path, base=base, force=True)


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, changes)


def renamed(old, new):
    def change(folder):
        tensors = {name.replace(old, new): x.clone() for name, x in load_file(folder / WEIGHTS).items()}
        save_file(tensors, folder / WEIGHTS)

    return change


@pytest.mark.parametrize("adapter_only", [False, full(True)])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (config(peft_type="IA3"), "peft_type = 'IA3'"),
        (config(init_lora_weights="pissa"), "init_lora_weights = 'pissa'"),
        (config(task_type="SEQ_CLS"), "task_type"),
        (config(use_qalora=True), "use_qalora"),
        (config(r=8), "the rank 8"),
        (config(lora_alpha="6"), "lora_alpha = '6'"),
        (config(use_dora=True), "lacks the tensor .*magnitude"),
        (config(base_model_name_or_path="/no/such/folder"), "the base of the adapter .* does not exist"),
        (config(base_model_name_or_path=None), "names no base"),
        (renamed("layers.1", "layers.2"), "meet no weight of its base: model.layers.2"),
        (renamed("v_proj.lora_B", "v_proj.lora_C"), "lacks the tensor .*v_proj.lora_B"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"no {WEIGHTS}"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(adapter, out, damage, message, adapter_only):
    damage(adapter)
    with pytest.raises(GgufsmithError, match=message) as refusal:
        convert_model(adapter, out, adapter_only=adapter_only)
    assert refusal.value.hint
    assert not list(out.parent.iterdir())


def test_the_options_must_suit_the_model(adapter, checkpoint, gguf_of, out):
    for model, options, message in [
        (adapter, {"base": checkpoint("odd")}, r"a weight of \[.*but the base has"),
        (adapter, {"base": gguf_of("llama")}, "not a checkpoint"),
        (adapter, {"adapter_only": True, "type": "q8_0"}, "too short"),
        (checkpoint("llama"), {"base": checkpoint("llama")}, "--base is for an adapter"),
        (checkpoint("llama"), {"adapter_only": True}, "not a PEFT or MLX adapter"),
    ]:
        with pytest.raises(GgufsmithError, match=message):
            convert_model(model, out, **options)
    with pytest.raises(GgufsmithError, match="holds an adapter"):
        open_model(convert_model(adapter, out, adapter_only=True).path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": ".*(_proj|embed_tokens|lm_head)", "use_rslora": True, **PATTERNS}),
        full("qwen35", {}),
        full("gpt-oss", EXPERTS),
        full("mixtral", EXPERTS),
        full("lfm2moe", EXPERTS),
        *(full(name, {}) for name in ("gpt2", "gemma2", "gptneox", "qwen3next", "falcon-40b")),
    ],
    ids=str,
)
def test_llama_cpp_applies_a_gguf_adapter(checkpoint, gguf_of, folder, out, llama, text, name, options):
    train(checkpoint(name), folder, **options)
    merged = convert_model(folder, out.with_name("merged.gguf")).path
    convert_model(folder, out, adapter_only=True)
    expected = llama.log_probs(merged, text, 64, 1)[1]
    found = wearing(llama, out).log_probs(gguf_of(name), text, 64, 1)[1]
    assert np.quantile(np.sqrt(((found - expected) ** 2).mean(-1)), 0.9) < 0.005


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"modules_to_save": ["lm_head"]}, "whole tensors.*lm_head.weight"),
        ("llama", {"trainable_token_indices": TRAINED}, "whole tensors.*embed_tokens"),
        ("llama3", ENDS, "ties its head"),
        ("deepseek3", {"target_modules": ["kv_b_proj"]}, "does not apply .*kv_b_proj"),
        full("glm4moe", {"target_modules": ["o_proj"]}, "does not apply .*o_proj"),
    ],
)
def test_what_a_gguf_adapter_cannot_do_is_refused(checkpoint, folder, out, name, options, message):
    train(checkpoint(name), folder, **options)
    with pytest.raises(GgufsmithError, match=message):
        convert_model(folder, out, adapter_only=True)


def test_a_copy_of_the_embedding_that_is_not_the_bases_is_not_dropped(editable, folder, out):
    train(base := editable(), folder, **ENDS)
    edit_weights(base, lambda tensors: tensors["model.embed_tokens.weight"][5].zero_())
    with pytest.raises(GgufsmithError, match=r"whole tensors.*embed_tokens"):
        convert_model(folder, out, adapter_only=True)


@pytest.mark.full
def test_a_nemotron_adapter_fits_a_base_in_llama_cpps_layout(newest, checkpoint, gguf_of, folder, out):
    """Its converter puts row j of each head beside row j + 48."""
    base, weights = out.with_name("base.gguf"), load_file(checkpoint("nemotron_h") / "model.safetensors")

    def as_its_converter(_, tensors):
        for side in "qk":
            x = next(x for name, x in weights.items() if name.endswith(f"{side}_proj.weight"))
            rows = x.view(-1, 2, 48, 256).transpose(1, 2).reshape(x.shape).numpy()
            tensors[f"blk.2.attn_{side}.weight"] = constant_tensor(rows)

    rewrite(gguf_of("nemotron_h"), base, as_its_converter)
    expected = logits(train(checkpoint("nemotron_h"), folder, target_modules=["q_proj", "k_proj"]))[0]
    found = newest.logits(base, TOKENS[0].tolist(), convert_model(folder, out, adapter_only=True).path)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in FURTHER if name != "muse-glimmer"])
def test_llama_cpp_applies_each_update_or_it_is_refused(newest, checkpoint, gguf_of, tmp_path, out, name):
    modules = {
        key.rpartition(".")[2]
        for key, module in load(checkpoint(name)).named_modules()
        if type(module) is torch.nn.Linear and key != "lm_head"
    }
    faults = []
    refused_by_peft = {
        **dict.fromkeys(("granitehybrid", "falcon"), {"out_proj"}),  # noqa: RUF024
        **dict.fromkeys(("ernie", "glm", "deepseek32"), {"gate_proj", "up_proj"}),  # noqa: RUF024
        "gemma3n": {"0", "1", "2"},  # which name its layers too
    }.get(name.split("-")[0], set())
    for module in sorted(modules - refused_by_peft):
        expected = logits(train(checkpoint(name), folder := tmp_path / module, target_modules=[module]))[0]
        merged = convert_model(folder, out, force=True).path
        assert np.quantile((our_logits(merged, TOKENS)[0] - expected).abs().amax(1), 0.9) < 0.001, module
        if (
            name == "gemma3n"
        ):  # llama.cpp's deviation of 512 gates moves a logit by 0.0085 without any adapter
            expected = torch.from_numpy(newest.logits(merged, TOKENS[0].tolist()))
        with suppress(UnsupportedError):
            file = convert_model(folder, out, adapter_only=True, force=True).path
            try:
                assert (
                    np.abs(newest.logits(gguf_of(name), TOKENS[0].tolist(), file) - expected.numpy()).max()
                    < 0.005
                )
            except (AssertionError, Refused):
                faults.append(module)
    assert not faults


@pytest.mark.full
def test_an_adapter_or_its_base_may_be_on_the_hub(adapter, checkpoint, out, tmp_path):
    expected = convert_model(adapter, out).path.read_bytes()[-1_000_000:]

    def convert(address, home, *arguments):
        env = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / home), "HF_HUB_OFFLINE": "0"}
        done = run("convert", *arguments, "-o", out, "--force", env=env)
        assert done.returncode == 0, done.stderr
        return out.read_bytes()[-1_000_000:]

    with serve(adapter) as (address, _):
        assert convert(address, "first", "org/tiny") == expected
    config(base_model_name_or_path="org/tiny")(adapter)
    with serve(checkpoint("llama")) as (address, downloads):
        convert(address, "second", adapter, "--adapter-only")
        assert downloads == ["config.json"]
        assert convert(address, "second", adapter) == expected
