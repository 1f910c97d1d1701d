"""Times a ladder, a change of its template, and a streamed checkpoint.

docs/reference/benchmarks.md has the method.
"""

import argparse
import filecmp
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from harness import GGUFSMITH, MODELS, heading, machine, row, timed, warm
from huggingface_hub import snapshot_download

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.hub import serve
from support.quota import used_bytes

NINE = "Q8_0,Q6_K,Q5_K_M,Q4_K_M,IQ4_XS,Q3_K_M,IQ3_XS,Q2_K,IQ2_M"
TEMPLATE = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"
CHECKPOINT_FILES = ["*.json", "*.safetensors", "*.txt", "README.md"]


def checkpoint(name):
    folder = Path(snapshot_download(MODELS[name], allow_patterns=CHECKPOINT_FILES, ignore_patterns="*/*"))
    for path in folder.glob("*.safetensors"):
        warm(path)
    return folder


def quantize(name, cache, *flags, **variables):
    env = os.environ | {"GGUFSMITH_CACHE": str(cache), **variables}
    return timed(*GGUFSMITH, "quantize", MODELS[name], *flags, "--device", "cpu", env=env)


def seconds_to_copy(paths, folder):
    """Until the copies are on disk, as our files are before they take their names."""
    os.sync()
    start = time.perf_counter()
    for path in paths:
        with Path(shutil.copy(path, folder)).open("rb") as copy:
            os.fsync(copy.fileno())
    return time.perf_counter() - start


def time_ladder(options, work):
    checkpoint(options.model)
    bare = quantize(options.model, work / "bare cache", "-o", work / "bare.gguf")
    row("the bare command", f"{bare.seconds:.1f}", "")
    flags = "--ladder", "-t", NINE, "-o", work / "quants"
    ladder = quantize(options.model, work / "cache", *flags)
    row("nine files", f"{ladder.seconds:.1f}", f"{ladder.seconds / bare.seconds:.2f} of the bare command")

    (work / "copies").mkdir()
    (work / "new.jinja").write_text(TEMPLATE)
    files = [path for path in work.glob("quants/*/*.gguf") if "imatrix" not in path.name]
    copying = seconds_to_copy(files, work / "copies")
    row(f"copying their {used_bytes(work / 'copies') / 1e6:,.0f} MB", f"{copying:.1f}", "")
    changed = quantize(options.model, work / "cache", *flags, "--chat-template", work / "new.jinja")
    row("a new template", f"{changed.seconds:.1f}", f"{changed.seconds / copying:.2f} of copying")
    if options.log:
        options.log.write_text(bare.stderr + ladder.stderr + ladder.stdout + changed.stderr)


def throttle(bytes_per_second):
    """A fault for the stand-in that only takes time, as if all requests shared one line."""
    line = threading.Lock()

    def wait(name, start, stop):
        with line:
            time.sleep((stop - start) / bytes_per_second)

    return wait


@contextmanager
def watching(folder):
    """Yields a list that has the folder's size at every fifth of a second."""
    sizes = []
    done = threading.Event()

    def watch():
        while not done.wait(0.2):
            sizes.append(used_bytes(folder))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def time_stream(options, work):
    folder = checkpoint(options.model)
    local = quantize(options.model, work / "cache", "-o", work / "local.gguf")
    row("computing, from the downloaded checkpoint", f"{local.seconds:.1f}", "")
    with (
        tempfile.TemporaryDirectory(dir=options.small_disk or work) as small,
        serve(folder, MODELS[options.model]) as (address, traffic),
        watching(Path(small)) as sizes,
    ):
        traffic.fault = throttle(options.rate * 1e6)
        output = Path(small, "streamed.gguf")
        hub = {"HF_ENDPOINT": address, "HF_HOME": f"{small}/hf", "HF_HUB_CACHE": f"{small}/hf/hub"}
        streamed = quantize(options.model, f"{small}/cache", "--stream", "-o", output, **hub)
        is_same = filecmp.cmp(output, work / "local.gguf", shallow=False)
        beside = max(sizes) - output.stat().st_size
    downloads = traffic.ranged_bytes / options.rate / 1e6
    row(f"downloading {traffic.ranged_bytes / 1e9:.2f} GB at {options.rate:g} MB/s", f"{downloads:.1f}", "")
    ratio = streamed.seconds / max(downloads, local.seconds)
    row("streaming", f"{streamed.seconds:.1f}", f"{ratio:.2f} of the longer")
    print(f"\nThe bytes are {'the same' if is_same else 'NOT THE SAME'}.", end=" ")
    print(f"The disk held at most {beside / 1e6:.0f} MB more than the output.")
    if options.log:
        options.log.write_text(local.stderr + streamed.stderr)


def main(arguments=None):
    parts = {"ladder": time_ladder, "stream": time_stream}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rate", type=float, default=100, help="of the stand-in for the Hub, in MB a second")
    parser.add_argument("--small-disk", type=Path, help="a folder under a quota, for all of the streamed run")
    parser.add_argument("--work", type=Path, help="where to put the files for a while")
    parser.add_argument("--log", type=Path, help="a file for the commands' progress")
    options = parser.parse_args(arguments)
    heading(f"{options.model} on {machine()}", "run", "seconds", "ratio")
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        parts[options.part](options, Path(work))


if __name__ == "__main__":
    main()
