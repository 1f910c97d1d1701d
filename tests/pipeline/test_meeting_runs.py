"""Two runs, or a run and a person, at one output."""

import os
import stat

import pytest

from ggufsmith import OutputError, convert_model, edit_model, quantize_model
from ggufsmith.base.outputs import OutputFile

PLAIN = {"calibration": "none", "validate": False, "threads": 1}


@pytest.fixture
def meanwhile(monkeypatch):
    """Calls a function when an output is first written to."""

    def arrange(function):
        write, waiting = OutputFile.write, [function]

        def interrupted(*arguments):
            if waiting:
                waiting.pop()()
            write(*arguments)

        monkeypatch.setattr(OutputFile, "write", interrupted)

    return arrange


@pytest.mark.parametrize("force", [False, True])
def test_the_second_run_for_one_name_is_refused(gguf_of, out, monkeypatch, meanwhile, force):
    def second():
        with pytest.raises(OutputError, match=r"another run is making llama-Q4_K_M\.gguf"):
            quantize_model(gguf_of("llama"), pure=True, force=force, **PLAIN)

    model = gguf_of("llama")  # which may have to be written first
    monkeypatch.chdir(out.parent)
    meanwhile(second)
    file = quantize_model(model, **PLAIN)
    assert [path.stat().st_size for path in out.parent.iterdir()] == [file.size]


def test_a_file_that_appears_during_a_run_is_kept_and_so_is_the_runs(gguf_of, out, meanwhile):
    expected = gguf_of("llama").read_bytes()
    meanwhile(lambda: out.write_text("mine"))
    with pytest.raises(OutputError, match="appeared during the run") as refusal:
        convert_model(gguf_of("llama"), out)
    [ours] = out.parent.glob("*/model.gguf")
    assert (out.read_text(), ours.read_bytes()) == ("mine", expected)
    assert str(ours.parent) in refusal.value.hint


@pytest.mark.posix
def test_a_private_file_is_never_open_to_others(gguf_of, out, meanwhile):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in out.parent.iterdir() if path.stat().st_size}

    convert_model(gguf_of("llama"), out).path.chmod(0o600)
    seen, umask = set(), os.umask(0o022)
    meanwhile(lambda: seen.update(modes()))
    try:
        edit_model(out, in_place=True, name="mine")
    finally:
        os.umask(umask)
    assert seen == modes() == {0o600}
