"""The memory and processors that a run may use, and the memory that llama.cpp will have."""

import sys
from types import SimpleNamespace

import pytest

from ggufsmith import OptionError
from ggufsmith.base import free_memory
from ggufsmith.base.free_memory import device_memories, host_memory
from ggufsmith.base.machine import Resources
from ggufsmith.base.system import cgroup

GIB = 2**30
VERSION_2 = {"memory.max": 2 * GIB, "cpu.max": "100000 100000", "memory.stat": f"anon {GIB}\nfile {GIB}"}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 2 * GIB,
    "memory/memory.stat": f"total_cache {GIB}\ntotal_rss {GIB}",
    "cpu/cpu.cfs_quota_us": 50_000,
    "cpu/cpu.cfs_period_us": 100_000,
}
UNLIMITED = {
    "memory.max": "max",
    "cpu.max": "max 100000",
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100_000,
}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A Linux host with 16 processors, 64 GiB of which 20,000 MiB are free, and no GPU or limit."""
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(16)), raising=False)
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=20_000 << 20)
    )
    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroup, "_MOUNT", tmp_path / "cgroup")
    monkeypatch.setattr(free_memory, "_RENDER_DEVICES", tmp_path / "drm")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", VERSION_2),
        ("0::/job/step", {f"job/{name}": value for name, value in VERSION_2.items()} | UNLIMITED),
        ("4:memory:/docker/4f2a\n3:cpu,cpuacct:/docker/4f2a\n1:name=systemd:/\n0::/", VERSION_1),
    ],
    ids=["version 2", "a limit on the group above", "version 1"],
)
def test_a_containers_limits_are_the_defaults(tmp_path, membership, files):
    write_files(tmp_path, {"membership": membership})
    write_files(tmp_path / "cgroup", files)
    resources = Resources()
    assert (resources.thread_count, resources.memory_budget) == (1, 1.5 * GIB)
    assert host_memory("auto", "--ram") == GIB


def test_without_a_limit_the_host_is_the_default(tmp_path):
    write_files(tmp_path, {"membership": "4:memory:/\n3:cpu:/\n0::/"})
    write_files(tmp_path / "cgroup", UNLIMITED)
    resources = Resources()
    assert (resources.thread_count, resources.memory_budget) == (16, 48 * GIB)


def fit_auto():
    return [size >> 20 for size in device_memories("auto", "--fit", needs_gpu=False)]


def with_gpus(folder, *rows):
    program = folder / "nvidia-smi"
    program.write_text("\n".join(["#!/bin/sh", *(f"echo '{row}'" for row in rows)]))
    program.chmod(0o755)


def test_without_a_gpu_auto_is_the_hosts_free_memory(tmp_path):
    write_files(tmp_path, {"0000:00:02.0/vendor": "0x8086"})  # built-in graphics
    (tmp_path / "drm/renderD128").mkdir(parents=True)
    (tmp_path / "drm/renderD128/device").symlink_to(tmp_path / "0000:00:02.0")
    assert fit_auto() == [19_968]
    with pytest.raises(OptionError, match="finds no NVIDIA GPU"):
        device_memories("auto", "--fit", needs_gpu=True)


@pytest.mark.parametrize(
    ("visible", "free"),
    [
        (None, [2816, 7680]),
        ("0", [2816]),
        ("1,0", [7680, 2816]),
        ("GPU-aa", [2816]),
        ("0,9,1", [2816]),
        ("", [19_968]),
        ("-1", [19_968]),
    ],
)
def test_auto_counts_only_visible_gpus(tmp_path, monkeypatch, visible, free):
    with_gpus(tmp_path, "GPU-aa11, NVIDIA GeForce RTX 4070, 3000", "GPU-bb22, NVIDIA GeForce RTX 4070, 7700")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert fit_auto() == free


def test_unlike_gpus_are_known_by_number_only_in_the_order_of_their_buses(tmp_path, monkeypatch):
    with_gpus(tmp_path, "GPU-aa11, NVIDIA GeForce RTX 3060, 3000", "GPU-bb22, NVIDIA GeForce RTX 4090, 7700")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(OptionError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        fit_auto()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert fit_auto() == [2816]


@pytest.mark.parametrize("gpu", ["AMD", "GB10"])
def test_auto_asks_for_a_size_where_it_cannot_read_the_gpus_memory(tmp_path, monkeypatch, gpu):
    if gpu == "AMD":
        write_files(tmp_path, {"drm/renderD128/device/vendor": "0x1002"})
    else:
        with_gpus(tmp_path, "GPU-aa11, NVIDIA GB10, [N/A]")
    with pytest.raises(OptionError, match=gpu) as refused:
        fit_auto()
    assert "--fit 8GiB" in refused.value.hint
    assert device_memories("8GiB", "--fit", needs_gpu=False) == (8 * GIB,)


def test_on_a_mac_auto_is_what_is_free_of_the_gpus_share(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert fit_auto() == [19_968]
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=24 * GIB, available=20 * GIB))
    assert fit_auto() == [16_384]


@pytest.mark.parametrize("text", ["24GiB,24GiB", "24 GiB, 24 GiB", "24GiB+24GiB", "2x24GiB", "2 X 24gib"])
def test_several_gpus_are_typed_in_several_ways(text):
    assert device_memories(text, "--fit", needs_gpu=True) == (24 * GIB, 24 * GIB)


@pytest.mark.parametrize("text", ["4,5GB", "24,24", "0x8GB", "999999x8GB", "8GB,"])
def test_what_may_be_a_decimal_or_no_list_of_gpus_is_refused(text):
    with pytest.raises(OptionError):
        device_memories(text, "--fit", needs_gpu=True)
