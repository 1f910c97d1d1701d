"""Stand-in Intel GPUs for a job's child processes, which keep a record of their steps and can have faults."""

import json
import os
import signal
import time
from pathlib import Path

GPUS = 3
_TESTS = Path(__file__).parents[1]
_SITECUSTOMIZE = """
import sys

if "ggufsmith.batch.child" in sys.orig_argv:
    from support.stand_in_gpus import install_in_child

    install_in_child({folder!r}, {faults!r})
"""


def give_to_children(monkeypatch, folder, faults=None):
    """Gives the GPUs to each process for steps that starts from now on. Their record goes to `folder`.

    `faults` maps a step's name to "crash", "hang" or "spoil". The last fails all later work of its process,
    as an illegal access on a GPU does.
    """
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(folder=str(folder), faults=faults or {}))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(_TESTS)]), prepend=os.pathsep)


def recorded_steps(folder):
    """The name, process, device, threads and memory of each step that has begun."""
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


def emulate_gpus(monkeypatch):
    """Gives the GPUs to this process. They pass their self-check at once."""
    import torch
    from emulator.drivers import emulate_xpu

    from ggufsmith.kernels.suite import selections

    emulate_xpu(monkeypatch)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: GPUS)
    monkeypatch.setattr(selections, "brief", list)


def install_in_child(folder, faults):
    import pytest

    from ggufsmith.batch import actions

    emulate_gpus(pytest.MonkeyPatch())
    perform = actions.perform
    spoiled = False

    def recording(step):
        nonlocal spoiled
        record = {key: step.arguments.get(key) for key in ("device", "threads", "memory")}
        record |= {"name": step.name, "pid": os.getpid()}
        path = Path(folder, f"{os.getpid()} {step.name}")
        path.write_text(json.dumps(record))
        path.rename(f"{path}.json")

        fault = faults.get(step.name)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        spoiled = spoiled or fault == "spoil"
        if spoiled:
            raise RuntimeError("an illegal memory access was encountered")
        perform(step)

    actions.perform = recording
