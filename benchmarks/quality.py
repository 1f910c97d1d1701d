"""Our files beside llama-quantize, by KL divergence. docs/reference/quality.md has the method."""

import argparse
import functools
import json
import os
import statistics
import tempfile
from pathlib import Path

from decoding import seconds_per_token
from greedy import identical_tokens
from harness import GGUFSMITH, LLAMA_PERPLEXITY, LLAMA_QUANTIZE, MODELS, heading, machine, row, timed, warm

RUNS = ("1.7B", "Q3_K_M"), ("135M", "Q4_K_M"), ("granite", "Q4_K_M"), ("granite", "IQ2_M")
WAYS = {
    "preset": ("--types", "preset"),
    "measured": ("--types", "measured"),
    "best": ("--types", "measured", "--effort", "best"),
}
CALIBRATION_CHUNKS = 32
SIGN_BYTES = 4 * (2048 + 8192)  # of the rotated 1.7B: one int32 for each column of its two widths
NAME_BYTES = 8192  # at most, for its list of rotated matrices


def require_no_larger(ours, peer, allowance=0):
    assert ours["size"] <= peer["size"] + 1024 + allowance, "ours must be no larger, but for its metadata"


def with_mean(ratios):
    """A table's cells for the ratios and their geometric mean."""
    return [f"{x:.2f}" for x in (*ratios, statistics.geometric_mean(ratios))]


