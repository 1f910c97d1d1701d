"""ggufsmith beside llama.cpp: speed, error, KL divergence and memory.

docs/reference/benchmarks.md has the method.
"""

import argparse
import os
import statistics
import tempfile
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
from harness import GGUFSMITH, LLAMA_PERPLEXITY, LLAMA_QUANTIZE, heading, machine, row, timed, warm

from ggufsmith.formats.blocks import TYPES
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout, gguf_writer
from ggufsmith.formats.imatrix import Imatrix, read_imatrix, write_imatrix
from ggufsmith.formats.roles import layer_of
from ggufsmith.kernels.codec import decode, instruction_set

PRESETS = ("Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "IQ2_M")
PARTS = ("presets", "error", "memory", "demo")


def layers_of(tensors, layers):
    """The named entries of those layers, numbered anew from 0."""
    return {
        name.replace(f"blk.{old}.", f"blk.{new}."): value
        for new, old in enumerate(layers)
        for name, value in tensors.items()
        if layer_of(name) == old
    }


class Bench:
    def __init__(self, options, model, folder):
        self.options, self.model, self.folder = options, model, folder
        folder.mkdir(parents=True, exist_ok=True)

    def ours(self, *arguments, env=None):
        env = (env or os.environ) | {"GGUFSMITH_DEVICE": "cpu"}
        return timed(*GGUFSMITH, *arguments, "--threads", self.options.threads, "--json", env=env)

    @cached_property
    def texts(self):
        """The calibration text is the end of WikiText-2's test set, and evaluation reads its start."""
        whole = self.options.wiki.read_text(encoding="utf-8")
        path = self.folder / "calibration.txt"
        path.write_text(whole[whole.index(" = Nero = ") :], encoding="utf-8")
        return path, self.options.wiki

    @cached_property
    def full(self):
        path = self.folder / "full.gguf"
        if not path.exists():
            self.ours("convert", self.model, "-o", path)
        return path

    @cached_property
    def imatrix(self):
        path = self.folder / "imatrix.gguf"
        if not path.exists():
            flags = "-f", self.texts[0], "--chunks", 32, "--activations", "float"
            self.ours("imatrix", self.full, *flags, "-o", path)
        return path

    def quantize(self, source, imatrix, preset, *flags):
        """Both tools' files and runs, from one input and one imatrix."""
        files = self.folder / "ours.gguf", self.folder / "peer.gguf"
        for path in files:
            path.unlink(missing_ok=True)
        warm(source)
        ours = self.ours(
            "quantize",
            source,
            "-o",
            files[0],
            "-t",
            preset,
            "--imatrix",
            imatrix,
            "--effort",
            "fast",
            "--no-validate",
            *flags,
        )
        peer = timed(
            self.options.llama_quantize,
            "--imatrix",
            imatrix,
            *flags,
            source,
            files[1],
            preset,
            self.options.threads,
        )
        return files, (ours, peer)

    def evaluate(self, path):
        options = self.options
        sizes = "-t", options.threads, "--chunks", options.chunks
        kept = self.folder / f"reference-{options.chunks}"
        return timed(
            *LLAMA_PERPLEXITY,
            "-m",
            path,
            "-f",
            self.texts[1],
            *sizes,
            "--reference",
            self.full,
            "--keep",
            kept,
        ).json()

    def cut(self, layers, name):
        """The model and its imatrix, with only those layers."""
        source, imatrix = read_gguf(self.full), read_imatrix(self.imatrix)
        tensors = {name: tensor for name, tensor in source.tensors.items() if layer_of(name) is None}
        tensors |= layers_of(source.tensors, layers)
        source.metadata.put(f"{source.metadata.architecture}.block_count", len(layers))
        paths = self.folder / f"{name}.gguf", self.folder / f"{name}.imatrix.gguf"
        with gguf_writer(paths[0], GgufLayout(source.metadata, tensors)) as write:
            for key, tensor in tensors.items():
                write(key, 0, tensor.read_all())
        write_imatrix(
            Imatrix(name, layers_of(imatrix.entries, layers), imatrix.datasets, imatrix.chunks, 512), paths[1]
        )
        return paths


def presets(bench):
    heading(
        "Presets",
        "preset",
        "seconds",
        "llama.cpp's",
        "speed",
        "KLD",
        "llama.cpp's",
        "ratio",
        "our PPL / llama.cpp's",
        "our KLD / llama.cpp's",
    )
    ratios = []
    for preset in PRESETS:
        files, (ours, peer) = bench.quantize(bench.full, bench.imatrix, preset)
        types = [[(name, tensor.type) for name, tensor in read_gguf(path).tensors.items()] for path in files]
        assert sorted(types[0], key=str) == sorted(types[1], key=str), "the files must have the same types"
        metrics, peer_metrics = map(bench.evaluate, files)
        own = bench.ours(
            "perplexity",
            files[0],
            "-f",
            bench.texts[1],
            "--chunks",
            bench.options.chunks,
            "--reference",
            bench.full,
        ).json()
        ratios.append(metrics["kld"] / peer_metrics["kld"])
        row(
            preset,
            *(f"{value:.1f}" for value in (ours.seconds, peer.seconds, peer.seconds / ours.seconds)),
            *(f"{value:.4f}" for value in (metrics["kld"], peer_metrics["kld"])),
            *(
                f"{value:.3f}"
                for value in (ratios[-1], own["ppl"] / metrics["ppl"], own["kld"] / metrics["kld"])
            ),
        )
    print(f"\nMean KLD ratio: {statistics.mean(ratios):.3f}")


def error(bench):
    heading(f"Weighted error on layer {bench.options.layer}", "type", "ratio", "worst tensor")
    source, imatrix = bench.cut([bench.options.layer], "one-layer")
    original, entries = read_gguf(source).tensors, read_imatrix(imatrix).entries

    def errors(path, type):
        tensors = read_gguf(path).tensors
        for name, entry in entries.items():
            if tensors[name].type == type:
                rows = tensors[name].read_all()
                # The gguf package has no Q1_0.
                values = (
                    decode(rows, type)
                    if type.name == "Q1_0"
                    else gguf.dequantize(rows, gguf.GGMLQuantizationType(type.id))
                )
                misses = values - decode(original[name].read_all(), original[name].type)
                by_column = (
                    np.square(misses).reshape(tensors[name].matrices, -1, misses.shape[1]).sum(1, np.float64)
                )
                yield (by_column * entry.means()).sum()

    for type in filter(lambda type: type.quantized, TYPES.values()):
        files, _ = bench.quantize(source, imatrix, "Q8_0", "--tensor-type", f"blk={type}")
        ours, peer = (np.array(list(errors(path, type))) for path in files)
        row(type, f"{ours.sum() / peer.sum():.3f}", f"{(ours / peer).max():.3f}")


def memory(bench):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    transformers.logging.disable_progress_bar()
    heading("Peak memory in MB", "layers", "convert", "quantize")
    config = transformers.AutoConfig.from_pretrained(bench.model)
    out = bench.folder / "ours.gguf"
    for count in (2, 20, config.num_hidden_layers):
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                bench.model, num_hidden_layers=count, dtype=torch.bfloat16
            )
            model.save_pretrained(folder)
            del model
            transformers.AutoTokenizer.from_pretrained(bench.model).save_pretrained(folder)
            converted = bench.ours("convert", folder, "-o", out, "--force")
        source, imatrix = bench.cut(range(count), "cut")
        quantized = bench.ours(
            "quantize", source, "-o", out, "--force", "--imatrix", imatrix, "--no-validate"
        )
        source.unlink()
        row(count, f"{converted.peak_mb:.0f}", f"{quantized.peak_mb:.0f}")


