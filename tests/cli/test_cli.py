import inspect
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from support.ggufs import hollow, rewrite
from support.running import COMMAND, run
from support.texts import PROSE

import ggufsmith
from ggufsmith.cli.commands import commands

FUNCTIONS = {
    "batch": ggufsmith.run_batch,
    "cache": ggufsmith.manage_cache,
    "compare": ggufsmith.compare_models,
    "doctor": ggufsmith.check_backends,
    "quantize": ggufsmith.quantize_model,
    "convert": ggufsmith.convert_model,
    "imatrix": ggufsmith.compute_imatrix,
    "evaluate": ggufsmith.evaluate_replies,
    "perplexity": ggufsmith.measure_perplexity,
    "embed": ggufsmith.embed_texts,
    "rerank": ggufsmith.rerank_passages,
    "generate": ggufsmith.generate_text,
    "passkey": ggufsmith.measure_passkey,
    "acceptance": ggufsmith.measure_acceptance,
    "tokenize": ggufsmith.tokenize_file,
    "inspect": ggufsmith.inspect_model,
    "verify": ggufsmith.verify_model,
    "split": ggufsmith.split_model,
    "merge": ggufsmith.merge_model,
    "edit": ggufsmith.edit_model,
    "list": ggufsmith.list_supported,
}


