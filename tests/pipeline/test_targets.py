"""Budgets and recipes."""

import functools
import logging
import re

import pytest
from support.checkpoints import make_matter

from ggufsmith import GgufsmithError, InputError, OptionError, OutputError, inspect_model, quantize_model


@pytest.fixture
def quantize(gguf_of, text):
    return functools.partial(quantize_model, gguf_of("llama3"), calibration=text, chunks=1, validate=False)


def types(file):
    return {tensor.name: tensor.type for tensor in file.tensors}


def test_one_measurement_serves_budgets_that_are_all_met_within_a_percent(quantize, out, monkeypatch):
    planned = quantize(size="0.8MB", dry_run=True)
    monkeypatch.setattr("ggufsmith.quant.costs.Trace", None)
    for size in range(400_000, 2_000_000, 177_777):
        assert 0.99 * size <= quantize(size=size, dry_run=True).size <= size
    for bpw in (2, 3.2, 6.5):
        assert 0.99 * bpw <= quantize(bpw=bpw, dry_run=True).bpw <= bpw
    assert quantize(out, size=800_000).tensors == planned.tensors
    assert out.stat().st_size == planned.size


def test_a_budget_beats_the_preset_of_its_size_and_takes_its_name(editable, text, tmp_path):
    folder = editable()
    make_matter(folder, "model.layers.1.mlp.down_proj.weight")
    options = {"calibration": text, "text": text, "chunks": 2}
    preset = quantize_model(folder, tmp_path / "preset.gguf", preset="Q3_K_L", **options)
    ours = quantize_model(folder, tmp_path, size=preset.size, **options)
    assert ours.validation.kld < 0.8 * preset.validation.kld
    assert (ours.path.name, inspect_model(ours.path).preset) == ("llama-Q3_K_L.gguf", "Q3_K_L")


@pytest.mark.parametrize("name", ["llama3", "odd"])
def test_a_size_below_the_smallest_file_is_refused_with_that_size(gguf_of, text, name):
    with pytest.raises(OptionError, match="smallest possible file") as refusal:
        quantize_model(gguf_of(name), size=1000, calibration=text)
    least = int(re.search(r"has ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert quantize_model(gguf_of(name), size=least, calibration=text, chunks=1, dry_run=True).size == least
    with pytest.raises(OptionError, match="smallest possible file"):
        quantize_model(gguf_of(name), size=least - 1, calibration=text)


def test_a_budget_is_named_for_its_bits_where_presets_would_get_substitutes(gguf_of, text):
    planned = (
        quantize_model(gguf_of("odd"), bpw=x, calibration=text, chunks=1, dry_run=True) for x in (6, 6.7)
    )
    assert [file.preset[:2] for file in planned] == ["Q5", "Q6"]


def test_an_xl_preset_is_measured_within_the_size_of_the_l(quantize, out):
    large, extra = quantize(preset="Q4_K_L", dry_run=True), quantize(out, preset="q4_k_xl")
    assert types(large)["token_embd.weight"] == "Q8_0"
    assert (large.types, extra.types, extra.preset) == ("preset", "measured", "Q4_K_XL")
    assert extra.size <= large.size


def test_a_budget_above_the_model_keeps_it_as_it_is(quantize, caplog):
    caplog.set_level(logging.INFO)
    assert set(types(quantize(size="1GB", dry_run=True)).values()) == {"F32"}
    assert "the model needs no more" in caplog.text


def test_overrides_win_and_the_budget_counts_them(quantize):
    file = quantize(size="1MB", tensor_types=["attn_q=F16"], token_embedding_type="Q8_0", dry_run=True)
    assert (types(file)["blk.0.attn_q.weight"], types(file)["token_embd.weight"]) == ("F16", "Q8_0")
    assert 990_000 <= file.size <= 1_000_000


def test_fit_leaves_room_for_the_cache_and_says_so(quantize, caplog):
    caplog.set_level(logging.INFO)
    short, long = (quantize(fit="12.9MB", context=tokens, dry_run=True).size for tokens in (512, 1024))
    each_token = 2 * 2 * 128 * 2  # layers, keys and values, their width, F16
    each_token += 512 * 6  # and its column of a batch's mask
    assert short - long == pytest.approx(512 * each_token, abs=0.01 * short)
    assert "524.3 kB of KV cache for 512 tokens" in caplog.text
    with pytest.raises(OptionError, match=r"KV cache for 100000 tokens.*allows 0 bytes"):
        quantize(fit="9.6MB", context=100_000)


@pytest.mark.usefixtures("any_memory")
def test_a_budget_is_measured_in_no_memory_to_the_same_plan(quantize, monkeypatch, tmp_path):
    planned = quantize(bpw=3, dry_run=True)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path))
    assert quantize(bpw=3, dry_run=True, memory=1) == planned


