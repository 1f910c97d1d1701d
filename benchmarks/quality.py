"""Our files beside llama-quantize, by KL divergence. docs/quality.md has the method."""

import argparse
import functools
import json
import os
import shlex
import statistics
from pathlib import Path

from decoding import seconds_per_token
from greedy import identical_tokens
from harness import GGUFSMITH, heading, machine, row, timed, warm

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "135M-base": "HuggingFaceTB/SmolLM2-135M",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
MEASURED = ("1.7B", "Q3_K_M"), ("135M", "Q4_K_M"), ("granite", "Q4_K_M"), ("granite", "IQ2_M")
BALANCED = ("1.7B", "Q3_K_M"), ("135M", "Q4_0"), ("granite", "Q4_K_M"), ("granite", "IQ2_M")
BEST = ("135M", "IQ4_XS"), ("granite", "Q3_K_M")
CURVE = "IQ2_M", "Q3_K_M", "Q4_K_M", "Q5_K_M"
CALIBRATION_CHUNKS = 32


class Bench:
    """Files and figures stay in the work folder, so a run that was stopped goes on where it was."""

    def __init__(self, options):
        self.options, self.folder = options, options.work
        self.folder.mkdir(exist_ok=True)
        self.texts = [text.stem for text in options.texts]
        self.environment = os.environ | {
            "GGUFSMITH_CACHE": str(self.folder / "cache"),
            "GGUFSMITH_DEVICE": "cpu",
        }

    def kept(self, name, measure):
        path = self.folder / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def made(self, name, command, environment=None):
        """Runs command(path) once. Gives the file's path, size, time and peak memory."""
        path = self.folder / f"{name}.gguf"

        def make():
            path.unlink(missing_ok=True)
            run = timed(*command(path), env=environment)
            return {"size": path.stat().st_size, "seconds": run.seconds, "peak_mb": run.peak_mb}

        return self.kept(name, make) | {"path": path}

    def ours(self, name, *arguments):
        options = [*arguments, "--threads", self.options.threads]
        return self.made(name, lambda path: [*GGUFSMITH, *options, "-o", path], self.environment)

    def full(self, model):
        path = self.ours(model, "convert", MODELS[model])["path"]
        warm(path)
        return path

    def calibration(self, flag):
        return [part for text in self.options.calibration for part in (flag, text)]

    def peer(self, model, preset):
        full, flags = self.full(model), ("--chunks", CALIBRATION_CHUNKS, "--activations", "float")
        imatrix = self.ours(f"{model}-imatrix", "imatrix", full, *self.calibration("-f"), *flags)["path"]
        program, threads = self.options.llama_quantize, self.options.threads
        return self.made(
            f"{model}-{preset}-peer",
            lambda path: [program, "--imatrix", imatrix, full, path, preset, threads],
        )

    def quantized(self, model, preset, effort, own_text=False):
        """`best` is given the size of the peer's file, and the others its preset. `measured` stands for
        `balanced` with measured types."""
        peer = self.peer(model, preset)
        target = ("--size", peer["size"]) if effort == "best" else ("-t", preset)
        how = ("--types", "measured") if effort == "measured" else ("--effort", effort)
        options = (
            *target,
            *how,
            "--no-validate",
            *(() if own_text else self.calibration("--calibration")),
        )
        ours = self.ours(
            f"{model}-{preset}-{effort}{'-own' * own_text}", "quantize", self.full(model), *options
        )
        assert ours["size"] <= peer["size"] + 1024, "ours must be no larger, but for its metadata"
        return ours

    def judge(self, *arguments):
        return timed(
            *shlex.split(self.options.judge),
            "-t",
            self.options.threads,
            "--chunks",
            self.options.chunks,
            *arguments,
        ).json()

    def klds(self, model, file):
        def measure(text):
            reference = (
                "--reference",
                self.folder / f"{model}.gguf",
                "--keep",
                self.folder / f"{model}-{text.stem}",
            )
            return self.judge("-m", file["path"], "-f", text, *reference)["kld"]

        return [
            self.kept(f"{file['path'].stem}-{text.stem}", functools.partial(measure, text))
            for text in self.options.texts
        ]

    def identical(self, model, file):
        measure = functools.partial(
            identical_tokens, file["path"], self.folder / f"{model}.gguf", self.options.threads
        )
        return self.kept(f"{file['path'].stem}-greedy", measure)

    def ratios(self, model, preset, *how):
        ours, peer = (
            self.klds(model, self.quantized(model, preset, *how)),
            self.klds(model, self.peer(model, preset)),
        )
        return [a / b for a, b in zip(ours, peer, strict=True)]


def _ratio_table(bench, effort, runs):
    heading(effort, "model", "preset", "bytes / peer's", *bench.texts, "geometric mean")
    every = []
    for model, preset in runs:
        ratios = bench.ratios(model, preset, effort)
        size = bench.quantized(model, preset, effort)["size"] / bench.peer(model, preset)["size"]
        row(model, preset, f"{size:.4f}", *(f"{x:.2f}" for x in (*ratios, statistics.geometric_mean(ratios))))
        every += ratios
    print(f"\nGeometric mean {statistics.geometric_mean(every):.3f}, highest {max(every):.3f}")


