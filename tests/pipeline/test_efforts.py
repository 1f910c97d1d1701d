import json
import logging

import pytest
from support.checkpoints import edit_weights
from support.running import run

from ggufsmith import OptionError, quantize_model


@pytest.mark.parametrize("name", ["llama3", "granitemoe"])
def test_each_effort_comes_closer_but_experts_stop_at_balanced(gguf_of, text, held_out, out, name):
    options = {"preset": "Q3_K_S", "calibration": text, "text": held_out, "chunks": 4, "force": True}
    fast, balanced, best = (
        quantize_model(gguf_of(name), out, effort=effort, **options) for effort in ("fast", None, "best")
    )
    assert (fast.size, balanced.effort) == (best.size, "balanced")
    assert balanced.validation.kld < 0.9 * fast.validation.kld
    if name == "granitemoe":
        assert (best.effort, best.validation) == ("balanced", balanced.validation)
    else:
        assert best.validation.kld < balanced.validation.kld


def test_the_default_is_fast_without_a_text_to_measure(gguf_of, imatrix_of):
    for options in ({"imatrix": imatrix_of("odd")}, {"calibration": "none"}):
        assert quantize_model(gguf_of("odd"), dry_run=True, **options).effort == "fast"
        with pytest.raises(OptionError, match="--effort balanced measures"):
            quantize_model(gguf_of("odd"), effort="balanced", **options)


@pytest.mark.parametrize(("name", "effort"), [("mixtral", "balanced"), ("llama3", "best")])
@pytest.mark.usefixtures("any_memory")
def test_spilling_to_disk_changes_no_byte(gguf_of, text, tmp_path, name, effort):
    options = {"calibration": text, "chunks": 3, "validate": False, "effort": effort}
    files = [quantize_model(gguf_of(name), tmp_path / str(m), memory=m, **options).path for m in (1, "1GB")]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("options", [{"preset": "IQ3_XXS"}, {"bpw": 3.5, "effort": "best"}])
def test_idle_experts_and_a_text_of_one_word_give_a_sound_file(
    editable, text, tmp_path, out, caplog, options
):
    def tie_the_routers(tensors):
        for name, tensor in tensors.items():
            if name.endswith("gate.weight"):
                tensor.zero_()

    caplog.set_level(logging.INFO)
    folder = editable("mixtral")
    edit_weights(folder, tie_the_routers)
    (tmp_path / "dull.txt").write_text("the " * 600)
    report = quantize_model(folder, out, calibration=tmp_path / "dull.txt", text=text, chunks=1, **options)
    assert "expert coverage: 12 of 48" in caplog.text
    assert report.validation.kld < 0.5


@pytest.mark.parametrize(("limit", "code"), [("10", 0), ("1e-9", 3)])
def test_max_kld_gates_the_result_and_keeps_the_file(gguf_of, text, out, limit, code):
    texts = "--calibration", text, "--text", text, "--chunks", 1
    done = run("quantize", gguf_of("odd"), "-o", out, *texts, "--max-kld", limit, "--json")
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (code, code == 0)
    assert ("error: the KL divergence is" in done.stderr) == (code == 3)
    assert out.exists()


@pytest.mark.parametrize("options", [{"max_kld": 0.1, "validate": False}, {"max_kld": float("nan")}])
def test_a_gate_that_cannot_work_is_refused(gguf_of, options):
    with pytest.raises(OptionError, match="--max-kld"):
        quantize_model(gguf_of("odd"), **options)
