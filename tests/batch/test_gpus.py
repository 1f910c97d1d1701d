"""Jobs on several GPUs. The GPUs are stand-ins, on which torch computes with the CPU."""

import logging
import signal
import subprocess
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest
from support import stand_in_gpus
from support.jobs import contents, statuses, until
from support.running import COMMAND

from ggufsmith import GgufsmithError, run_batch
from ggufsmith.base.machine import TORCH_BYTES, Resources
from ggufsmith.batch import actions, cluster, run
from ggufsmith.batch.gpu_groups import gpu_groups, share_of
from ggufsmith.batch.gpu_workers import GpuWorkers
from ggufsmith.batch.local import Local, Runner
from ggufsmith.batch.steps import Failure, Step, run_steps

PRESETS = ["Q8_0", "Q4_K_M", "Q4_0"]


def step_named(name, *after, device="cuda:0,1"):
    return Step(name, "write", {"device": device}, "", "", "", {}, after, 0, True)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def without_children(monkeypatch):
    """Calls the given function with each step, in the worker's thread. Every GPU opens."""
    monkeypatch.setattr(Runner, "open_gpus", lambda self, device: None)
    return lambda perform: monkeypatch.setattr(Runner, "run", lambda self, step: perform(step))


@pytest.fixture
def division(monkeypatch):
    """The devices and the share that a job gives its workers, or None if it has none. No step runs."""
    given = []

    def recording(machine, workers):
        given.append((gpu_groups(machine.device, workers), share_of(machine, workers)))
        return closing(Local())

    monkeypatch.setattr("ggufsmith.batch.gpu_workers.GpuWorkers", recording)
    monkeypatch.setattr(Local, "run", lambda self, step: Failure("not run", ""))

    def of(path, **options):
        run_batch(path, **options)
        return given.pop() if given else None

    return of


@pytest.mark.parametrize(
    ("device", "steps", "groups"),
    [
        ("cuda:0,1,2", 5, ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda:3,1,2", 2, ["cuda:3,2", "cuda:1"]),
        ("cuda:0,1", 1, ["cuda:0,1"]),
        ("auto", 4, ["auto"]),
    ],
)
def test_each_gpu_is_in_one_group(device, steps, groups):
    assert gpu_groups(device, steps) == groups


def test_gpus_threads_and_memory_are_divided_among_the_files(job, division):
    options = {"device": "cuda:0,1,2,3", "threads": 7, "memory": "12GB"}
    assert division(job(presets=PRESETS), **options) == (
        ["cuda:0,3", "cuda:1", "cuda:2"],
        {"threads": 2, "memory": 4 * 10**9},
    )
    assert division(job(presets=PRESETS), **options, dry_run=True) is None
    assert division(job(presets=["Q4_0"]), **options) is None


def test_fewer_steps_run_at_once_where_the_memory_holds_no_more(job, division, caplog):
    caplog.set_level(logging.INFO)
    devices, share = division(job(presets=PRESETS), device="cuda:0,1,2", memory="5GB")
    assert (devices, share["memory"]) == (["cuda:0,2", "cuda:1"], 2_500_000_000)
    assert "holds only 2 of the 3 steps" in caplog.text


def test_without_dask_steps_run_in_turn(job, division, monkeypatch, caplog):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    assert division(job(), device="cuda:0,1", memory="12GB") is None
    assert "pip install 'ggufsmith[cluster]'" in caplog.text


def test_a_job_of_one_file_rounds_it_on_all_gpus(job, in_process, monkeypatch):
    devices = {}

    def recording(work):
        devices[work.step.action] = work.options.resources.device

    monkeypatch.setattr(actions, "_ACTIONS", dict.fromkeys(actions._ACTIONS, recording))
    run_batch(job(presets=["Q4_0"]), device="cuda:2,1")
    assert devices == {"imatrix": "cuda:2", "measure": "cuda:2", "write": "cuda:2,1", "score": "cuda:2"}


def test_a_gpus_batches_do_not_shrink_with_a_steps_share_of_the_memory(job, without_children, monkeypatch):
    monkeypatch.setattr("emulator.drivers.MEMORY", 80 * 10**9)
    stand_in_gpus.emulate_gpus(monkeypatch)
    budgets = set()
    one_backend = threading.Lock()  # a backend sets torch's threads for the whole process

    def recording(work):
        memory = work.space.backend.ops.memory
        budgets.add((memory.host, memory.gpu_work))

    def perform(step):
        with one_backend:
            actions.perform(step)

    monkeypatch.setattr(actions, "_ACTIONS", dict.fromkeys(actions._ACTIONS, recording))
    without_children(perform)
    run_batch(job(), device="xpu:0,1", memory="12GB")
    assert budgets == {(6 * 10**9 - TORCH_BYTES, 12 * 10**9 - TORCH_BYTES)}


def test_a_gpu_takes_one_step_at_a_time_and_no_step_waits_behind_a_long_one(without_children):
    steps = [step_named("long"), *(step_named(f"short {number}") for number in range(6))]
    steps.append(step_named("last", *(step.name for step in steps[1:])))
    last_began = threading.Event()
    devices = {}

    def perform(step):
        devices[step.name] = step.arguments["device"]
        assert step.arguments["threads"] == 3
        if step.name == "last":
            last_began.set()
        if step.name == "long":
            assert last_began.wait(60)

    without_children(perform)
    with GpuWorkers(Resources(6, "cuda:0,1"), 2) as workers:
        assert [failure for _, failure in run_steps(steps, workers)] == [None] * len(steps)
    busy = devices.pop("long")
    assert set(devices.values()) == {"cuda:0", "cuda:1"} - {busy}


def test_the_local_cluster_takes_no_work_from_a_port(without_children, monkeypatch):
    monkeypatch.setattr("distributed.comm.inproc.global_manager._ip", None)
    monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: pytest.fail("it looked for a route"))

    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before = listening()
    with GpuWorkers(Resources(device="cuda:0,1"), 2) as workers:
        addresses = [workers._client.scheduler.address, *workers._client.nthreads()]
        assert {address.ip for address in listening() - before} <= {"127.0.0.1"}
    assert [address.partition(":")[0] for address in addresses] == ["inproc"] * 3
    assert listening() == before