def result(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", commands.commands)
def test_a_command_has_the_options_of_its_function(name):
    options = {option.name for option in commands.commands[name].params} - {"as_json"}
    if name == "evaluate":  # these choose `evaluate_tasks`
        options -= {"hellaswag", "winogrande", "multiple_choice", "tasks"}
    assert options == set(inspect.signature(FUNCTIONS[name]).parameters) - {"on_text", "tokenizer"}


def test_the_main_job_prints_its_figures(checkpoint, tmp_path):
    done = run("quantize", checkpoint("llama"), "--chunks", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [path] = tmp_path.iterdir()
    for expected in (
        f"{path.stat().st_size:,} bytes",
        "bits per weight",
        "perplexity",
        "KL divergence",
        "int8 activations",
    ):
        assert expected in done.stdout
    assert "Quantizing" in done.stderr


def test_each_command_prints_one_json_object(checkpoint, text, tmp_path):
    full, imatrix, small = (tmp_path / name for name in ("f 16 é.gguf", "i.dat", "q.gguf"))
    assert (
        result("convert", checkpoint("mixtral"), "-o", full, "--type", "F16")["size"] == full.stat().st_size
    )
    assert result("imatrix", full, "-o", imatrix, "-f", text, "--chunks", 1)["experts"] == 48
    assert (
        result("quantize", full, "-o", small, "-t", "q5_k_m", "--imatrix", imatrix, "--no-validate")["preset"]
        == "Q5_K_M"
    )
    score = result("perplexity", small, "-f", text, "--chunks", 1, "--reference", full)
    assert {"ppl", "ppl_error", "tokens", "kld", "kld_error", "same_top"} <= score.keys()
    assert result("tokenize", small, "-f", text, "--no-special") == {
        "ids": ggufsmith.tokenize_file(full, text)[1:]
    }
    assert result("inspect", small)["metadata"]["quantize.imatrix.file"] == "given imatrix"


def test_a_refusal_is_an_error_and_a_hint_and_wrong_usage_is_code_2(tmp_path):
    done = run("quantize", tmp_path / "absent.gguf")
    assert (done.returncode, done.stdout) == (1, "")
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["error", "hint"]
    assert run("quantize", "--no-such-flag").returncode == 2


def test_an_option_with_one_value_is_not_given_twice(gguf_of, out):
    done = run("quantize", gguf_of("llama"), "-o", out, "--size", "1MB", "--size", "2MB")
    assert (done.returncode, out.exists()) == (2, False)
    assert "--size is given 2 times" in done.stderr


def test_ctrl_c_during_the_imports_shows_no_traceback():
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "sys.addaudithook(lambda event, args: (event, *args[:1]) == ('import', 'click')"
        " and signal.raise_signal(signal.SIGINT));"
        "from ggufsmith.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "doctor"], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (130, "stopped\n")


def test_a_write_that_fails_names_the_cause_and_keeps_the_older_file(gguf_of, out):
    resource = pytest.importorskip("resource", reason="Windows sets no limit on a file's size")
    out.write_bytes(b"older")
    done = run(
        "convert",
        gguf_of("llama"),
        "-o",
        out,
        "--force",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert done.returncode == 1
    assert f"error: cannot write {out}: File too large" in done.stderr
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"older"]


@pytest.mark.parametrize(
    ("stage", "number"),
    [("Writing", signal.SIGINT), ("Writing", signal.SIGTERM), ("Quantizing", signal.SIGINT)],
)
@pytest.mark.posix
def test_a_signal_stops_long_work_at_once_and_leaves_nothing(gguf_of, tmp_path, out, stage, number):
    if stage == "Writing":
        model = hollow(tmp_path / "m.gguf", hidden=2048, ffn=8192)
        arguments = [model, "-t", "IQ3_S", "--calibration", "none", "--no-validate"]
    else:
        (text := tmp_path / "text").write_text(PROSE * 10, encoding="utf-8")
        arguments = [gguf_of("mixtral"), "-t", "Q4_K_M", "--calibration", text, "--chunks", "1000"]
    command = [*COMMAND, "quantize", *arguments, "-o", out]
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job inherits it ignored)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        assert " left" in next(line for line in process.stderr if line.startswith(stage))
        process.send_signal(number)
        assert process.stderr.read() == "stopped\n"  # before the stage's next line of progress, or its last
        assert process.wait() == 128 + number
    assert not list(out.parent.iterdir())


def test_quick_commands_never_import_torch(checkpoint, gguf_of, imatrix_of, out):
    for arguments in (
        ["--help"],
        ["verify", gguf_of("llama"), "--reference", checkpoint("llama")],
        ["inspect", gguf_of("llama")],
        ["quantize", checkpoint("llama"), "--dry-run"],
        [
            "quantize",
            gguf_of("llama"),
            "-o",
            out,
            "--imatrix",
            imatrix_of("llama"),
            "--effort",
            "fast",
            "--no-validate",
        ],
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "numpy" in imported
        assert "torch" not in imported


def test_metadata_cannot_steer_the_terminal(gguf_of, out):
    rewrite(gguf_of("llama"), out, lambda metadata, _: metadata.put("general.name", "a\x1b[2Jb"))
    assert "a\\x1b[2Jb" in run("inspect", out).stdout


def test_the_file_tools_work_in_turn_and_a_failed_check_is_code_1(gguf_of, out, tmp_path):
    shards = result("split", gguf_of("llama"), "-o", tmp_path, "--split-max-tensors", 8)["files"]
    result("edit", shards[1], "--in-place", "--set", "llama.rope.freq_base=5")
    assert result("merge", shards[2], "-o", out)["size"] == out.stat().st_size
    done = run("verify", out, "--reference", gguf_of("llama"))
    assert done.returncode == 1
    assert "largest error" in done.stdout
    assert f"error: {out} failed: llama.rope.freq_base is 5.0" in done.stderr


def test_inspect_imports_no_family_and_no_other_command(gguf_of):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "inspect", gguf_of("llama")]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "ggufsmith.formats" in imported
    assert not re.search(r"ggufsmith\.(arch|convert|kernels|runtime|tokenizer)", imported)


def test_every_public_name_can_be_imported():
    assert [getattr(ggufsmith, name).__name__ for name in ggufsmith.__all__] == ggufsmith.__all__
    assert not hasattr(ggufsmith, "absent")


@pytest.mark.parametrize("encoding", ["cp866", pytest.param("cp932", marks=pytest.mark.full)])
def test_output_stays_readable_where_it_is_not_utf_8(gguf_of, text, encoding):
    model = gguf_of("llama")
    env = os.environ | {"PYTHONIOENCODING": encoding}
    done = run(
        "perplexity", model, "--reference", model, "-f", text, "--chunks", 1, env=env, encoding=encoding
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"RMS (delta |Δ)p +0.000% (\+/-|±)", done.stdout)