class Bench:
    """Files and figures stay in the work folder, so a run that was stopped goes on where it was."""

    def __init__(self, options):
        self.options, self.folder = options, options.work
        self.folder.mkdir(parents=True, exist_ok=True)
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
            figures = {name: getattr(run, name) for name in ("seconds", "cpu_seconds", "peak_mb")}
            return {"size": path.stat().st_size, **figures}

        return self.kept(name, make) | {"path": path}

    def ours(self, name, *arguments):
        options = [*arguments, "--threads", self.options.threads]
        return self.made(name, lambda path: [*GGUFSMITH, *options, "-o", path], self.environment)

    def from_empty_cache(self, model, label, *flags):
        """A whole `quantize` command, with the built-in text."""
        command = *GGUFSMITH, "quantize", self.full(model), *flags, "--threads", self.options.threads
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            environment = self.environment | {"GGUFSMITH_CACHE": cache}
            return self.made(f"{model}-{label}", lambda path: [*command, "-o", path], environment)

    def full(self, model):
        path = self.ours(model, "convert", MODELS[model])["path"]
        warm(path)
        return path

    def calibration(self, flag):
        return [part for text in self.options.calibration for part in (flag, text)]

    def imatrix(self, model):
        flags = *self.calibration("-f"), "--chunks", CALIBRATION_CHUNKS, "--activations", "float"
        return self.ours(f"{model}-imatrix", "imatrix", self.full(model), *flags)["path"]

    def peer(self, model, preset):
        full = self.full(model)
        imatrix = self.imatrix(model)
        program, threads = self.options.llama_quantize, self.options.threads
        return self.made(
            f"{model}-{preset}-peer",
            lambda path: [program, "--imatrix", imatrix, full, path, preset, threads],
        )

    def quantized(self, model, preset, way):
        peer = self.peer(model, preset)
        options = "-t", preset, *WAYS[way], "--no-validate", *self.calibration("--calibration")
        ours = self.ours(f"{model}-{preset}-{way}", "quantize", self.full(model), *options)
        require_no_larger(ours, peer)
        return ours

    def evaluate(self, *arguments):
        return timed(
            *LLAMA_PERPLEXITY,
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
            return self.evaluate("-m", file["path"], "-f", text, *reference)["kld"]

        return [
            self.kept(f"{file['path'].stem}-{text.stem}", functools.partial(measure, text))
            for text in self.options.texts
        ]

    def identical(self, model, file):
        measure = functools.partial(
            identical_tokens, file["path"], self.folder / f"{model}.gguf", self.options.threads
        )
        return self.kept(f"{file['path'].stem}-greedy", measure)

    def kld_ratios(self, model, ours, peer):
        return [a / b for a, b in zip(self.klds(model, ours), self.klds(model, peer), strict=True)]

    def ratios(self, model, preset, way):
        return self.kld_ratios(model, self.quantized(model, preset, way), self.peer(model, preset))


def _ratio_table(bench, way):
    heading(" ".join(WAYS[way]), "model", "preset", "bytes / llama.cpp's", *bench.texts, "geometric mean")
    every = []
    for model, preset in RUNS:
        ratios = bench.ratios(model, preset, way)
        size = bench.quantized(model, preset, way)["size"] / bench.peer(model, preset)["size"]
        row(model, preset, f"{size:.4f}", *with_mean(ratios))
        every += ratios
    print(f"\nGeometric mean {statistics.geometric_mean(every):.3f}, highest {max(every):.3f}")


def speed(bench):
    """The bare command from an empty cache, and straight afterwards llama.cpp's two steps."""
    threads = bench.options.threads
    full = bench.full("1.7B")
    ours = bench.from_empty_cache("1.7B", "bare")
    quantizing = bench.peer("1.7B", "Q4_K_M")["seconds"]
    decoding = bench.evaluate("-m", full, "-f", bench.options.calibration[0])["decode_seconds"]
    imatrix_pass = decoding * CALIBRATION_CHUNKS / bench.options.chunks
    # While one thread works alone, the others are idle for as long.
    serial_seconds = (threads * ours["seconds"] - ours["cpu_seconds"]) / max(1, threads - 1)
    heading(
        "The bare command's time",
        *("seconds", "peak MB", "serial share", "llama.cpp's imatrix pass", "llama-quantize", "ratio"),
    )
    row(
        f"{ours['seconds']:.0f}",
        f"{ours['peak_mb']:.0f}",
        f"{serial_seconds / ours['cpu_seconds']:.1%}",
        f"{imatrix_pass:.0f}",
        f"{quantizing:.0f}",
        f"{ours['seconds'] / (imatrix_pass + quantizing):.2f}",
    )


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


def chat(bench):
    heading("Greedy completions", "model", "identical", "llama.cpp's", "changed", "llama.cpp's")
    files = bench.quantized(*RUNS[1], "measured"), bench.peer(*RUNS[1])
    pairs = zip(*(bench.identical(RUNS[1][0], file) for file in files), strict=True)
    row(RUNS[1][0], *(f"{x:.1f}" for pair in pairs for x in pair))


def _command_heading(bench, title):
    heading(title, "model", "file", "seconds", "bytes / llama.cpp's", *bench.texts, "geometric mean")


def _command_row(bench, model, preset, label, *flags, allowance=0):
    """A whole command's file beside llama-quantize's file of that preset."""
    peer = bench.peer(model, preset)
    file = bench.from_empty_cache(model, label, *flags)
    require_no_larger(file, peer, allowance)
    figures = with_mean(bench.kld_ratios(model, file, peer))
    row(model, label, f"{file['seconds']:.0f}", f"{file['size'] / peer['size']:.5f}", *figures)


def built_in(bench):
    _command_heading(bench, "The bare command")
    for model in MODELS:
        _command_row(bench, model, "Q4_K_M", "bare")


def rotation(bench):
    """llama.cpp does not allow rotation in granite's architecture."""
    peer = bench.peer("1.7B", "Q4_K_M")
    fast = "-t", "Q4_K_M", "--imatrix", bench.imatrix("1.7B"), "--no-validate"
    _command_heading(bench, "Rotation")
    _command_row(bench, "1.7B", "Q4_K_M", "rotated", "--rotate")
    _command_row(bench, "1.7B", "Q4_K_M", "rotated-size", "--rotate", "--size", f"{peer['size']}B")
    # A preset's types leave no room for the rotation's metadata, as measured types do.
    _command_row(
        bench, "1.7B", "Q4_K_M", "rotated-fast", "--rotate", *fast, allowance=SIGN_BYTES + NAME_BYTES
    )
    _command_row(bench, "1.7B", "Q3_K_M", "rotated-Q3_K_M", "--rotate", "-t", "Q3_K_M", "--types", "measured")
    _command_row(bench, "135M", "Q4_K_M", "rotated", "--rotate")
    paths = [bench.folder / "1.7B-rotated.gguf", peer["path"]]
    rotated, plain = seconds_per_token(paths, bench.options.threads)
    print(f"\nRotated, llama.cpp generates {plain / rotated:.2f} times as fast as with Q4_K_M's types")


def draw(ratios, path):
    """`ratios` has each model's KL divergence by the bar's label, as a ratio to llama-quantize's."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    places = {model: 4 * number for number, model in enumerate(MODELS)}
    lines = {"llama-quantize, with an imatrix": dict.fromkeys(MODELS, 1), **ratios}
    for offset, (label, by_model) in enumerate(lines.items()):
        bars = axes.bar([places[model] + offset for model in by_model], by_model.values(), 0.9, label=label)
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks(
        [place + 1 for place in places.values()], [name.split("/")[1] for name in MODELS.values()]
    )
    axes.tick_params(axis="x", labelsize=8)
    axes.set(ylabel="KL divergence, as a ratio", ylim=(0, 1.45), title="Closer at the size of Q4_K_M")
    axes.legend(ncols=2, loc="upper left", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def plot(bench):
    def ratio(model, label, *flags):
        file = bench.from_empty_cache(model, label, *flags)
        return statistics.geometric_mean(bench.kld_ratios(model, file, bench.peer(model, "Q4_K_M")))

    ratios = {
        "ggufsmith": {model: ratio(model, "bare") for model in MODELS},
        "ggufsmith --rotate": {model: ratio(model, "rotated", "--rotate") for model in ("135M", "1.7B")},
    }
    draw(ratios, bench.folder / "quality.svg")


PARTS = {way: functools.partial(_ratio_table, way=way) for way in WAYS}
PARTS = (
    {"speed": speed} | PARTS | {part.__name__: part for part in (generating, chat, built_in, rotation, plot)}
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-quantize", type=Path, default=LLAMA_QUANTIZE)
    parser.add_argument("--calibration", type=Path, nargs="+", required=True, help="texts for both tools")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="texts to measure on")
    parser.add_argument(
        "--work", type=Path, default=Path("bench/quality"), help="a folder for files and figures; needs 25 GB"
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
