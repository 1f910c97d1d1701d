"""Times each command beside llama.cpp's counterpart, through the command line and through Python.

docs/reference/command-speed.md has the method and the figures.
"""

import argparse
import compileall
import json
import os
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from commands_call import empty
from commands_cases import PARTS, Setup
from commands_inputs import Inputs
from harness import LLAMA_QUANTIZE, heading, machine, row, timed, warm

import ggufsmith

CALLER = Path(__file__).with_name("commands_call.py")


@dataclass(frozen=True)
class Timing:
    """`sync_seconds` is the wait, after the work has ended, until its files are on disk."""

    seconds: float
    cpu_seconds: float
    sync_seconds: float
    stdout: str = ""

    @property
    def total(self):
        return self.seconds + self.sync_seconds

    def __str__(self):
        synced = f" + {self.sync_seconds:.2f}" if self.sync_seconds >= 0.005 else ""
        return f"{self.seconds:.2f}{synced} ({self.cpu_seconds:.1f})"


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def sync_seconds(folder):
    """Waits until a folder's GGUF files are on disk. Ours are already, and llama.cpp's tools do not wait."""
    start = time.perf_counter()
    for path in folder.glob("*.gguf"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return time.perf_counter() - start


def environment(setup):
    """The cache lies in the output folder, so that each run starts without one."""
    return os.environ | {
        "GGUFSMITH_CACHE": str(setup.output / "cache"),
        "OMP_NUM_THREADS": str(setup.threads),
    }


def warm_inputs(side):
    """Puts the weights in the page cache: those of a checkpoint, a GGUF or all of its shards."""
    for path in (word for word in side.commands[0] if isinstance(word, Path)):
        if path.is_dir():
            files = path.glob("*.safetensors")
        elif "-of-" in path.name:
            files = path.parent.glob("*.gguf")
        else:
            files = [path] if path.exists() else []
        for file in files:
            warm(file)


def by_commands(side, setup):
    empty(setup.output)
    cpu_before = children_cpu()
    runs = [timed(*command, env=environment(setup)) for command in side.commands]
    seconds = sum(run.seconds for run in runs)
    return Timing(seconds, children_cpu() - cpu_before, sync_seconds(setup.output), runs[-1].stdout)


def by_calls(side, smallest, setup):
    """Times a side's calls after those of its `smallest` case, which do the imports."""
    if not side.calls:
        return by_commands(side, setup)
    request = {"warm_up": smallest.calls, "timed": side.calls, "output": setup.output}
    run = timed(sys.executable, CALLER, json.dumps(request, default=str), env=environment(setup))
    return Timing(*run.json(), sync_seconds(setup.output))


def fastest_of(runs, measure_ours, measure_theirs):
    """The fastest run of each side. They take turns, so that a change in the machine's speed meets both."""
    pairs = [(measure_ours(), measure_theirs()) for _ in range(runs)]
    return [min(side, key=lambda timing: timing.total) for side in zip(*pairs, strict=True)]


def cells(ours, theirs):
    return ours, theirs, f"{theirs.total / ours.total:.2f}×"


def compare(case, smallest, setup, options):
    """The cells of a case's row."""
    warm_inputs(case.ours)
    found = []
    agreement = ""
    if "cli" in options.through:
        ours, theirs = fastest_of(
            options.runs, lambda: by_commands(case.ours, setup), lambda: by_commands(case.theirs, setup)
        )
        found += cells(ours, theirs)
        if case.agreement:
            agreement = case.agreement(json.loads(ours.stdout), json.loads(theirs.stdout))
    if "python" in options.through:
        ours, theirs = fastest_of(
            options.runs,
            lambda: by_calls(case.ours, smallest.ours, setup),
            lambda: by_calls(case.theirs, smallest.theirs, setup),
        )
        found += cells(ours, theirs)
    return [*found, agreement]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("bench"), help="the folder of inputs.py")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the inputs' names, such as 1.7B")
    parser.add_argument("--through", nargs="+", choices=("cli", "python"), default=["cli", "python"])
    parser.add_argument("--llama-bin", type=Path, default=LLAMA_QUANTIZE.parent, help="llama.cpp's programs")
    parser.add_argument("--llama-source", type=Path, help="the folder with convert_hf_to_gguf.py")
    parser.add_argument(
        "--vocabularies", type=Path, nargs="*", default=[], help="more GGUFs to tokenize with"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=1, help="the fastest counts")
    return parser.parse_args()


def main():
    options = parse_options()
    # As in an installed package, the modules are compiled once.
    for folder in filter(None, (Path(ggufsmith.__file__).parent, options.llama_source)):
        compileall.compile_dir(folder, quiet=2)
    columns = []
    for way, title in (("cli", "command line"), ("python", "Python")):
        if way in options.through:
            columns += title, "llama.cpp", "speed"
    title = f"Seconds + seconds to sync (CPU seconds), with {options.threads} threads of {machine()}"
    heading(title, "command", "input", *columns, "agreement")
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        setup = Setup(
            inputs=Inputs(options.work),
            output=Path(scratch, "output"),
            threads=options.threads,
            llama_bin=options.llama_bin,
            llama_source=options.llama_source,
            vocabularies=options.vocabularies,
        )
        for name in options.parts:
            cases = [*PARTS[name](setup)]
            for case in cases:
                if any(part in case.input for part in options.only):
                    row(name, case.input, *compare(case, cases[0], setup, options))


if __name__ == "__main__":
    main()
