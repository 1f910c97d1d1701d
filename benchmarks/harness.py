"""Timing, memory and tables for the benchmarks."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

GGUFSMITH = [sys.executable, "-m", "ggufsmith"]
LLAMA_PERPLEXITY = [sys.executable, Path(__file__).with_name("llama_perplexity.py")]
LLAMA_QUANTIZE = Path(__file__).parents[1] / ".tools/llama.cpp/bin/llama-quantize"
MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}

# A child's peak memory starts at its parent's, so each command is started by a small one.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[2:])
seconds = time.perf_counter() - start
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=open(sys.argv[1], "w"))
sys.exit(code)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def timed(*command, env=None):
    """Runs a whole command, after the disk has finished the previous one's writes."""
    os.sync()
    with tempfile.NamedTemporaryFile("r") as figures:
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, figures.name]
        done = subprocess.run(
            [*launcher, *map(str, command)],
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
        seconds, cpu_seconds, peak = map(float, figures.read().split())
    peak_mb = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Run(seconds, cpu_seconds, peak_mb, done.stdout, done.stderr)


def warm(path):
    """Puts a file in the page cache, so that neither side pays for the disk."""
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 24):
            pass


def machine():
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if line.startswith("model name")]
        if info.exists()
        else []
    )
    return names[0].partition(":")[2].strip() if names else platform.machine()


def heading(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
