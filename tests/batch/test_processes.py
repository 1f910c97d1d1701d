"""Jobs as real commands: killed, run side by side, and sent to a Dask cluster."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support import hub, stand_in_gpus
from support.jobs import contents, stamps, until, write_job
from support.running import COMMAND, run

from ggufsmith import InputError, run_batch


@pytest.fixture(scope="module")
def job_in(gguf_of, text):
    model = {"source": gguf_of("llama"), "presets": ["Q4_K_M", "Q3_K_M"], "split_max_size": "1MB"}
    return lambda folder: write_job(folder, model, calibration=text, text=text, chunks=1)


@pytest.fixture(scope="module")
def undisturbed(job_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    done = run("batch", job_in(folder), env=os.environ | {"GGUFSMITH_CACHE": str(folder / "cache")})
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith(f"hf upload llama-GGUF {folder / 'quants/llama'} . --inc")
    return contents(folder / "quants/llama")


@contextmanager
def started(*command, **options):
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "moments",
    [
        ["quants/.work/llama/files/Q4_K_M/*/.*.unfinished", "quants/.work/llama/files/Q4_K_M/*/*00001*.gguf"],
        pytest.param(
            ["quants/llama/*imatrix*", "quants/.work/llama/files/Q3_K_M/*/*00001*.gguf"],
            marks=pytest.mark.full,
        ),
        pytest.param(
            ["quants/.work/**/.*.progress.unfinished", "quants/llama/*Q4_K_M*", "quants/llama/report.json"],
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_killed_job_ends_with_the_same_bytes_and_repeats_no_file(
    job_in, undisturbed, tmp_path, monkeypatch, moments
):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    job, finished = job_in(tmp_path), {}
    for moment in moments:
        with started(*COMMAND, "batch", job, stderr=subprocess.PIPE) as process:
            until(lambda: any(tmp_path.glob(moment)) or process.poll() is not None)  # noqa: B023
            process.kill()
            process.stderr.read()  # which ends only when its child has gone too
        finished |= stamps(tmp_path / "quants", "**/*.gguf")
    assert run("batch", job).returncode == 0
    assert contents(tmp_path / "quants/llama") == undisturbed
    kept = stamps(tmp_path / "quants/llama")
    whole = {name.split("-0000")[0] for name in finished if "-00001-" in name}
    assert whole
    assert all(kept[name] == stamp for name, stamp in finished.items() if name.split("-0000")[0] in whole)
    assert not [*tmp_path.glob("quants/.work/**/*.gguf"), *tmp_path.glob("quants/**/*.gguf.*.partial")]
    assert not [*tmp_path.glob("quants/**/*.unfinished")]


@pytest.mark.full
def test_runs_share_a_folder_and_a_cache(job_in, undisturbed, tmp_path):
    jobs = [job_in(tmp_path / "a"), tmp_path / "a/job.toml", job_in(tmp_path / "b")]
    with ExitStack() as stack:
        runs = [
            stack.enter_context(started(*COMMAND, "batch", job, "--json", stdout=subprocess.PIPE))
            for job in jobs
        ]
        results = [json.load(process.stdout) for process in runs]
    assert sorted(result["files"][0]["reused"] for result in results) == [False, False, True]
    assert contents(tmp_path / "a/quants/llama") == contents(tmp_path / "b/quants/llama") == undisturbed


@pytest.mark.full
def test_a_hub_model_is_downloaded_once_and_the_exit_code_tells_the_outcome(editable, text, tmp_path):
    (editable() / "LICENSE.txt").write_text("Do as you please.")
    model = {"source": "org/tiny", "presets": ["Q8_0", "Q4_0"]}
    settings = {"calibration": "none", "text": text, "validation_chunks": 1}
    with hub.serve(tmp_path / "llama") as (address, downloads):
        env = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        env.pop("HF_HUB_CACHE", None)
        planned = run("batch", job := write_job(tmp_path, model, **settings), "--dry-run", env=env)
        assert (planned.returncode, "model.safetensors" in downloads) == (0, False)
        assert "of memory" in planned.stdout
        write_job(tmp_path, model, {"source": "org/absent"}, **settings)
        failed = run("batch", job, env=env)
        write_job(tmp_path, model | {"max_kld": 0}, **settings)
        rejected = run("batch", job, "--dry-run", "--json", env=env)
        assert (failed.returncode, rejected.returncode) == (1, 0)
        assert "error: absent Q4_K_M failed" in failed.stderr
        assert "hf upload tiny-GGUF" in failed.stdout
        assert {file["status"] for file in json.loads(rejected.stdout)["files"]} == {"rejected"}
        published = contents(tmp_path / "quants/tiny")
        assert run("batch", job, env=env).returncode == 3
    assert downloads.count("model.safetensors") == 1
    assert published["LICENSE.txt"] == b"Do as you please."
    assert b"base_model: org/tiny" in published["README.md"]
    assert f'revision = "{hub.COMMIT}"'.encode() in published["tiny.job.toml"]


@pytest.fixture
def cluster(tmp_path):
    """An address, a way to start workers, and the scheduler. Everything listens on loopback."""
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            started(*dask, "scheduler", *local, "--port", 0, "--scheduler-file", file)
        )
        address = json.loads(
            until(lambda: file.exists() and file.read_text().endswith("}") and file.read_text())
        )["address"]

        def worker(*options):
            alone = "--nthreads", 1, "--no-nanny", "--local-directory", tmp_path / "dask"
            return stack.enter_context(started(*dask, "worker", address, *local, *alone, *options))

        yield address, worker, scheduler


@pytest.mark.full
def test_a_cluster_makes_the_same_folder_though_a_worker_is_killed(cluster, job_in, undisturbed, tmp_path):
    address, worker, _ = cluster
    first = worker("--resources", "memory=8e9")
    with started(*COMMAND, "batch", job_in(tmp_path), "--scheduler", address) as job:
        cache = Path(os.environ["GGUFSMITH_CACHE"])
        until(lambda: any(cache.glob("*/*/*.npz")) or job.poll() is not None)
        first.send_signal(signal.SIGKILL)
        assert job.poll() is None
        for _ in range(2):
            worker("--resources", "memory=8e9")
        assert job.wait(300) == 0
    assert contents(tmp_path / "quants/llama") == undisturbed


@pytest.mark.full
def test_a_worker_gives_each_of_its_threads_a_gpu(cluster, job_in, tmp_path, monkeypatch):
    address, worker, _ = cluster
    stand_in_gpus.give_to_children(monkeypatch, tmp_path / "steps")
    worker("--nthreads", 2, "--resources", "GPU=2")
    batch = run_batch(job_in(tmp_path), scheduler=address, device="xpu:1,2")
    assert {file.status for file in batch.files} == {"ready"}
    assert {step["device"] for step in stand_in_gpus.recorded_steps(tmp_path / "steps")} == {"xpu:1", "xpu:2"}


def test_a_step_that_no_worker_can_take_fails_and_does_not_wait_for_ever(cluster, job_in, tmp_path):
    address, worker, _ = cluster

    def errors():
        return {file.error for file in run_batch(job_in(tmp_path), scheduler=address, wait=0).files}

    assert errors() == {"no worker came in 0 s"}
    worker("--resources", "memory=1000")
    assert until(lambda: all("of memory came" in error for error in errors()))


@pytest.mark.full
def test_a_job_ends_when_its_scheduler_is_killed(cluster, job_in, tmp_path):
    address, _, scheduler = cluster
    command = *COMMAND, "batch", job_in(tmp_path), "--scheduler", address
    with started(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert any("waiting for a worker" in line for line in job.stderr)
        scheduler.kill()
        summary, notes = job.communicate(timeout=120)
    assert (job.returncode, "the scheduler is gone" in summary, "Traceback" in notes) == (1, True, False)


def test_an_address_that_is_none_is_refused_before_any_work(job_in, tmp_path):
    with pytest.raises(InputError, match="cannot reach a Dask scheduler"):
        run_batch(job_in(tmp_path), scheduler="nonsense://127.0.0.1:1")
    assert not (tmp_path / "quants").exists()