def test_a_budget_with_an_imatrix_rounds_by_it(quantize, imatrix_of, out):
    file = quantize(out, bpw=2.5, imatrix=imatrix_of("llama3"))
    assert (file.effort, file.calibration) == ("fast", "imatrix.gguf")
    assert 2.475 <= inspect_model(out).bpw <= 2.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1GB", "preset": "Q4_0"}, "--type and --size exclude"),
        ({"bpw": 3, "fit": "8GiB"}, "--bpw and --fit exclude"),
        ({"bpw": 3, "pure": True}, "--pure"),
        ({"bpw": float("nan")}, "positive"),
        ({"bpw": 1}, r"takes 1\.\d+ bits"),
        ({"size": "4,5GB"}, "comma"),
        ({"size": "1GB", "calibration": "none"}, "on a text"),
        ({"context": 512}, "--fit"),
    ],
)
def test_options_that_make_no_target_are_refused(quantize, options, message):
    with pytest.raises(OptionError, match=message):
        quantize(**options)


def test_a_saved_recipe_or_the_file_itself_replays_to_the_same_bytes(quantize, tmp_path):
    recipe = tmp_path / "recipe.toml"
    first = quantize(tmp_path / "first.gguf", bpw=3.7, save_recipe=recipe).path
    for source in (recipe, first):
        assert (
            quantize(tmp_path / "again.gguf", recipe=source, force=True).path.read_bytes()
            == first.read_bytes()
        )
        with pytest.raises(OutputError, match="is the input"):
            quantize(source, recipe=source, force=True)
    with pytest.raises(OutputError, match="already exists"):
        quantize(save_recipe=recipe, dry_run=True)
    with pytest.raises(OptionError, match="both"):
        quantize(recipe, save_recipe=recipe, force=True)


@pytest.fixture
def edited(quantize, tmp_path):
    """The plan of a Q4_K_M recipe after a replacement in its text."""
    path = tmp_path / "recipe.toml"
    quantize(preset="Q4_K_M", save_recipe=path, dry_run=True)
    text = path.read_text()

    def plan(old, new, **saving):
        assert old in text
        path.write_text(text.replace(old, new), **saving)
        return quantize(recipe=path, dry_run=True)

    return plan


LINE = '"blk.0.attn_q.weight" = "Q4_K"'


def test_an_edited_recipe_is_read_as_people_save_it(edited):
    clean = edited(LINE, '"blk.0.attn_q.weight" = "Q8_0"')
    assert (types(clean)["blk.0.attn_q.weight"], clean.preset) == ("Q8_0", "Q4_K_M")
    assert edited(LINE, "blk.0.attn_q.weight='q8_0 '", encoding="utf-16", newline="\r\n") == clean
    assert edited('preset = "Q4_K_M"', "", encoding="utf-8-sig").preset == "Q4_K_M"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (LINE, "", r"lacks blk\.0\.attn_q"),
        (
            LINE,
            LINE.replace("_q", "_qq"),
            r"lists blk\.0\.attn_qq.weight, which the model lacks Did you mean",
        ),
        (LINE, LINE.replace("Q4_K", "Q4_K_M"), r"blk\.0\.attn_q.weight: there is no tensor type.*Q4_K"),
        (LINE, LINE.replace('"Q4_K"', "Q4_K"), "not valid TOML.*line"),
        (LINE, f'{LINE}\nblk.0.attn_q.weight = "Q8_0"', "twice"),
        (LINE, f'{LINE}\n"output_norm.weight" = "Q8_0"', "never quantized"),
        ("version = 1", "version = 2", "version 2"),
        ("[tensors]", "[tensor]", "unknown key 'tensor' Did you mean tensors"),
    ],
)
def test_a_faulty_recipe_is_refused_with_the_cause(edited, old, new, message):
    with pytest.raises(GgufsmithError) as refusal:
        edited(old, new)
    assert re.search(message, f"{refusal.value.message} {refusal.value.hint}")


def test_another_models_file_gives_its_types_if_it_has_the_same_matrices(quantize, gguf_of, out):
    untied = quantize_model(gguf_of("llama"), out, preset="Q5_K_M", calibration="none", validate=False)
    assert types(quantize(recipe=out, dry_run=True)) == types(quantize(preset="Q5_K_M", dry_run=True))
    assert quantize(recipe=untied.path, dry_run=True).preset == "Q5_K_M"
    with pytest.raises(InputError, match="which the model lacks"):
        quantize(recipe=gguf_of("mixtral"))
