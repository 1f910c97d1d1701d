"""The default, and `--types`."""

import functools
import logging

import pytest
from gguf import GGUFReader
from support.checkpoints import make_matter
from support.jobs import write_job

from ggufsmith import InputError, OptionError, convert_model, quantize_model, run_batch
from ggufsmith.formats.blocks import TYPES


@pytest.fixture
def quantize(gguf_of, text):
    return functools.partial(quantize_model, gguf_of("llama3"), calibration=text, chunks=1, validate=False)


def types(file):
    return {tensor.name: tensor.type for tensor in file.tensors}


def stated(path):
    field = GGUFReader(path).fields.get("ggufsmith.types")
    return field and field.contents()


def test_the_default_is_closer_than_q4_k_m_in_its_size_and_under_its_name(editable, text, held_out, tmp_path):
    folder = editable()
    make_matter(folder, "model.layers.0.mlp.up_proj.weight")
    options = {"calibration": text, "text": held_out, "chunks": 2}
    preset = quantize_model(folder, tmp_path / "preset.gguf", preset="Q4_K_M", **options)
    ours = quantize_model(folder, tmp_path, **options)
    assert ours.validation.kld < 0.8 * preset.validation.kld
    assert ours.path.name == "llama-Q4_K_M.gguf"
    assert ours.path.stat().st_size <= preset.path.stat().st_size
    assert (ours.types, stated(ours.path)) == ("measured", "measured")
    assert (preset.types, stated(preset.path)) == ("preset", "preset")


def test_the_default_does_not_depend_on_threads_or_on_its_spelling(quantize, tmp_path, monkeypatch):
    first = quantize(tmp_path / "first.gguf", threads=1)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    second = quantize(tmp_path / "second.gguf", threads=3, preset="q4_k_m", types="Measured")
    assert first.path.read_bytes() == second.path.read_bytes()


@pytest.mark.parametrize("name", ["llama3", "mixtral"])
def test_from_four_bits_on_measured_types_are_nearly_as_fast_as_the_presets(gguf_of, text, name, monkeypatch):
    def time(file):
        fractions = {
            x.name: 2 / 8 if "_exps" in x.name else 1 for x in file.tensors if TYPES[x.type].quantized
        }
        fractions["token_embd.weight"] = "output.weight" not in fractions
        weights = {x.name: 8 * x.bytes / TYPES[x.type].bits for x in file.tensors}
        each = {x.name: max(TYPES[x.type].decoding or 0, TYPES[x.type].bits / 4.5) for x in file.tensors}
        assert all(TYPES[types(file)[key]].decoding for key in fractions)
        return sum(fraction * weights[key] * each[key] for key, fraction in fractions.items())

    plan = functools.partial(quantize_model, gguf_of(name), calibration=text, chunks=1, dry_run=True)
    for preset in ("IQ4_XS", "Q4_K_M", "Q5_K_M"):
        assert time(plan(preset=preset, types="measured")) <= 1.07 * time(plan(preset=preset))
    monkeypatch.setattr("ggufsmith.quant.budget._SLOWER", 0.9)
    assert time(plan(types="measured")) <= 0.9 * time(plan(types="preset"))


@pytest.mark.parametrize("preset", ["IQ2_M", "Q3_K_M", "IQ4_XS"])
def test_any_preset_gives_its_size_and_name(quantize, preset):
    plain, measured = (quantize(preset=preset, types=x, dry_run=True) for x in ("preset", "measured"))
    assert (measured.preset, measured.types) == (preset, "measured")
    assert 0.95 * plain.size < measured.size <= plain.size
    assert any(TYPES[type].group > 1 for type in types(measured).values()) == (preset != "IQ4_XS")


def test_a_file_leaves_room_for_another_programs_shorter_metadata(quantize, monkeypatch):
    tight = quantize(preset="Q3_K_M", types="measured", dry_run=True).size
    spare = quantize(preset="Q3_K_M", dry_run=True).size - tight + 32
    monkeypatch.setattr("ggufsmith.quant.target.OTHER_METADATA", spare)
    monkeypatch.setattr("ggufsmith.quant.target._SPARED_FROM", 0)
    assert quantize(preset="Q3_K_M", types="measured", dry_run=True).size < tight