def demo(bench):
    bench = Bench(bench.options, bench.options.demo_model, bench.folder / "demo")
    heading("The default command, from empty caches", "seconds", "peak MB", "KLD", "llama.cpp's", "ratio")
    with tempfile.TemporaryDirectory(dir=bench.folder) as empty:
        path = Path(empty, "default.gguf")
        run = bench.ours(
            "quantize",
            bench.model,
            "-o",
            path,
            env=os.environ | {"GGUFSMITH_CACHE": empty, "HF_HUB_CACHE": empty},
        )
        ours = bench.evaluate(path)["kld"]
    peer = bench.evaluate(bench.quantize(bench.full, bench.imatrix, "Q4_K_M")[0][1])["kld"]
    row(f"{run.seconds:.0f}", f"{run.peak_mb:.0f}", f"{ours:.4f}", f"{peer:.4f}", f"{ours / peer:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-quantize", type=Path, default=LLAMA_QUANTIZE)
    parser.add_argument(
        "--wiki", type=Path, default=Path("bench/wiki.txt"), help="WikiText-2's wiki.test.raw"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("bench/presets"), help="a folder for one model's files; needs 12 GB"
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--demo-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chunks", type=int, default=8, help="of the evaluation text")
    parser.add_argument("--layer", type=int, default=12, help="the one whose error is measured")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    bench = Bench(options, options.model, options.work)
    print(f"{machine()}, {instruction_set()}, {options.threads} threads")
    for part in (presets, error, memory, demo):
        if part.__name__ in options.parts:
            part(bench)


if __name__ == "__main__":
    main()
