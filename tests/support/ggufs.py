"""GGUF files made or changed for a test."""

import gguf

from ggufsmith.formats.blocks import F16, F32
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout, gguf_writer
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import Layout


def stored(*paths):
    """Each tensor's type and bytes, as the gguf package reads them."""
    return {
        t.name: (t.tensor_type, t.data.tobytes()) for path in paths for t in gguf.GGUFReader(path).tensors
    }


def rewrite(source, path, change):
    """Copies a file, after change(metadata, tensors)."""
    model = read_gguf(source)
    tensors = dict(model.tensors)
    change(model.metadata, tensors)
    with gguf_writer(path, GgufLayout(model.metadata, tensors)) as write:
        for name, tensor in tensors.items():
            write(name, 0, tensor.read_all())
    return path


def hollow(
    path,
    arch="llama",
    layers=32,
    hidden=256,
    ffn=512,
    heads=8,
    kv_heads=8,
    experts=0,
    tied=False,
    more=None,
    stated=None,
):
    """A model of any shape, whose weights are all zero and take no room on disk. It may have `more` tensors,
    and further keys `stated`."""
    metadata = Metadata()
    metadata.put("general.architecture", arch)
    metadata.put("tokenizer.ggml.model", "none")
    keys = {
        "block_count": layers,
        "context_length": 64,
        "embedding_length": hidden,
        "feed_forward_length": ffn,
    }
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "vocab_size": 64}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5}
    keys |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    for key, value in (keys | (stated or {})).items():
        metadata.put(f"{arch}.{key}", value)

    kv = hidden // heads * kv_heads
    block = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_output": (hidden, hidden)}
    if arch == "falcon":
        block["attn_qkv"] = (hidden + 2 * kv, hidden)
    else:
        block |= {"attn_q": (hidden, hidden), "attn_k": (kv, hidden), "attn_v": (kv, hidden)}
    gated = {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    block |= {f"{name}_exps": (experts, *shape) for name, shape in gated.items()} if experts else gated
    block |= {"ffn_gate_inp": (experts, hidden)} if experts else {}
    block |= {f"{name}_shexp": shape for name, shape in gated.items()} if arch == "qwen2moe" else {}
    shapes = {
        "token_embd": (64, hidden),
        "output_norm": (hidden,),
        **({} if tied else {"output": (64, hidden)}),
    }
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= more or {}

    layout = GgufLayout(
        metadata,
        {
            f"{name}.weight": Layout(shape, F32 if len(shape) == 1 or "_inp" in name else F16)
            for name, shape in shapes.items()
        },
    )
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size)
    return path