def test_overrides_win_and_raise_the_size_as_they_do_for_the_preset(quantize):
    options = {"tensor_types": ["attn_q=F16"], "dry_run": True}
    plain, measured = (quantize(types=x, **options) for x in ("preset", "measured"))
    assert types(measured)["blk.0.attn_q.weight"] == "F16"
    assert quantize(dry_run=True).size < measured.size <= plain.size


def test_without_a_text_the_default_takes_the_presets_types_and_says_so(gguf_of, imatrix_of, out, caplog):
    caplog.set_level(logging.INFO)
    make = functools.partial(quantize_model, gguf_of("llama3"), out, validate=False, force=True)
    for options in ({"imatrix": imatrix_of("llama3")}, {"calibration": "none"}):
        caplog.clear()
        assert make(**options).types == "preset"
        assert "types cannot be measured" in caplog.text
        assert out.read_bytes() == make(preset="Q4_K_M", **options).path.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"pure": True},
        {"types": "preset"},
        {"tensor_types": [".=Q5_K"]},
        {"preset": "Q8_0", "types": "measured", "chunks": None, "calibration": None},
    ],
)
def test_nothing_is_measured_where_there_is_no_choice(quantize, out, monkeypatch, options):
    monkeypatch.setattr("ggufsmith.quant.costs.Trace", None)
    assert quantize(out, **options).types == "preset"


def test_a_dry_run_of_the_default_measures_only_for_a_recipe(quantize, out, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with monkeypatch.context() as patch:
        patch.setattr("ggufsmith.quant.costs.Trace", None)
        bound = quantize(dry_run=True)
    assert "a real run measures its types" in caplog.text
    planned = quantize(dry_run=True, save_recipe=out.with_suffix(".toml"))
    assert quantize(out).tensors == planned.tensors
    assert out.stat().st_size == planned.size <= bound.size


def test_a_file_says_how_its_own_types_were_chosen(quantize, tmp_path):
    recipe = tmp_path / "recipe.toml"
    first = quantize(tmp_path / "first.gguf", save_recipe=recipe)
    assert stated(convert_model(first.path, tmp_path / "wide.gguf", type="f16").path) is None
    text = recipe.read_text()
    recipe.write_text(text.replace('types = "measured"', ""))
    assert stated(quantize(tmp_path / "edited.gguf", recipe=recipe).path) == "recipe"
    recipe.write_text(text.replace('"measured"', '"mesured"'))
    with pytest.raises(InputError, match="mesured"):
        quantize(recipe=recipe, dry_run=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": "Q4_K_M"}, "types cannot be"),
        ({"types": "preset", "size": "1MB"}, "--size has none"),
        ({"types": "measured", "recipe": "any.toml"}, "--recipe has none"),
        ({"types": "measured", "pure": True}, "exclude"),
        ({"types": "measured", "calibration": "none"}, "on a text"),
    ],
)
def test_contradictions_are_refused(quantize, options, message):
    with pytest.raises(OptionError, match=message):
        quantize(**options)


@pytest.mark.full
def test_a_job_has_the_same_default_and_its_card_says_which_files_are_measured(
    quantize, gguf_of, text, tmp_path, out
):
    source, plain = gguf_of("llama3"), {"name": "plain", "preset": "Q3_K_M", "types": "preset"}
    ladder = {"source": source, "types": "measured", "presets": ["Q3_K_M"], "bpws": [3], "variants": [plain]}
    job = write_job(
        tmp_path, {"source": source, "folder": "bare"}, ladder, calibration=text, chunks=1, validate=False
    )
    bare, *files = run_batch(job).files
    assert bare.path.name == "bare-Q4_K_M.gguf"
    alone = quantize(out, name="bare")  # a job names a local model for its `folder`
    assert bare.path.read_bytes() == alone.path.read_bytes()
    assert [stated(file.path) for file in files] == ["measured", "measured", "preset"]
    card = (files[0].path.parent / "README.md").read_text()
    assert "[Q3_K_M](llama3-Q3_K_M.gguf) | measured |" in card
    assert "[plain](llama3-plain.gguf) | preset |" in card
    assert 'types = "measured"' in (files[0].path.parent / "llama3.job.toml").read_text()
