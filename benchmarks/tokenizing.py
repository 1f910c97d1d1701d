"""Times `tokenize` beside llama-tokenize, whole commands, on each of the public vocabularies.

python benchmarks/tokenizing.py [--data ../shared/data] [--llama .tools/llama.cpp/bin] [--runs 5] [--unbroken]
"""

import argparse
import json
import os
import re
import resource
import tempfile
from pathlib import Path

from harness import GGUFSMITH, heading, machine, row, timed


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measured(*command, env=None):
    """A run and its CPU seconds, which include the harness's small launcher."""
    before = children_cpu()
    run = timed(*command, env=env)
    return run, children_cpu() - before


def ours(model, text, env):
    return measured(*GGUFSMITH, "tokenize", model, "-f", text, "--json", env=env)


def side_by_side(models, text, llama, runs, env):
    heading(
        f"{text.name}, least of {runs}", "vocabulary", "CPU s", "llama.cpp", "wall s", "llama.cpp", "same ids"
    )
    for model in models:
        theirs = llama / "llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable"
        pairs = [(ours(model, text, env), measured(*theirs)) for _ in range(runs)]
        sides = list(zip(*pairs, strict=True))
        (our_run, _), (their_run, _) = pairs[0]
        row(
            model.stem.removeprefix("ggml-vocab-"),
            *(f"{min(cpu for _, cpu in side):.2f}" for side in sides),
            *(f"{min(run.seconds for run, _ in side):.2f}" for side in sides),
            our_run.json()["ids"] == json.loads(their_run.stdout),
        )


def unbroken(models, text, folder, env):
    heading("One word, made of the text's letters", "vocabulary", "MB", "CPU s", "peak MB")
    letters, path = re.sub(b"[^A-Za-z]", b"", text.read_bytes()), folder / "word.txt"
    for model in models:
        for megabytes in (1, 10):
            size = megabytes * 10**6
            path.write_bytes((letters * (size // len(letters) + 1))[:size])
            run, cpu = ours(model, path, env)
            row(model.stem.removeprefix("ggml-vocab-"), megabytes, f"{cpu:.1f}", f"{run.peak_mb:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--llama", type=Path, default=Path(".tools/llama.cpp/bin"))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the vocabularies' names")
    parser.add_argument("--unbroken", action="store_true", help="time 1 and 10 MB without a space instead")
    options = parser.parse_args()
    models = [path for path in sorted(options.data.glob("vocab/*.gguf")) if options.only in path.name]
    text = options.data / "wiki.test.raw"
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        # As in an installed package, the modules are compiled once.
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        ours(models[0], Path(__file__), env)
        if options.unbroken:
            unbroken(models, text, Path(folder), env)
        else:
            side_by_side(models, text, options.llama, options.runs, env)


if __name__ == "__main__":
    main()
