"""The values of --device, and the devices that they list."""

import subprocess
import sys

import pytest
import torch
from emulator.drivers import emulate

import ggufsmith
from ggufsmith.base.machine import Resources
from ggufsmith.formats import blocks
from ggufsmith.kernels import backends, self_check
from ggufsmith.kernels.checks import Check
from ggufsmith.kernels.device_names import listed_devices


@pytest.mark.parametrize(
    ("typed", "normal", "listed"),
    [
        ("CPU", "cpu", ["cpu"]),
        ("cuda", "cuda", ["cuda"]),
        ("mps:0", "mps:0", ["mps:0"]),
        ("cuda:01", "cuda:1", ["cuda:1"]),
        ("cuda:2,0", "cuda:2,0", ["cuda:2", "cuda:0"]),
        (" CUDA: 0, 1 ", "cuda:0,1", ["cuda:0", "cuda:1"]),
        ("xpu:0, XPU:1,3", "xpu:0,1,3", ["xpu:0", "xpu:1", "xpu:3"]),
    ],
)
def test_a_device_is_taken_as_users_type_it(typed, normal, listed, monkeypatch):
    resources = Resources(device=typed)
    assert resources.device == normal
    assert resources.names_several_gpus == (len(listed) > 1)
    assert listed_devices(resources.device) == listed
    monkeypatch.setenv("GGUFSMITH_DEVICE", typed)
    assert Resources().device == normal


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("cuda:0,1,0", "names cuda:0 twice"),
        ("cuda:1,cuda:01", "names cuda:1 twice"),
        ("cuda:0,xpu:1", "mixes cuda and xpu"),
        ("cuda:0,cpu", "mixes cuda and cpu"),
        ("cuda:0,", "has nothing where a GPU's number belongs"),
        ("cuda:0,all", "has 'all' where"),
        ("cuda:0-3", "has '0-3' where"),
        ("cuda:0 1", "has '0 1' where"),
        ("0,1", "does not say which kind"),
        ("all", "does not say which kind"),
        ("gpu:0", "does not start with cuda:"),
        ("cpu:0,1", "does not start with cuda:"),
        ("mps:all", "a Mac has one"),
        ("cdua", "cannot be 'cdua'"),
    ],
)
def test_a_wrong_device_is_refused_with_its_cause(typed, cause):
    with pytest.raises(ggufsmith.OptionError, match=cause):
        Resources(device=typed)


def test_a_list_of_numbers_needs_no_torch():
    script = (
        "import sys; from ggufsmith.kernels.device_names import listed_devices; "
        "listed_devices('cuda:0,1'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_all_without_a_gpu_is_the_usual_error(kind, monkeypatch):
    monkeypatch.setattr(getattr(torch, kind), "is_available", lambda: False)
    with pytest.raises(ggufsmith.UnsupportedError, match=r"finds no|built without"):
        ggufsmith.check_backends(device=f"{kind}:all")


@pytest.mark.emulated
def test_doctor_checks_each_gpu_and_remembers_a_failure_of_either(monkeypatch):
    emulate(monkeypatch, "cuda")
    passes = iter([False, True])

    def one_check(*_):
        return [Check("cuda/torch", "dequant", blocks.Q4_K.name, "2 x 256", next(passes))]

    monkeypatch.setattr(self_check, "check_briefly", one_check)
    assert Resources(device="CUDA:ALL").names_several_gpus
    diagnosis = ggufsmith.check_backends(device="CUDA:ALL")
    assert [backend.name for backend in diagnosis.backends] == ["cuda:0", "cuda:1"]
    assert [(check.backend, check.ok) for check in diagnosis.checks] == [
        ("cuda:0/torch", False),
        ("cuda:1/torch", True),
    ]
    assert self_check.remembered(backends.open_device("cuda:0"), True).torch_failures == ["dequant Q4_K"]
