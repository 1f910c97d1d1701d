"""--fit, against what llama.cpp allocates with the command that it prints."""

import re
import shlex
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

import ggufsmith
from ggufsmith.base.sizes import parse_size
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.target import Target

QUICK = {"effort": "fast", "chunks": 1, "validate": False}


def allocated(llama, command):
    """The bytes of each buffer that its server reports, on a socket in a folder of its own."""
    program, *arguments = shlex.split(command)
    with tempfile.TemporaryDirectory() as folder:
        words = [
            llama.folder / program,
            *arguments,
            "--host",
            f"{folder}/s.sock",
            "-t",
            "1",
            "-v",
            "--no-warmup",
            "-fit",
            "off",
        ]
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as server:
            log = ""
            while (line := server.stdout.readline()) and "listening on" not in line:
                log += line
            server.kill()
    assert line, log[-2000:]
    return {
        name: float(size) * 2**20 for name, size in re.findall(r"(\w+ +\w+) buffer size = +([\d.]+) MiB", log)
    }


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

    card, host, _ = sides("1GB", "1GB")
    ram = least("--ram", fit="1GB", ram=1000)
    tight_host = sides("1GB", ram)
    assert tight_host[0] == card
    assert tight_host[1] < min(host, ram)
    fit = least("--fit", fit=1000, ram=ram)
    on_card, on_host, file = sides(fit, ram)
    assert on_card < card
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


def test_auto_is_the_cards_free_memory_or_else_the_hosts(tmp_path, monkeypatch, gguf_of):
    def read(**given):
        fit = Target(fit="auto", **given).fitting(open_model(gguf_of("llama")), 0)
        return fit.memory >> 20, fit.ram and fit.ram >> 20

    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20_000 << 20))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert read() == (19_968, None)
    with pytest.raises(ggufsmith.OptionError, match="finds no NVIDIA card"):
        read(ram="8GiB")
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 3000; echo 7700\n")
    program.chmod(0o755)
    assert read(ram="auto") == (7680, 19_968)
