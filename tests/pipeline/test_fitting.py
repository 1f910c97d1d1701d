"""--fit, against what llama.cpp allocates with the command that it prints."""

import functools
import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from bisect import bisect_right
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pytest
from support import checkpoints
from support.models import MODELS

import ggufsmith
from ggufsmith.base.free_memory import listed_sizes
from ggufsmith.base.sizes import parse_size
from ggufsmith.formats.roles import layer_of
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.fitting import Fit
from ggufsmith.quant.projector_buffer import ProjectorBuffer

QUICK = {"effort": "fast", "chunks": 1, "validate": False}


@contextmanager
def serving(llama, command, *, warming_up=False):
    """Runs a command's server on a socket in a folder of its own. Yields its log so far, and the socket."""
    program, *arguments = shlex.split(command)
    with tempfile.TemporaryDirectory() as folder:
        address, log = f"{folder}/s.sock", Path(folder, "log")
        words = [llama.folder / program, *arguments, "--host", address, "-t", "1", "-v", "-fit", "off"]
        words += [] if warming_up else ["--no-warmup"]
        with log.open("wb") as file, subprocess.Popen(words, stdout=file, stderr=file) as server:
            try:
                while "listening on" not in (text := log.read_text(errors="replace")):
                    assert server.poll() is None, text[-2000:]
                    time.sleep(0.02)
                yield text, address
            finally:
                server.kill()


def buffers_in(log):
    """The bytes of each buffer that a server's log reports."""
    found = re.findall(r"(\w+ +\w+) buffer size = +([\d.]+) MiB", log)
    return {name: float(size) * 2**20 for name, size in found}


def allocated(llama, command):
    with serving(llama, command) as (log, _):
        return buffers_in(log)


def smallest(model, out, **options):
    """The least memory that is not refused, to within a twentieth."""
    size = 1e6
    while True:
        try:
            return int(size), ggufsmith.quantize_model(model, out, fit=int(size), **QUICK, **options)
        except ggufsmith.OptionError:
            size *= 1.05


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"context": 8192, "cache_type": "q8_0"}),
        ("qwen3moe", {}),
        pytest.param("gemma3", {"context": 16384}, marks=pytest.mark.full),
        pytest.param("qwen35", {"context": 16384, "cache_type": "q4_0"}, marks=pytest.mark.full),
    ],
)
def test_llama_cpp_allocates_no_more_than_the_budget(llama, gguf_of, out, name, options):
    memory, file = smallest(gguf_of(name), out, **options)
    buffers = allocated(llama, file.command)
    assert len(buffers) >= 3
    assert memory / 3 < sum(buffers.values()) <= memory


def devices_in(command, layers):
    """The GPU of each layer and of the head, or None for the host, by llama.cpp's rule for -ngl and -ts."""
    words = shlex.split(command)
    offloaded = min(int(words[words.index("-ngl") + 1]), layers + 1)
    shares = [*map(int, words[words.index("-ts") + 1].split(","))] if "-ts" in words else [1]
    bounds = [total / sum(shares) for total in accumulate(shares)]
    return [None] * (layers + 1 - offloaded) + [bisect_right(bounds, n / offloaded) for n in range(offloaded)]


def weights_by_device(file):
    """The bytes of weights that a file's command puts on each GPU and, under None, on the host."""
    layers = 1 + max(layer_of(x.name) or 0 for x in file.tensors)
    devices = devices_in(file.command, layers)
    moved = re.search(r"--n-cpu-moe (\d+)", file.command)
    cpu_moe = int(moved[1]) if moved else layers * ("--cpu-moe" in file.command)
    sizes = Counter()
    for x in file.tensors:
        layer = layer_of(x.name)
        is_on_host = x.name == "token_embd.weight" or ("_exps" in x.name and layer < cpu_moe)
        sizes[None if is_on_host else devices[-1 if layer is None else layer]] += x.bytes
    return sizes, devices


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A dense model and one with experts, whose weights outweigh llama.cpp's buffers."""
    sizes = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 2048}
    experts = {"num_local_experts": 4, "intermediate_size": 512}

    @functools.cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(
                MODELS, "deep", (family, "tokenizer.json", sizes | (experts if family == "mixtral" else {}))
            )
            return checkpoints.build("deep", folder)

    return build


MACHINES = pytest.mark.parametrize(
    ("family", "fit", "ram", "flag"),
    [
        ("llama", "3x15MB", None, "-ts"),
        ("llama", "16MB", "17MB", "-ngl"),
        ("mixtral", "15MB", "13MB", "--n-cpu-moe"),
        pytest.param("llama", "17MB,14MB", "15MB", "-ts", marks=pytest.mark.full),
        pytest.param("mixtral", "2x13MB", "11MB", "--n-cpu-moe", marks=pytest.mark.full),
    ],
)


