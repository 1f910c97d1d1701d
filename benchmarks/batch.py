"""A job beside a script over llama.cpp's programs. docs/reference/benchmarks.md has the method."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from harness import GGUFSMITH, LLAMA_PERPLEXITY, LLAMA_QUANTIZE, heading, machine, row, timed, warm

PRESETS = "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "IQ2_M"
CALIBRATION_CHUNKS, VALIDATION_CHUNKS = 32, 8


def write_job(options, path, files):
    settings = {
        "calibration": options.calibration.absolute(),
        "text": options.text.absolute(),
        "chunks": CALIBRATION_CHUNKS,
        "validation_chunks": VALIDATION_CHUNKS,
        "effort": "fast",
    }
    lines = [f"{key} = {json.dumps(value, default=str)}" for key, value in settings.items()]
    source = json.dumps(str(options.model.absolute()))
    path.write_text("\n".join([*lines, "[[models]]", f"source = {source}", 'folder = "model"', *files]))
    return path


def ours(options, job, *flags):
    env = os.environ | {"GGUFSMITH_CACHE": str(job.parent / "cache")}
    return timed(*GGUFSMITH, "batch", job, "--threads", options.threads, "--device", "cpu", *flags, env=env)


def decoding(options, model, text, chunks):
    """The seconds that the tuned llama.cpp spends on that text."""
    flags = "-m", model, "-f", text, "-t", options.threads, "--chunks", chunks
    return timed(*LLAMA_PERPLEXITY, *flags).json()["decode_seconds"]


def script(options, folder):
    """Each step and its seconds. It is given the job's imatrix, and pays for a pass over its text."""
    yield "imatrix", decoding(options, options.model, options.calibration, CALIBRATION_CHUNKS)
    yield "reference", decoding(options, options.model, options.text, VALIDATION_CHUNKS)
    imatrix, out = folder / "quants/model/model.imatrix.gguf", folder / "peer.gguf"
    for preset in PRESETS:
        warm(options.model)
        run = timed(options.llama_quantize, "--imatrix", imatrix, options.model, out, preset, options.threads)
        yield f"quantize {preset}", run.seconds
        yield f"evaluate {preset}", decoding(options, out, options.text, VALIDATION_CHUNKS)


def making(options, folder):
    job = write_job(options, folder / "job.toml", [f"presets = {json.dumps(PRESETS)}"])
    warm(options.model)
    first, again = ours(options, job), ours(options, job)
    print(f"\n{first.stdout}")
    heading("The script", "step", "seconds")
    total = 0
    for step, seconds in script(options, folder):
        row(step, f"{seconds:.1f}")
        total += seconds
    heading("The job", "seconds", "peak MB", "script's seconds", "speed", "rerun's seconds")
    figures = first.seconds, first.peak_mb, total
    row(*(f"{figure:.0f}" for figure in figures), f"{total / first.seconds:.2f}", f"{again.seconds:.1f}")


def planning(options, folder):
    heading("--dry-run", "files", "seconds")
    for count in (10, 100, 1000):
        variants = (f'[[models.variants]]\nname = "v{i}"\npreset = "{PRESETS[i % 8]}"' for i in range(count))
        job = write_job(options, folder / "many.toml", variants)
        if count == 10:
            ours(options, job, "--dry-run")  # hashes the model
        row(count, f"{ours(options, job, '--dry-run').seconds:.1f}")


PARTS = {part.__name__: part for part in (making, planning)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-quantize", type=Path, default=LLAMA_QUANTIZE)
    parser.add_argument("--model", type=Path, required=True, help="a 16-bit GGUF")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--work", type=Path, default=Path("bench"), help="a folder with room for all the files"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(f"{machine()}, {options.threads} threads")
    for part in options.parts:
        PARTS[part](options, Path(tempfile.mkdtemp(prefix=f"{part}-", dir=options.work)))


if __name__ == "__main__":
    main()
