import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.checkpoints import edit_weights
from support.ggufs import hollow, rewrite

import ggufsmith
from ggufsmith import InputError, OptionError, OutputError, UnsupportedError, compute_imatrix, quantize_model
from ggufsmith.formats.imatrix import read_imatrix, write_imatrix
from ggufsmith.kernels.codec import instruction_sets
from ggufsmith.pipeline.opening import open_model


def test_a_checkpoint_alone_gives_a_validated_file_and_no_other(checkpoint, out):
    report = quantize_model(checkpoint("llama3"), out.parent, chunks=2)
    assert list(out.parent.iterdir()) == [report.path]
    assert report.path.name == f"{checkpoint('llama3').name}-Q4_K_M.gguf"
    assert report.size == report.path.stat().st_size
    assert report.calibration == report.validation_text == "model-written text"
    assert 0 < report.validation.kld < 0.1
    assert report.validation.tokens == 510


def test_validation_is_the_perplexity_command_on_the_written_file(checkpoint, text, out):
    report = quantize_model(checkpoint("granitemoe"), out, calibration="none", text=text, chunks="all")
    expected = ggufsmith.measure_perplexity(out, text, reference=checkpoint("granitemoe"))
    for figure in ("tokens", "ppl", "reference_ppl", "kld", "same_top"):  # the chunks come in another order
        assert getattr(report.validation, figure) == pytest.approx(getattr(expected, figure), rel=1e-9)


@pytest.mark.parametrize("source", ["computed", "given", "none"])
def test_a_dry_run_gives_the_exact_size_and_writes_nothing(checkpoint, imatrix_of, text, out, source):
    options = {
        "computed": {"calibration": text, "preset": "Q4_K_M"},
        "given": {"imatrix": imatrix_of("odd")},
        "none": {"calibration": "none"},
    }[source]
    planned = quantize_model(checkpoint("odd"), out, dry_run=True, **options)
    assert not out.exists()
    chunks = 1 if source == "computed" else None
    report = quantize_model(checkpoint("odd"), out, chunks=chunks, validate=False, **options)
    assert report == replace(planned, written=True, coverage=report.coverage)
    assert planned.size == out.stat().st_size
    assert str(text.parent.parent).encode() not in out.read_bytes()


@pytest.mark.parametrize("effort", ["fast", "balanced", pytest.param("best", marks=pytest.mark.full)])
@pytest.mark.full
def test_calibration_and_all_give_the_same_bytes_on_any_threads_and_instruction_set(
    checkpoint, text, out, monkeypatch, effort
):
    files = set()
    for threads, isa in enumerate([*instruction_sets(), instruction_sets()[-1]], 1):
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        quantize_model(
            checkpoint("granitemoe"),
            out,
            calibration=text,
            chunks=1,
            validate=False,
            threads=threads,
            effort=effort,
            force=True,
        )
        files.add(out.read_bytes())
    assert len(files) == 1


def test_each_expert_is_rounded_by_its_own_importance(gguf_of, imatrix_of, tmp_path):
    def experts(imatrix):
        path = quantize_model(
            gguf_of("mixtral"), tmp_path / "q.gguf", imatrix=imatrix, validate=False, force=True
        ).path
        return open_model(path).tensors["blk.1.ffn_up_exps.weight"].read_all().reshape(8, -1)

    imatrix = read_imatrix(imatrix_of("mixtral"))
    imatrix.entries["blk.1.ffn_up_exps.weight"].sums[5, ::2] *= 100
    write_imatrix(imatrix, tmp_path / "changed.gguf")
    assert np.flatnonzero(
        (experts(imatrix_of("mixtral")) != experts(tmp_path / "changed.gguf")).any(1)
    ).tolist() == [5]


def test_idle_experts_are_counted_and_still_quantized(gguf_of, text, tmp_path, out):
    found = ggufsmith.compute_imatrix(
        gguf_of("mixtral"), tmp_path / "i.gguf", texts=text, context=2, chunks=1
    )
    assert found.experts == 48
    assert 12 <= found.experts_seen <= 24
    report = quantize_model(
        gguf_of("mixtral"), out, preset="IQ3_XXS", imatrix=found.path, text=text, chunks=1
    )
    assert report.validation.kld < 0.5


def test_imatrix_files_merge_with_each_other_and_with_a_run(gguf_of, imatrix_of, text, out):
    found = ggufsmith.compute_imatrix(
        [imatrix_of("llama"), gguf_of("llama"), imatrix_of("llama")], out, texts=text, chunks=2
    )
    assert found.chunks == 6
    for name, entry in read_imatrix(imatrix_of("llama")).entries.items():
        np.testing.assert_allclose(read_imatrix(out).entries[name].sums, 3 * entry.sums, rtol=1e-6)


