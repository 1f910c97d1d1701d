"""--fit, against what llama.cpp allocates with the command that it prints."""

import http.client
import json
import re
import shlex
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import ggufsmith
from ggufsmith.base.sizes import parse_size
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


def test_the_card_and_the_host_each_keep_to_theirs(llama, gguf_of, out):
    def sides(fit, ram):
        file = ggufsmith.quantize_model(gguf_of("qwen3moe"), out, fit=fit, ram=ram, force=True, **QUICK)
        host = sum(x.bytes for x in file.tensors if "_exps" in x.name or x.name == "token_embd.weight")
        return sum(x.bytes for x in file.tensors) - host, host, file

    def least(flag, **given):
        with pytest.raises(ggufsmith.OptionError, match=f"^{flag}") as refused:
            sides(**given)
        needed, *others = re.findall(r"[\d.]+ [kM]B", str(refused.value))[::-1]
        return round(1.1 * (parse_size(needed) + sum(map(parse_size, others[:-1]))))

    gpu, host, _ = sides("1GB", "1GB")
    ram = least("--ram", fit="1GB", ram=1000)
    tight_host = sides("1GB", ram)
    assert tight_host[0] == gpu
    assert tight_host[1] < min(host, ram)
    fit = least("--fit", fit=1000, ram=ram)
    on_gpu, on_host, file = sides(fit, ram)
    assert on_gpu < gpu
    assert on_host == tight_host[1]
    assert "--cpu-moe" in file.command
    assert sum(allocated(llama, file.command).values()) - on_host <= fit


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
    command = Fit.of(open_model(gguf_of(name)), 10**9).command(out)
    assert "--ctx-checkpoints 0" in command


@pytest.mark.parametrize(
    "name",
    [
        "idefics3",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gemma3", "gemma4", "qwen3vl", "pixtral")),
    ],
)
def test_the_projectors_compute_buffer_is_counted(llama, vision_model, out, name):
    file = ggufsmith.convert_model(vision_model(name), out)
    fit = replace(Fit.of(open_model(vision_model(name)), 10**9), projector=file.projector.size)
    with serving(llama, fit.command(file.path, file.projector.path), warming_up=True) as (log, _):
        reserved = sum(
            map(float, re.findall(r"alloc_compute_meta: +CPU compute buffer size = +([\d.]+)", log))
        )
    assert 0 < reserved * 2**20 <= fit.overhead - replace(fit, projector_buffer=ProjectorBuffer()).overhead
