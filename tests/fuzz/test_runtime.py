"""Models whose parts disagree. Under sanitize.py, these also show that the core stays in bounds."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.running import sweep

from ggufsmith import GgufsmithError, InputError
from ggufsmith.formats.blocks import F16, TYPES
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.metadata import Kind, Metadata, Value
from ggufsmith.formats.source import Layout, LazyTensor
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer

OTHERS = "llama3", "mistral3", "gemma4-moe", "nemotron_h", "deepseek2", "qwen35", "gpt-oss", "phi3", "mamba"
FAMILIES = ["mixtral", *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]


def logits(source):
    model = Model(source, CpuOps(1, round_activations=True), F16)
    return model.head()(sweep(model, torch.tensor([[5, 6, 7]]))[0])


def changed(source, key, value):
    return replace(source, metadata=Metadata(source.metadata | {key: value}))


def wrong_values(data):
    match data:
        case bool():
            return [not data]
        case int():
            return [0, 1, data + 1, 2 * data, 2**32 - 1, -1, [data], "1"]
        case float():
            return [0.0, -1.0, math.nan]
        case list():
            return [[], data[:1], [2 * item for item in data], ["1"] * len(data)]
    return ["other"]


def noise(shape, type):
    layout = Layout(shape, type)
    rows = np.random.default_rng(0).integers(0, 256, (layout.rows, layout.row_bytes), np.uint8)
    return LazyTensor(shape, type, lambda start, stop: rows[start:stop].copy())


@pytest.mark.parametrize("name", FAMILIES)
def test_any_wrong_setting_is_refused_or_gives_finite_logits(gguf_of, name):
    source = read_gguf(gguf_of(name))
    for key, value in source.metadata.items():
        for data in wrong_values(value.data) if key.startswith(source.metadata.architecture) else ():
            with suppress(GgufsmithError):
                assert logits(changed(source, key, Value(value.kind, data))).isfinite().all(), (key, data)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_wrong_shape_is_refused_by_name(gguf_of, name):
    source = read_gguf(gguf_of(name))
    for key, tensor in source.tensors.items():
        for shape in ((*tensor.shape[:-1], tensor.columns + 1), (2, *tensor.shape)):
            with pytest.raises(InputError, match=key):
                logits(replace(source, tensors=source.tensors | {key: replace(tensor, shape=shape)}))


@pytest.mark.parametrize("type", TYPES.values(), ids=str)
def test_random_bytes_of_any_type_in_any_role_run_or_are_refused(gguf_of, type):
    source = read_gguf(gguf_of("mixtral"))
    for role in (
        "token_embd",
        "blk.0.attn_norm",
        "blk.0.attn_k",
        "blk.0.ffn_gate_inp",
        "blk.1.ffn_down_exps",
    ):
        key = f"{role}.weight"
        damaged = replace(source, tensors=source.tensors | {key: noise(source.tensors[key].shape, type)})
        with suppress(GgufsmithError):
            assert logits(damaged).shape == (3, 1024)


@pytest.mark.parametrize(
    ("key", "kind", "item"),
    [("tokens", Kind.INT32, 1), ("token_type", Kind.STRING, "1"), ("merges", Kind.INT32, 1)],
)
def test_a_tokenizers_array_of_the_wrong_type_is_named(gguf_of, key, kind, item):
    source = changed(read_gguf(gguf_of("llama")), f"tokenizer.ggml.{key}", Value(kind, [item] * 1024))
    with pytest.raises(InputError, match=f"{key} is an array of"):
        Tokenizer(source.metadata)
