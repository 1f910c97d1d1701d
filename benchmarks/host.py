"""What the host does in the default command and in `perplexity`, beside a device that takes no time.

docs/reference/benchmarks.md has the method.
"""

import argparse
import os
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from harness import heading, machine, row
from shapes import SHAPES, generate, shrunk
from stand_in import standing_in

import ggufsmith
from ggufsmith.base.sizes import parse_size
from ggufsmith.cache import snapshot
from ggufsmith.pipeline import stages

SECONDS_FOR_A_LAUNCH = 15e-6  # of the host's main thread, which the stand-in does not spend
STAGES = {"types": stages.MakePlan, "rounding": stages.RoundLayers, "validation": stages.Validate}
PERPLEXITY_CHUNKS = 64
_TIMED_LAYERS = {"8B": 32, "30B": 8}


def totals(device):
    """All that has been counted so far. The seconds are the host's, with a charge for each launch."""
    counts = Counter(device.counts)
    launching = SECONDS_FOR_A_LAUNCH * counts["launches"]
    counts["seconds"] = time.process_time() - counts["own seconds"] + launching
    counts["main seconds"] = time.thread_time() - counts["own main seconds"] + launching
    return counts


@contextmanager
def adding_to(counts, device):
    before = totals(device)
    yield
    counts.update(totals(device))
    counts.subtract(before)


def measure(shape, folder, gpu_memory, **options):
    """The counts of each stage of the default command and of `perplexity`, and the device's peak bytes."""
    model = generate(shape, folder / "model.gguf")
    text = folder / "text.txt"
    text.write_text("Each byte is a token here. " * 20 * PERPLEXITY_CHUNKS)
    figures = defaultdict(Counter)
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
        stack.enter_context(mock.patch.dict(os.environ, GGUFSMITH_CACHE=cache))
        # Snapshots come by the clock, on which the stand-in's own work counts too.
        stack.enter_context(mock.patch.object(snapshot.Pace, "is_due", False))
        device = stack.enter_context(standing_in(gpu_memory))
        for name, stage in STAGES.items():
            counted = adding_to(figures[name], device)(stage.run)
            stack.enter_context(mock.patch.object(stage, "run", counted))
        with adding_to(figures["quantize, in all"], device):
            file = ggufsmith.quantize_model(model, folder / "out.gguf", device="cuda", force=True, **options)
        with adding_to(figures["perplexity"], device):
            chunks = options.get("chunks", PERPLEXITY_CHUNKS)
            ggufsmith.measure_perplexity(file.path, text, chunks=chunks, device="cuda")
    return figures, device.peak_bytes


def per_layer(few, more, added_layers):
    """What one layer adds to each count of each stage, from the figures of two models."""
    return {
        stage: {name: (more[stage][name] - few[stage][name]) / added_layers for name in more[stage]}
        for stage in more
    }


def billions(shape):
    return sum(tensor.weights for tensor in shape.tensors().values()) / 1e9


def report(name, layers, folder, gpu_memory, starting_seconds):
    whole = SHAPES[name]
    layers = layers or _TIMED_LAYERS[name]
    measured = replace(whole, layers=layers)
    options = {"memory": gpu_memory}
    # What a process does only once, such as importing, counts once for the whole model.
    tiny, _ = measure(shrunk(whole, layers=1), folder, gpu_memory, chunks=1, **options)
    starting_seconds += tiny["quantize, in all"]["seconds"]
    few, _ = measure(replace(whole, layers=1), folder, gpu_memory, **options)
    more, peak = measure(measured, folder, gpu_memory, **options)
    each = per_layer(few, more, layers - 1)
    heading(
        f"{name} on {machine()}; the device peaks at {peak / 1e9:.1f} GB",
        *("stage", "CPU seconds for a billion weights", "on the main thread", "launches", "waits"),
        *("waits in a layer", "GB up", "GB down"),
    )
    for stage, counts in more.items():
        start = 0 if stage in STAGES else starting_seconds / billions(whole)
        total = Counter({key: counts[key] + (whole.layers - layers) * each[stage][key] for key in counts})
        row(
            stage,
            f"{start + counts['seconds'] / billions(measured):.2f}",
            f"{start + counts['main seconds'] / billions(measured):.2f}",
            f"{total['launches']:,.0f}",
            f"{total['waits']:,.0f}",
            f"{each[stage]['waits']:g}",
            f"{total['up'] / 1e9:.1f}",
            f"{total['down'] / 1e9:.1f}",
        )


def main(arguments=None):
    starting_seconds = time.process_time()  # of Python and torch
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="of the model that is timed; default: 32 or 8")
    parser.add_argument("--gpu-memory", type=parse_size, default="24GB", help="which is also --memory")
    parser.add_argument("--work", type=Path, help="where to put 22 GB for a while")
    given = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        report(given.shape, given.layers, Path(folder), given.gpu_memory, starting_seconds)


if __name__ == "__main__":
    main()
