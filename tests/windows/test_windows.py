"""What only Windows does: pinned files, binding locks, long paths, its shells and its code pages."""

import json
import mmap
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.jobs import write_job
from support.running import run

import ggufsmith
from ggufsmith.base.inputs import InputFile
from ggufsmith.base.locks import locked
from ggufsmith.base.outputs import atomic_outputs, check_output, write_atomically
from ggufsmith.base.system import host
from ggufsmith.base.system.shells import command_line

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows; `make test-windows` runs it")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(host, "_SECONDS_FOR_A_READER", 0.1)


def test_a_lock_covers_no_byte_of_its_file(out):
    """Windows would refuse to read or write such bytes. Wine shows that only to a second lock."""
    import msvcrt

    with locked(out, "it"), out.open("r+b") as file:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 2**31 - 1)


def test_an_output_that_is_open_elsewhere_is_refused_before_the_work(out):
    with out.open("wb"), pytest.raises(ggufsmith.OutputError, match="open in another program"):
        check_output(out, [], force=True)


def test_a_brief_reader_only_delays_an_output(out):
    threading.Timer(0.5, out.open("wb").close).start()
    write_atomically(out, b"new")
    assert out.read_bytes() == b"new"


@pytest.mark.parametrize("names", [["a.gguf"], ["a.gguf", "b.gguf"]])
@pytest.mark.usefixtures("impatient")
def test_an_output_that_is_mapped_by_the_end_is_kept_and_so_is_the_work(out, names):
    paths = [out.with_name(name) for name in names]
    for path in paths:
        path.write_bytes(b"older")
    with paths[0].open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    refusal = pytest.raises(ggufsmith.OutputError, match=r"cannot replace .*a\.gguf")
    with mapped, refusal, atomic_outputs(dict.fromkeys(paths, 3)):
        pass
    assert {path.read_bytes() for path in paths} == {b"older"}
    assert {path.name: path.stat().st_size for path in out.parent.glob("*/*")} == dict.fromkeys(names, 3)


def test_an_input_can_be_replaced_between_reads_and_that_is_noticed(out):
    out.write_bytes(b"old\r\n\x1a.")
    file = InputFile(out)
    assert file.read(0, 7).tobytes() == b"old\r\n\x1a."
    write_atomically(out, b"new....")
    with pytest.raises(ggufsmith.InputError, match="changed while"):
        file.read(0, 3)


@pytest.mark.parametrize("name", ["model:Q4.gguf", "what?.gguf", "nul.gguf", "model.gguf."])
def test_a_name_that_windows_cannot_have_is_refused(out, name):
    with pytest.raises(ggufsmith.OutputError, match="Windows"):
        check_output(out.parent / name, [], force=False)


def test_the_strictness_that_these_tests_rely_on(tmp_path):
    if "sitecustomize" not in sys.modules:
        pytest.skip("is for Wine")
    with pytest.raises(FileNotFoundError):
        (tmp_path / ("x" * 250)).touch()
    with pytest.raises(OSError, match="1314"):
        (tmp_path / "link").symlink_to(tmp_path)


def test_long_paths_in_any_script_serve_as_input_output_and_cache(editable, text, tmp_path, monkeypatch):
    plain = tmp_path.joinpath(*["模型 модель με κενά " + "x" * 60] * 4)
    folder = Path(f"\\\\?\\{plain}")
    folder.mkdir(parents=True)
    editable().rename(folder / "tiny")
    (folder / "text.txt").write_bytes(text.read_bytes())
    monkeypatch.setenv("GGUFSMITH_CACHE", str(plain / "cache"))
    common = "--chunks", 1, "--calibration", plain / "text.txt", "--split-max-size", "1MB", "--json"
    done = run("quantize", plain / "../.." / Path(*plain.parts[-2:]) / "tiny", "-o", f"{plain}/new/", *common)
    assert done.returncode == 0, done.stderr
    assert "without the cache" not in done.stderr
    assert ggufsmith.verify_model(plain / "new" / Path(json.loads(done.stdout)["path"]).name).ok

    model = {"source": "tiny", "presets": ["Q4_K_M"], "effort": "fast"}
    write_job(folder, model, calibration="text.txt", chunks=1)
    done = run("batch", plain / "job.toml")
    assert done.returncode == 0, done.stderr
    assert len([*folder.glob("quants/tiny/*Q4_K_M.gguf")]) == 1


def test_a_job_in_a_short_folder_may_go_deep(gguf_of, tmp_path):
    model = {"source": gguf_of("llama"), "presets": ["Q8_0"], "folder": "m" * 70}
    done = run("batch", write_job(tmp_path, model, chunks=1))
    assert done.returncode == 0, done.stderr
    assert "\\\\?\\" not in done.stdout + done.stderr


def test_cmd_gives_a_program_the_words_of_a_printed_command(monkeypatch):
    monkeypatch.setattr(host, "shell_name", lambda: "cmd")
    words = ["C:\\my models\\a & b.gguf", "(up|down)=CPU", "1,2", "[[]x]"]
    show = "import json,os,sys;print(json.dumps([os.getenv('A'),*sys.argv[1:]]))"
    line = command_line([sys.executable, "-c", show, *words], {"A": "B"})
    assert json.loads(subprocess.check_output(line, shell=True)) == ["B", *words]


def test_wildcards_name_models_and_leave_text_alone(gguf_of, tmp_path, out):
    for name in ("a [1].gguf", "b [1].gguf"):
        (tmp_path / name).write_bytes(gguf_of("llama").read_bytes())
    done = run("compare", "* [1].gguf", "--reference", gguf_of("llama"), "--chunks", 1, cwd=tmp_path)
    assert "b [1].gguf" in done.stdout, done.stderr
    done = run("edit", gguf_of("llama"), "-o", out, "--name", "%OS%*", cwd=tmp_path)
    assert ggufsmith.inspect_model(out).metadata["general.name"] == "%OS%*", done.stderr


def test_the_cache_is_in_the_local_application_data(monkeypatch):
    from ggufsmith.base.machine import cache_root

    monkeypatch.delenv("GGUFSMITH_CACHE")
    assert cache_root().is_relative_to(os.environ["LOCALAPPDATA"])


def test_a_stop_signal_ends_a_job_whose_step_is_at_work(gguf_of, text, tmp_path):
    """The job waits on its child's pipe then. Wine has no console here, so the job signals itself."""
    model = {"source": gguf_of("mixtral"), "presets": ["Q4_K_M"]}
    job = write_job(tmp_path, model, calibration=text)
    script = (
        "import signal, sys, threading; from ggufsmith.cli.main import main;"
        "from ggufsmith.base import child_process as c; exchange = c._exchange;"
        "stop = threading.Timer(0.5, signal.raise_signal, [signal.SIGBREAK]);"
        "c._exchange = lambda *given: ('step' in given[1] and stop.start(), exchange(*given))[1];"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "batch", job], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (128 + 21, "stopped")
    assert not any(tmp_path.rglob("made.json"))