@MACHINES
def test_each_device_keeps_to_its_memory(llama, deep, out, family, fit, ram, flag):
    file = ggufsmith.quantize_model(deep(family), out, fit=fit, ram=ram, context=256, **QUICK)
    assert flag in shlex.split(file.command)
    memories = dict(enumerate(map(parse_size, listed_sizes(fit)))) | ({None: parse_size(ram)} if ram else {})
    weights, devices = weights_by_device(file)
    buffers = allocated(llama, file.command)
    for device, memory in memories.items():
        cache = buffers["CPU KV"] * devices[:-1].count(device) / len(devices[:-1])
        assert memory / 8 < weights[device]
        assert weights[device] + cache + buffers["CPU compute"] <= memory
    assert file.size > 1.3 * max(weights.values())


@pytest.mark.full
@MACHINES
def test_on_software_gpus_each_holds_what_the_fit_assumed(
    llama, deep, out, monkeypatch, family, fit, ram, flag
):
    """Mesa's lavapipe is a Vulkan device on the CPU, and llama.cpp takes it as often as it is listed."""
    drivers = [
        *filter(None, [os.environ.get("LAVAPIPE_ICD")]),
        *Path("/usr/share/vulkan/icd.d").glob("lvp_icd*"),
    ]
    if not drivers:
        pytest.skip(
            "needs Mesa's lavapipe: install mesa-vulkan-drivers, or set LAVAPIPE_ICD to its JSON file"
        )
    memories = [*map(parse_size, listed_sizes(fit))]
    monkeypatch.setenv("VK_DRIVER_FILES", str(drivers[0]))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", ",".join("0" * len(memories)))
    file = ggufsmith.quantize_model(deep(family), out, fit=fit, ram=ram, context=256, **QUICK)
    weights, _ = weights_by_device(file)
    buffers = allocated(llama, file.command)
    for gpu, memory in enumerate(memories):
        assert buffers[f"Vulkan{gpu} model"] == pytest.approx(weights[gpu], abs=20_000)
        assert sum(size for name, size in buffers.items() if name.startswith(f"Vulkan{gpu} ")) <= memory


def test_the_host_gets_nothing_of_a_model_that_the_gpu_holds_in_eight_bits(deep, out):
    file = ggufsmith.quantize_model(
        deep("llama"), out, fit="36MB", ram="1GB", context=256, dry_run=True, **QUICK
    )
    assert "-ngl 999" in file.command


def test_a_macs_gpu_gets_a_part_of_its_memory(llama, deep, out):
    file = ggufsmith.quantize_model(deep("llama"), out, fit="27MB", unified=True, context=256, **QUICK)
    assert 9e6 < sum(allocated(llama, file.command).values()) <= 18e6
    with pytest.raises(ggufsmith.OptionError, match="one size"):
        ggufsmith.quantize_model(deep("llama"), out, fit="27MB", unified=True, ram="1GB")


def test_the_hint_names_the_largest_context_that_fits(gguf_of, out):
    def fit(context):
        return ggufsmith.quantize_model(
            gguf_of("llama"), out, fit="30MB", context=context, dry_run=True, **QUICK
        )

    with pytest.raises(ggufsmith.OptionError) as refused:
        fit(100_000)
    largest = int(re.search(r"--context (\d+)", refused.value.hint)[1])
    assert f"-c {largest} " in fit(largest).command
    with pytest.raises(ggufsmith.OptionError, match="smallest possible file"):
        fit(largest + 1)


def test_an_embedders_command_takes_a_text_of_its_whole_context(llama, gguf_of, out):
    memory, file = smallest(gguf_of("modern-bert"), out, metadata=["modern-bert.context_length=2048"])
    with serving(llama, file.command) as (log, address), closing(http.client.HTTPConnection("")) as client:
        client.sock = socket.socket(socket.AF_UNIX)
        client.sock.connect(address)
        client.request("POST", "/v1/embeddings", json.dumps({"input": [*range(10, 510)] * 3}))
        reply = client.getresponse()
        assert reply.status == 200, reply.read()
    assert memory / 3 < sum(buffers_in(log).values()) <= memory


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_the_command_keeps_no_context_checkpoints(gguf_of, out, name):
    command = Fit.of(open_model(gguf_of(name)), [10**9]).command(out)
    assert "--ctx-checkpoints 0" in command


@pytest.mark.parametrize(
    "name",
    [
        "idefics3",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gemma3", "gemma4", "qwen3vl", "pixtral")),
        pytest.param("qwen2.5vl", marks=pytest.mark.full),
    ],
)
def test_the_projectors_compute_buffer_is_counted(llama, vision_model, out, name):
    file = ggufsmith.convert_model(vision_model(name), out)
    fit = replace(Fit.of(open_model(vision_model(name)), [10**9]), projector=file.projector.size)
    with serving(llama, fit.command(file.path, file.projector.path), warming_up=True) as (log, _):
        reserved = sum(
            map(float, re.findall(r"alloc_compute_meta: +CPU compute buffer size = +([\d.]+)", log))
        )
    assert 0 < reserved * 2**20 <= fit.overhead - replace(fit, projector_buffer=ProjectorBuffer()).overhead
