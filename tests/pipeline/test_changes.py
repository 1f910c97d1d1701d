"""--lora, --override-kv and the RoPE overrides."""

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json
from support.ggufs import rewrite
from support.running import sweep

import ggufsmith
from ggufsmith.export.edits import Edits
from ggufsmith.formats.blocks import F16
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.formats.source import constant_tensor
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.model import Model


def adapter_for(model, path, pattern=("blk.", "token_embd", "output.w")):
    """Of rank 4 and alpha 8, on every matrix with one of those in its name."""
    random = np.random.default_rng(0)

    def change(metadata, tensors):
        architecture, weights = metadata.architecture, dict(tensors)
        metadata.clear()
        tensors.clear()
        keys = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
        for key, value in {**keys, "adapter.lora.alpha": 8.0}.items():
            metadata.put(key, value)
        for name, weight in weights.items():
            if len(weight.shape) > 1 and name.startswith(pattern) and "_inp" not in name:
                *stack, rows, columns = weight.shape
                shapes = (
                    ((rows, 4), (columns, 4)) if "embd" in name else ((*stack, 4, columns), (*stack, rows, 4))
                )
                for half, shape in zip("ab", shapes, strict=True):
                    tensors[f"{name}.lora_{half}"] = constant_tensor(
                        random.normal(0, 0.07, shape).astype(np.float32)
                    )

    return rewrite(model, path, change)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_an_adapter_runs_as_in_llama_cpp(evaluator, gguf_of, out, monkeypatch, name):
    adapter, run = adapter_for(gguf_of(name), out), evaluator.llama.run
    model = Model(
        Edits(f"{adapter}:0.7", (), None, None).apply(open_model(gguf_of(name))), CpuOps(1, True), F16
    )

    def logits(tokens):
        return torch.cat([model.head()(x) for x in sweep(model, tokens)]).view(*tokens.shape, -1)

    assert np.median(evaluator.errors(gguf_of(name), logits)) > 0.1
    monkeypatch.setattr(
        evaluator.llama, "run", lambda *arguments: run(*arguments, "--lora-scaled", f"{adapter}:0.7")
    )
    evaluator.agrees(gguf_of(name), logits)


def test_every_command_takes_the_changes(editable, gguf_of, text, tmp_path):
    """Each gives what it gives for a file with the changes made in it."""
    folder, adapter = editable("llama"), adapter_for(gguf_of("llama"), tmp_path / "a:b.gguf")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}
    edit_json(folder / "config.json", {"rope_parameters": rope, "rms_norm_eps": 0.01})
    plain = {"preset": "F32", "validate": False}
    changed = ggufsmith.quantize_model(folder, tmp_path / "changed.gguf", lora=adapter, **plain).path
    changes = {"lora": [f"{adapter}:0.25", f"{adapter}:0.75"], "rope_freq_base": 300, "rope_freq_scale": 0.25}
    changes["override_kv"] = ["llama.attention.layer_norm_rms_epsilon=float:0.01"]
    short = {"context": 64, "chunks": 1}

    def imatrix(model, **options):
        path = ggufsmith.compute_imatrix(
            model, tmp_path / "i.dat", texts=text, force=True, **short, **options
        ).path
        return read_imatrix(path).entries["blk.1.ffn_down.weight"].sums

    def quantized(model, **options):
        path = ggufsmith.quantize_model(model, tmp_path / "q.gguf", force=True, **plain, **options).path
        return ggufsmith.measure_perplexity(path, text, **short).ppl

    for measure in (
        imatrix,
        quantized,
        lambda model, **options: ggufsmith.measure_perplexity(model, text, **short, **options).ppl,
        lambda model, **options: ggufsmith.embed_texts(model, "The loop", **options).embeddings + 1,
        lambda model, **options: (
            ggufsmith.generate_text(model, "The loop", tokens=4, **options).sequences[0].probs
        ),
        lambda model, **options: list(
            map(
                ord,
                ggufsmith.measure_passkey(model, lengths=[200], depths=[0], **options)
                .trials[0]
                .reply.ljust(200),
            )
        ),
    ):
        expected = measure(changed)
        np.testing.assert_allclose(measure(gguf_of("llama"), **changes), expected, rtol=2e-3)
        assert not np.allclose(measure(gguf_of("llama")), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mistral", {"lora": "ADAPTER"}, "do not fit its shape"),
        ("mixtral", {"lora": "ADAPTER"}, "lacks"),
        ("qwen2", {"lora": "ADAPTER"}, "is for llama, and the model is qwen2"),
        ("llama", {"lora": "MODEL"}, "is not a LoRA adapter"),
        ("llama", {"lora": "ADAPTER:0,5"}, "'0,5' is no scale"),
        ("llama", {"override_kv": "llama.block_cont=2"}, "has no key llama.block_cont"),
        ("llama", {"override_kv": "llama.block_count=int:two"}, "is no uint32"),
        ("llama", {"override_kv": "llama.block_count=-1"}, "is no uint32"),
        ("llama", {"override_kv": "llama.block_count=int:3"}, "lacks the tensor blk.2"),
        ("llama", {"override_kv": "tokenizer.ggml.tokens=str:a"}, "is an array"),
        ("llama", {"override_kv": "llama.block_count"}, "cannot read"),
        ("llama", {"rope_freq_scale": 0}, "must be a positive number"),
        ("gpt2", {"rope_freq_base": 100}, "has no rotary positions"),
    ],
)
def test_a_change_that_does_not_fit_is_refused(gguf_of, out, name, options, message):
    paths = {"ADAPTER": adapter_for(gguf_of("llama"), out, ("blk.",)), "MODEL": gguf_of("llama")}
    if "lora" in options:
        file, colon, scale = options["lora"].partition(":")
        options = {"lora": f"{paths[file]}{colon}{scale}"}
    with pytest.raises(ggufsmith.GgufsmithError, match=message) as refusal:
        ggufsmith.generate_text(gguf_of(name), "x", **options)
    assert refusal.value.hint