def test_a_gpu_that_does_not_open_stops_the_job_before_any_step(job, without_children, monkeypatch):
    without_children(lambda step: pytest.fail("a step ran"))
    failures = {"cuda:7": Failure("there is no cuda:7", "")}
    monkeypatch.setattr(Runner, "open_gpus", lambda self, device: failures.get(device))
    with pytest.raises(GgufsmithError, match="cuda:7 cannot be used: there is no"):
        run_batch(job(), device="cuda:0,7", memory="12GB")


@pytest.mark.parametrize(
    ("threads", "expected"),
    [(1, ["xpu:0,1,2"]), (3, ["xpu:0", "xpu:1", "xpu:2"]), (4, ["xpu:0", "xpu:0", "xpu:1", "xpu:2"])],
)
def test_a_clusters_worker_divides_its_own_gpus(without_children, monkeypatch, threads, expected):
    stand_in_gpus.emulate_gpus(monkeypatch)
    worker = SimpleNamespace(state=SimpleNamespace(nthreads=threads, total_resources={}))
    monkeypatch.setattr("distributed.get_worker", lambda: worker)
    devices = []

    def perform(step):
        """Each step lasts until all that the worker has threads for have begun."""
        devices.append(step.arguments["device"])
        if len(devices) < threads:
            cluster.run_on_worker(step_named("next", device="xpu:all"), {})

    without_children(perform)
    cluster.run_on_worker(step_named("first", device="xpu:all"), {})
    assert sorted(devices) == expected


@pytest.mark.full
def test_two_gpus_make_the_folder_that_one_makes(job, folder, in_process, tmp_path, monkeypatch):
    path = job(presets=["Q4_K_M", "Q4_0"], effort="balanced")
    stand_in_gpus.emulate_gpus(monkeypatch)
    assert set(statuses(run_batch(path, device="xpu:2")).values()) == {"ready"}
    expected = contents(folder)
    folder.parent.rename(tmp_path / "on one")

    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    stand_in_gpus.give_to_children(monkeypatch, tmp_path / "steps")
    run_batch(path, device="xpu:0,1", threads=2, memory="6GB")
    assert contents(folder) == expected
    steps = stand_in_gpus.recorded_steps(tmp_path / "steps")
    assert {step["device"] for step in steps} == {"xpu:0", "xpu:1"}
    assert len({(step["pid"], step["device"]) for step in steps}) == 2
    assert {(step["threads"], step["memory"]) for step in steps} == {(1, 3 * 10**9)}
    assert not any(psutil.pid_exists(step["pid"]) for step in steps)


@pytest.mark.full
def test_a_step_that_crashes_or_spoils_its_gpu_takes_no_other_with_it(job, tmp_path, monkeypatch):
    faults = {"llama: write Q8_0": "spoil", "llama: write Q4_K_M": "crash", "llama: write Q4_0": "spoil"}
    stand_in_gpus.give_to_children(monkeypatch, tmp_path / "steps", faults)
    batch = run_batch(job(presets=[*PRESETS, "Q5_0", "Q6_K"]), device="xpu:0,1", memory="6GB")
    errors = {file.name: file.error for file in batch.files if file.error}
    assert errors.keys() == set(PRESETS)
    assert errors["Q4_K_M"] == "its process was ended by signal 9"
    assert "illegal memory access" in errors["Q4_0"]
    assert statuses(batch)["Q5_0"] == statuses(batch)["Q6_K"] == "ready"


@pytest.mark.full
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_job_leaves_nothing_running(job, tmp_path, monkeypatch, sent, code):
    faults = {f"llama: write {preset}": "hang" for preset in PRESETS}
    stand_in_gpus.give_to_children(monkeypatch, tmp_path / "steps", faults)
    command = [*COMMAND, "batch", job(presets=PRESETS), "--device", "xpu:0,1", "--memory", "6GB"]

    def hanging():
        return sum(step["name"] in faults for step in stand_in_gpus.recorded_steps(tmp_path / "steps"))

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: hanging() == 2)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(sent)
            notes = process.communicate(timeout=60)[1]  # which ends only when all that share it have gone
        finally:
            process.kill()
    assert process.returncode == code
    assert len(children) >= 2
    assert until(lambda: not any(map(is_running, children)))
    assert "Traceback" not in notes
    assert hanging() == 2
