import pytest
from support.ggufs import hollow

from ggufsmith import OptionError, quantize_model


@pytest.fixture
def plan(tmp_path):
    def make(shape=None, **options):
        report = quantize_model(hollow(tmp_path / "m.gguf", **shape or {}), dry_run=True, **options)
        return {tensor.name.removesuffix(".weight"): tensor for tensor in report.tensors}

    return make


def test_an_explicit_rule_wins_over_all_else(plan):
    rules = [r"blk\.0\.attn_v=q5_1", "attn_v=Q8_0", "^output=F16"]
    found = plan(tensor_types=rules, pure=True, output_tensor_type="Q6_K", leave_output_tensor=True)
    names = "blk.0.attn_v", "blk.1.attn_v", "output", "output_norm", "blk.0.ffn_down"
    assert [found[name].type for name in names] == ["Q5_1", "Q8_0", "F16", "F32", "Q4_K"]
    assert found["blk.1.attn_v"].reason == "--tensor-type attn_v=Q8_0"


def test_an_override_that_would_do_nothing_is_refused(plan):
    with pytest.raises(OptionError, match="atn_v=Q8_0 matches no tensor"):
        plan(tensor_types=["atn_v=Q8_0"])
    with pytest.raises(OptionError, match="has none"):
        plan({"tied": True}, leave_output_tensor=True)


def test_a_substitute_is_explained_or_refused(plan):
    shape = {"hidden": 288, "ffn": 200}
    found = plan(shape)
    assert (found["blk.5.attn_q"].type, found["blk.5.ffn_down"].type) == ("Q5_0", "F16")
    assert "Q4_K cannot hold 288 columns" in found["blk.5.attn_q"].reason
    with pytest.raises(OptionError, match="do not fit"):
        plan(shape, strict=True)


@pytest.mark.parametrize("spelling", ["q4_k_m", "Q4_K", " Q4-K-M "])
def test_preset_spellings(plan, spelling):
    assert plan(preset=spelling) == plan(preset="Q4_K_M")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"preset": "Q4_KM"}, "Q4_K_M"),
        ({"tensor_types": ["attn_v=Q80"]}, "Q8_0"),
        ({"tensor_types": ["attn_v"]}, "REGEX=TYPE"),
        ({"tensor_types": ["(=Q8_0"]}, "REGEX=TYPE"),
        ({"preset": "IQ2_M", "calibration": "none"}, "--imatrix"),
    ],
)
def test_a_mistake_gets_a_hint(plan, options, hint):
    with pytest.raises(OptionError) as refusal:
        plan(**options)
    assert hint in refusal.value.hint
