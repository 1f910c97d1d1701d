"""Times the default command, `perplexity` and `generate` on a whole model of the 8B shape, with random
weights. docs/internals/gpu-kernels.md has the method."""

import argparse
import os
import random
import string
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from harness import GGUFSMITH, heading, machine, row, timed, warm
from shapes import SHAPES, generate

import ggufsmith

CONTEXT = 512
PROMPT = "The history of the city begins with"
SHRUNK = replace(SHAPES["8B"], layers=2, hidden=256, inner=512, heads=2, kv_heads=1, vocabulary=512)

# The goals are for an H100 with 24 GB free.
QUANTIZE_SECONDS = 60
PERPLEXITY_RATE = 25_000
TIMES_LLAMA_CPP = 2
GENERATE_RATE = 150


def report(figure, value):
    row(figure, f"{value:,.2f}", "", "")


def report_goal(options, figure, value, goal, *, at_most=False):
    """A rehearsal's figure says nothing of the goal, so it stands alone."""
    if options.shrunk:
        report(figure, value)
        return
    reached = value <= goal if at_most else value >= goal
    row(figure, f"{value:,.2f}", f"{goal:,}", "yes" if reached else "NO")


def seconds_of(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def command(options, *arguments):
    return timed(*GGUFSMITH, *arguments, "--device", options.device)


def original(options, layers):
    """The BF16 file with that many layers. It is made once, and stays in the work folder."""
    path = options.work / f"{options.name}-{layers}-layers-BF16.gguf"
    if not path.exists():
        unfinished = generate(replace(options.shape, layers=layers), path.with_suffix(".partial"))
        unfinished.rename(path)
    return path


def quantized(options):
    """The whole model in Q4_K_M, in the page cache. It stays in the work folder too."""
    path = options.work / f"{options.name}-Q4_K_M.gguf"
    if not path.exists():
        flags = "--type", "Q4_K_M", "--calibration", "none", "--no-validate"
        command(options, "quantize", original(options, options.shape.layers), *flags, "-o", path)
    warm(path)
    return path


def time_quantize(options):
    """A run on one layer comes first, which checks the GPU and compiles the kernels."""
    output = options.scratch / "default.gguf"
    flags = ["-o", output, "--force", *(["--chunks", 1] if options.shrunk else [])]
    first = command(options, "quantize", original(options, 1), *flags)
    report("quantize, one layer and the first use of the device: seconds", first.seconds)

    model = original(options, options.shape.layers)
    warm(model)
    run = command(options, "quantize", model, *flags)
    report_goal(options, "quantize, the whole command: seconds", run.seconds, QUANTIZE_SECONDS, at_most=True)
    report("quantize: peak MB on the host", run.peak_mb)


def time_perplexity(options):
    model = quantized(options)
    chunks = 2 if options.shrunk else 512
    tokens = chunks * CONTEXT
    text = options.scratch / "letters.txt"  # the vocabulary has a token for each letter
    text.write_text("".join(random.Random(0).choices(string.ascii_lowercase, k=tokens + CONTEXT)))

    def in_this_process():
        return seconds_of(ggufsmith.measure_perplexity, model, text, chunks=chunks, device=options.device)

    in_this_process()  # imports torch, checks the GPU and compiles the kernels
    rate = tokens / in_this_process()
    report_goal(options, "perplexity, after the start: tokens a second", rate, PERPLEXITY_RATE)

    release_gpu_memory()
    ours = command(options, "perplexity", model, "-f", text, "--chunks", chunks)
    report("perplexity, the whole command: tokens a second", tokens / ours.seconds)
    if options.llama_perplexity:
        flags = "-m", model, "-f", text, "-c", CONTEXT, "--chunks", chunks, "-ngl", 99
        theirs = timed(options.llama_perplexity, *flags)
        report("llama-perplexity, the whole command: tokens a second", tokens / theirs.seconds)
        speed = theirs.seconds / ours.seconds
        report_goal(options, "perplexity / llama-perplexity", speed, TIMES_LLAMA_CPP)


def release_gpu_memory():
    """Leaves to the next command what torch has kept in this process."""
    import torch

    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def time_generate(options):
    """Most of this vocabulary has no text to stream, so the time of one token is subtracted for loading."""
    model = quantized(options)
    tokens = 256 if options.shrunk else 1024

    def seconds_for(count):
        settings = {"tokens": count, "ignore_eos": True, "device": options.device}
        return seconds_of(ggufsmith.generate_text, model, PROMPT, **settings)

    seconds_for(1 + tokens)  # imports torch, checks the GPU and compiles the kernels
    loading = seconds_for(1)
    rate = tokens / (seconds_for(1 + tokens) - loading)
    report("generate, loading and the first token: seconds", loading)
    report_goal(options, "generate: tokens a second", rate, GENERATE_RATE)


PARTS = {"quantize": time_quantize, "perplexity": time_perplexity, "generate": time_generate}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--work", type=Path, default=Path("bench"), help="a folder, which keeps 24 GB")
    parser.add_argument("--llama-perplexity", type=Path, help="llama.cpp's program, built for this GPU")
    parser.add_argument("--shrunk", action="store_true", help="a tiny model and little text, as a rehearsal")
    options = parser.parse_args(arguments)
    options.name = "shrunk" if options.shrunk else "8B"
    options.shape = SHRUNK if options.shrunk else SHAPES["8B"]

    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        options.scratch = Path(scratch)
        os.environ["GGUFSMITH_CACHE"] = scratch  # so that no earlier run's measurements are found
        heading(f"{options.name} on {options.device}, with {machine()}", "figure", "value", "goal", "reached")
        PARTS[options.part](options)


if __name__ == "__main__":
    main()
