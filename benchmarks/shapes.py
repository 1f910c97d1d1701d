"""Times the default command on a few layers of a large model's shape, and extrapolates to the whole.
docs/reference/benchmarks.md has the method."""

import argparse
import os
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from harness import heading, machine, row

from ggufsmith.formats.blocks import BF16, F32
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.source import Layout
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.preparation import prepare_stages
from ggufsmith.pipeline.quantize import write_models
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.runtime.needs import Needs


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    head_size: int = 128

    def tensors(self):
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        layer = {"attn_norm": (hidden,), "attn_q": (queries, hidden), "attn_k": (keys, hidden)}
        layer |= {"attn_v": (keys, hidden), "attn_output": (hidden, queries), "ffn_norm": (hidden,)}
        gated = {
            "ffn_gate": (self.inner, hidden),
            "ffn_up": (self.inner, hidden),
            "ffn_down": (hidden, self.inner),
        }
        if self.experts:
            layer |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
            layer |= {"ffn_gate_inp": (self.experts, hidden)}
            gated = {f"{name}_exps": (self.experts, *shape) for name, shape in gated.items()}
        shapes = {
            "token_embd": (self.vocabulary, hidden),
            "output": (self.vocabulary, hidden),
            "output_norm": (hidden,),
        }
        shapes |= {
            f"blk.{n}.{name}": shape for n in range(self.layers) for name, shape in (layer | gated).items()
        }
        return {f"{name}.weight": Layout(shape, BF16 if shape[1:] else F32) for name, shape in shapes.items()}


SHAPES = {
    "8B": Shape("llama", 32, 4096, 14336, 32, 8, 128256),  # Llama 3 8B
    "30B": Shape("qwen3moe", 48, 2048, 768, 32, 4, 151936, experts=128),  # Qwen3-30B-A3B
}


def shrunk(shape, **sizes):
    """A tiny model of the same family, for tests and rehearsals."""
    tiny = replace(
        shape, hidden=256, inner=256, heads=2, kv_heads=1, vocabulary=512, experts=shape.experts // 8
    )
    return replace(tiny, **sizes)


def _metadata(shape, path):
    """The vocabulary has only bytes, and tokens that no text uses."""
    writer, kinds = gguf.GGUFWriter(path, shape.architecture), gguf.TokenType
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(shape.inner)
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL, "▁": kinds.NORMAL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"<spare{number}>": kinds.UNUSED for number in range(shape.vocabulary - len(tokens))}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens])
    writer.add_token_types([*map(int, tokens.values())])
    writer.add_token_scores([0.0] * len(tokens))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_gguf(path).metadata


def generate(shape, path, *, hollow=False):
    """With random weights. A `hollow` file takes no room, and serves only a dry run."""
    layout, random = GgufLayout(_metadata(shape, path), shape.tensors()), np.random.default_rng(0)
    noise = (random.normal(0, 0.02, 1 << 22).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size)
        for name, tensor in layout.tensors.items():
            for start, stop in [*tensor.tiles()][-1 if hollow else 0 :]:
                file.seek(layout.offsets[name] + start * tensor.row_bytes)
                count = min((stop - start) * tensor.columns, 1 << 12 if hollow else len(noise) // 2)
                file.seek(((stop - start) * tensor.columns - count) * tensor.type.bytes, os.SEEK_CUR)
                first = random.integers(len(noise) // 2)
                file.write(np.ones(count, np.float32) if tensor.type == F32 else noise[first : first + count])
    return path


@contextmanager
def prepared(path, options):
    given = QuantizeOptions(
        {"model": path, "output": path.with_suffix(".out.gguf"), "force": True, **options}
    )
    with Workspace(source := given.open_source(), given.resources) as space:
        yield space, prepare_stages(source, given)


def estimates(space, stages):
    """As a dry run makes them. The reference runs along with rounding."""
    estimator, texts = space.estimator(opened=True), stages.load_texts.texts
    groups = {
        "types": stages.make_plan.uses,
        "rounding": [*stages.round_layers.uses, *stages.validate.uses, stages.round_layers],
        "validation": [stages.validate],
    }
    return {
        name: sum((part.needs(estimator, texts) for part in parts), Needs()).seconds
        for name, parts in groups.items()
    }


def timings(space, stages):
    marks, datasets = [time.perf_counter()], stages.load_texts.run(space)
    reference = stages.validate.start(space, datasets)
    plan = stages.make_plan.run(space, datasets)
    marks.append(time.perf_counter())
    [file] = write_models(space, [(stages, plan)], datasets, [reference.follower])
    marks.append(time.perf_counter())
    stages.validate.run(reference, file, datasets)
    return np.diff([*marks, time.perf_counter()])


def report(name, layers, folder, options):
    whole = generate(SHAPES[name], folder / "whole.gguf", hollow=True)
    with prepared(whole, options | {"dry_run": True}) as run:
        expected = estimates(*run)
    with prepared(generate(replace(SHAPES[name], layers=layers), folder / "few.gguf"), options) as run:
        few, seconds, ops = estimates(*run), timings(*run), run[0].backend.ops
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    title = (
        f"{name} on {machine() if ops.name == 'cpu' else ops.device.description}, peak {peak / 1e6:.0f} MB"
    )
    heading(
        title, "stage", f"{layers} layers: seconds", "estimated", "whole, extrapolated: minutes", "estimated"
    )
    rows = np.array(
        [
            (t, few[s], t * expected[s] / few[s] / 60, expected[s] / 60)
            for s, t in zip(few, seconds, strict=True)
        ]
    )
    for stage, figures in zip([*few, "all"], [*rows, rows.sum(0)], strict=True):
        row(stage, *(f"{x:.0f}" for x in figures[:2]), *(f"{x:.1f}" for x in figures[2:]))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--chunks", type=int, help="of the built-in text; default: as in quantize")
    parser.add_argument("--work", type=Path, help="where to put 6 GB for a while")
    given = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        os.environ["GGUFSMITH_CACHE"] = folder
        report(given.shape, given.layers, Path(folder), {"device": given.device, "chunks": given.chunks})


if __name__ == "__main__":
    main()
