"""Our runtime beside llama.cpp's, compiled for this machine. docs/reference/benchmarks.md has the method."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from harness import GGUFSMITH, LLAMA_PERPLEXITY, heading, machine, row, timed, warm

import ggufsmith
from ggufsmith.base.memory import UNLIMITED
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.runtime.needs import Estimator

PROMPT, STEPS = "The history of the city begins with", 64


def peer(options, model, chunks):
    """The seconds that it spends decoding."""
    flags = "-m", model, "-f", options.text, "-t", options.threads, "--chunks", chunks
    return timed(*LLAMA_PERPLEXITY, *flags).json()["decode_seconds"]


def ours(options, command, model, *flags):
    shared = "-f", options.text, "--threads", options.threads, "--device", "cpu"
    return timed(*GGUFSMITH, command, model, *shared, *flags)


def int8_peak(options):
    """Operations a second, with every thread in a loop of nothing but dot products."""
    program, source = options.work / "int8_peak", Path(__file__).with_name("int8_peak.cpp")
    subprocess.run(["c++", "-O2", "-march=native", source, "-o", program], check=True)
    loops = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(options.threads)]
    return sum(float(loop.communicate()[0]) for loop in loops)


def operations(model, tokens):
    """In matmuls. The head meets only the half of the tokens that is scored."""
    source = read_gguf(model)
    head = source.tensors["token_embd.weight"].weights
    return 2 * tokens * (sum(Estimator(source, 1, UNLIMITED).active.values()) - head / 2)


def perplexity(options):
    peak = int8_peak(options)
    title = f"perplexity, {options.chunks} chunks; the int8 peak is {peak / 1e9:.0f} GOP/s"
    heading(title, "model", "seconds", "llama.cpp's", "speed", "share of the peak")
    for model in options.models:
        warm(model)
        own = ours(options, "perplexity", model, "--chunks", options.chunks).seconds
        theirs = peer(options, model, options.chunks)
        share = operations(model, 512 * options.chunks) / own / peak
        row(model.stem, f"{own:.1f}", f"{theirs:.1f}", f"{theirs / own:.2f}", f"{share:.0%}")


def memory(options):
    heading(
        f"perplexity of {options.originals[0].stem}", "--memory", "chunks", "seconds", "peak MB", "perplexity"
    )
    for budget, chunks in (("16GiB", 3), ("1GiB", 3), ("1GiB", 30)):
        run = ours(
            options, "perplexity", options.originals[0], "--chunks", chunks, "--memory", budget, "--json"
        )
        row(budget, chunks, f"{run.seconds:.1f}", f"{run.peak_mb:.0f}", run.json()["ppl"])


def imatrix(options):
    heading(f"imatrix, {options.chunks} chunks", "model", "seconds", "llama.cpp's", "speed")
    for model in options.originals:
        warm(model)
        output = "-o", options.work / "imatrix.gguf", "--force"
        own = ours(options, "imatrix", model, "--chunks", options.chunks, *output).seconds
        theirs = peer(options, model, options.chunks)
        row(model.stem, f"{own:.1f}", f"{theirs:.1f}", f"{theirs / own:.2f}")


def our_rate(options, model, sequences):
    """From the first sequence's first piece of text to its end, so without loading and the prompts."""
    times = []
    ggufsmith.generate_text(
        model,
        [f"{index}. {PROMPT}" for index in range(sequences)],
        tokens=STEPS + 1,
        ignore_eos=True,
        threads=options.threads,
        device="cpu",
        on_text=lambda index, text: index or times.append(time.perf_counter()),
    )
    return sequences * STEPS / (times[-1] - times[0])


def generate(options):
    heading("generate, tokens a second", "model", "sequences", "ours", "llama.cpp's", "speed")
    for model in options.models:
        warm(model)
        for sequences in (1, 16):
            own = our_rate(options, model, sequences)
            flags = model, options.threads, sequences, STEPS
            theirs = float(timed(sys.executable, Path(__file__).with_name("peer_steps.py"), *flags).stdout)
            row(model.stem, sequences, f"{own:.1f}", f"{theirs:.1f}", f"{own / theirs:.2f}")


PARTS = {part.__name__: part for part in (generate, perplexity, imatrix, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, nargs="+", required=True, help="quantized files")
    parser.add_argument("--originals", type=Path, nargs="*", default=[], help="16-bit files, for imatrix")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("bench"), help="a folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chunks", type=int, default=32)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(f"{machine()}, {options.threads} threads")
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
