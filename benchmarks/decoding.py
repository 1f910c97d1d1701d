"""How fast llama.cpp generates with each type. It gives the `decoding` of formats/blocks.py."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from harness import GGUFSMITH, heading, machine, row, timed

TYPES = (
    "Q4_K",
    "Q2_K",
    "Q3_K",
    "IQ3_S",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_K",
    "Q5_1",
    "Q6_K",
    "Q8_0",
    "F16",
)


def seconds_per_token(paths, threads, rounds=5, tokens=16):
    """The files take turns, so that a change in the machine's speed meets them all."""
    from llama_cpp import Llama

    models = [
        Llama(str(path), n_ctx=256, n_threads=threads, flash_attn=True, verbose=False) for path in paths
    ]
    times = [[] for _ in models]
    for _ in range(rounds):
        for model, own in zip(models, times, strict=True):
            model.reset()
            for token in range(100, 100 + tokens):
                start = time.perf_counter()
                model.eval([token])
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a 16-bit GGUF, far larger than the processor's caches")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(f"{machine()}, {options.threads} threads")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{type}.gguf") for type in TYPES]
        for type, path in zip(TYPES, paths, strict=True):
            flags = "--tensor-type", f".={type}", "--calibration", "none", "--no-validate"
            timed(*GGUFSMITH, "quantize", options.model, *flags, "-o", path)
        seconds = seconds_per_token(paths, options.threads)
    heading("Generating", "type", "ms for a token", "beside Q4_K")
    for type, each in zip(TYPES, seconds, strict=True):
        row(type, f"{1000 * each:.1f}", f"{each / seconds[0]:.2f}")


if __name__ == "__main__":
    main()