def speed(bench):
    model, preset = MEASURED[0]
    peer = bench.peer(model, preset)
    decoding = bench.kept(
        f"{model}-decoding", lambda: bench.judge("-m", bench.full(model), "-f", bench.options.calibration[0])
    )
    imatrix = decoding["decode_seconds"] * CALIBRATION_CHUNKS / bench.options.chunks
    heading("Time", "types", "seconds", "peak MB", "peer's imatrix pass", "peer's quantizing", "ratio")
    for types, how in (("preset", "balanced"), ("measured", "measured")):
        ours = bench.quantized(model, preset, how)
        figures = ours["seconds"], ours["peak_mb"], imatrix, peer["seconds"]
        row(types, *(f"{x:.0f}" for x in figures), f"{ours['seconds'] / (imatrix + peer['seconds']):.2f}")


def measured(bench):
    _ratio_table(bench, "measured", MEASURED)


def generating(bench):
    """Speed depends only on the types, so the files are rounded without data."""
    heading("Generating", "model", "tokens a second", "with Q4_K_M's types", "ratio")
    for model in ("135M", "granite", "1.7B"):
        full, recipe = bench.full(model), bench.folder / f"{model}-default.toml"
        plan = *bench.calibration("--calibration"), "--dry-run", "--save-recipe", recipe, "--force"
        timed(*GGUFSMITH, "quantize", full, *plan, env=bench.environment)
        plainly = "--calibration", "none", "--no-validate"
        paths = [
            bench.ours(f"{model}-{name}", "quantize", full, *types, *plainly)["path"]
            for name, types in (("default", ("--recipe", recipe)), ("preset", ("-t", "Q4_K_M")))
        ]
        ours, plain = seconds_per_token(paths, bench.options.threads)
        row(model, f"{1 / ours:.1f}", f"{1 / plain:.1f}", f"{plain / ours:.2f}")


def balanced(bench):
    _ratio_table(bench, "balanced", BALANCED)


def best(bench):
    _ratio_table(bench, "best", BEST)


def chat(bench):
    heading("Greedy replies", "model", "preset", "effort", "identical", "peer's", "changed", "peer's")
    for model, preset, effort in ((*BALANCED[1], "balanced"), (*BEST[1], "best")):
        files = bench.quantized(model, preset, effort), bench.peer(model, preset)
        pairs = zip(*(bench.identical(model, file) for file in files), strict=True)
        row(model, preset, effort, *(f"{x:.1f}" for pair in pairs for x in pair))


def own(bench):
    heading("Calibration text", "model", "text", *bench.texts)
    for model in ("135M", "135M-base"):
        for own_text in (False, True):
            ratios = bench.ratios(model, "Q4_0", "balanced", own_text)
            row(model, "its own" if own_text else "given", *(f"{x:.2f}" for x in ratios))


def _curve_files(bench):
    yield from (("llama-quantize", preset, bench.peer("granite", preset)) for preset in CURVE)
    yield from (("balanced", preset, bench.quantized("granite", preset, "balanced")) for preset in CURVE)
    yield "best, to a size", BEST[1][1], bench.quantized(*BEST[1], "best")


def curve(bench):
    from matplotlib import pyplot

    heading("granite", "made by", "preset", "MB", *bench.texts)
    lines = {}
    for maker, preset, file in _curve_files(bench):
        klds = bench.klds("granite", file)
        row(maker, preset, f"{file['size'] / 1e6:.0f}", *(f"{x:.4f}" for x in klds))
        lines.setdefault(maker, []).append((file["size"] / 1e6, statistics.geometric_mean(klds)))
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for maker, points in lines.items():
        axes.semilogy(*zip(*points, strict=True), "o-" if len(points) > 1 else "D", label=maker)
    axes.set(
        xlabel="file size, MB", ylabel="KL divergence, geometric mean of the texts", title=MODELS["granite"]
    )
    axes.grid(which="both", alpha=0.3)
    axes.legend()
    figure.savefig(bench.folder / "quality.svg", metadata={"Date": None, "Creator": None})


PARTS = {part.__name__: part for part in (speed, measured, generating, balanced, best, chat, own, curve)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-quantize", type=Path, required=True, help="the peer's program")
    parser.add_argument("--judge", required=True, help="a command that measures a GGUF with llama.cpp")
    parser.add_argument("--calibration", type=Path, nargs="+", required=True, help="texts for both tools")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="texts to measure on")
    parser.add_argument(
        "--work", type=Path, required=True, help="a folder for files and figures; needs 25 GB"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chunks", type=int, default=8, help="of each text that is measured on")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(f"{machine()}, {options.threads} threads")
    for part in options.parts:
        PARTS[part](Bench(options))


if __name__ == "__main__":
    main()