def test_a_wrong_imatrix_is_refused_before_writing(gguf_of, imatrix_of, tmp_path, out):
    partial = read_imatrix(imatrix_of("llama"))
    del partial.entries["blk.1.ffn_up.weight"]
    write_imatrix(partial, tmp_path / "partial.gguf")
    for imatrix, message in [
        (imatrix_of("odd"), r"96 columns for blk\.0\.attn_k\.weight, but the model has 256"),
        (imatrix_of("mixtral"), r"ffn_down_exps.*which the model lacks"),
        (tmp_path / "partial.gguf", r"lacks blk\.1\.ffn_up\.weight, whose type IQ2_S"),
        (gguf_of("odd"), "not an imatrix"),
    ]:
        with pytest.raises(InputError, match=message):
            quantize_model(gguf_of("llama"), out, preset="IQ2_M", imatrix=imatrix)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    "tensor", ["model.layers.1.input_layernorm.weight", "model.layers.1.self_attn.k_proj.weight"]
)
@pytest.mark.parametrize("calibration", ["own", "text", "none"])
def test_a_nan_is_named_by_whichever_step_meets_it(editable, text, out, tensor, calibration):
    folder = editable()
    edit_weights(folder, lambda tensors: tensors[tensor].view(-1)[9].fill_(torch.nan))
    with pytest.raises(InputError, match=r"blk\.1\.attn_(norm|k)\.weight .* NaN"):
        quantize_model(
            folder,
            out,
            calibration={"own": None, "text": text}.get(calibration, "none"),
            chunks=None if calibration == "none" else 1,
            validate=False,
        )
    assert not list(out.parent.iterdir())


def test_a_nan_that_no_token_reaches_is_found_before_calibration(editable, text, out, monkeypatch):
    folder = editable()
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][2].fill_(torch.inf))
    monkeypatch.setattr("ggufsmith.calibrate.capture.Capture.sublayers", None)
    with pytest.raises(InputError, match=r"token_embd\.weight .* infinite"):
        quantize_model(folder, out, calibration=text, validate=False)


def test_weights_that_a_type_would_clip_are_refused_before_calibration(editable, text, out, monkeypatch):
    folder = editable()
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][0, 0].fill_(1e9))
    monkeypatch.setattr("ggufsmith.calibrate.capture.Capture.sublayers", None)
    with pytest.raises(OptionError, match=r"output.weight has values up to 1e\+09, which F16 would clip"):
        ggufsmith.convert_model(folder, out, type="f16")
    with pytest.raises(OptionError, match="which Q6_K would clip"):
        quantize_model(folder, out, calibration=text, validate=False)
    assert not out.exists()
    quantize_model(folder, out, calibration="none", validate=False, output_tensor_type="BF16")


def test_requantizing_needs_leave(gguf_of, tmp_path, out):
    q8 = ggufsmith.convert_model(gguf_of("llama"), tmp_path / "q8.gguf", type="q8_0").path
    with pytest.raises(OptionError, match="already quantized"):
        quantize_model(q8, out)
    assert (
        quantize_model(q8, out, allow_requantize=True, calibration="none", validate=False).size
        < q8.stat().st_size
    )


@pytest.mark.parametrize("role", ["model", "imatrix", "text"])
def test_no_input_is_overwritten_even_by_force(gguf_of, imatrix_of, text, tmp_path, role):
    inputs = {"model": gguf_of("llama"), "imatrix": imatrix_of("llama"), "text": text}
    inputs[role] = shutil.copy(inputs[role], tmp_path)
    with pytest.raises(OutputError, match="is the input"):
        quantize_model(output=inputs[role], force=True, **inputs)


def test_a_gguf_that_llama_cpp_would_refuse_is_refused(gguf_of, tmp_path, out):
    def repeat_token(metadata, tensors):
        tokens = metadata["tokenizer.ggml.tokens"].data
        tokens[9] = tokens[8]

    for change, message in [
        (lambda _, tensors: tensors.pop("blk.1.attn_v.weight"), "lacks the tensor"),
        (repeat_token, "2 times"),
    ]:
        with pytest.raises(InputError, match=message):
            quantize_model(rewrite(gguf_of("llama"), tmp_path / "bad.gguf", change), out)


def test_an_unknown_family_is_quantized_but_not_run(tmp_path, out):
    model = hollow(tmp_path / "m.gguf", arch="falcon", layers=1)
    with pytest.raises(UnsupportedError) as refusal:
        quantize_model(model, out)
    assert "--no-validate" in refusal.value.hint
    assert quantize_model(model, out, calibration="none", validate=False).written


def test_eight_bits_move_an_imatrix_far_less_than_more_text_does(gguf_of, text, out, monkeypatch):
    def means(chunks, activations):
        compute_imatrix(gguf_of("llama"), out, texts=text, chunks=chunks, activations=activations, force=True)
        return np.concatenate([entry.means()[0] for entry in read_imatrix(out).entries.values()])

    monkeypatch.setattr("ggufsmith.calibrate.coarse._LARGE", 1)
    exact = means(2, "float")
    by_rounding, by_text = (
        np.abs(other / exact - 1).mean() for other in (means(2, "int8"), means(4, "float"))
    )
    assert 0 < by_rounding < by_text / 3
