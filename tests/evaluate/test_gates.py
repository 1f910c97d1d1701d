"""What validation evaluates, and what it says of a file that has lost its model."""

import pytest
import transformers
from click.testing import CliRunner
from support import adapters
from support.chats import chat, json_lines
from support.checkpoints import edit_json, random_model
from support.texts import PROSE

import ggufsmith
from ggufsmith.cli.commands import commands
from ggufsmith.evaluate.gate import lost_model
from ggufsmith.evaluate.score import Metrics, Ordering, Similarity

PLAIN = {"preset": "Q8_0", "calibration": "none"}


@pytest.fixture
def chats(tmp_path):
    questions = [" ".join(PROSE[at : at + 200].split()) for at in range(0, 30_000, 200)]
    return json_lines(tmp_path / "chats.jsonl", [chat(question, "no") for question in questions])


@pytest.fixture
def short_replies(monkeypatch):
    monkeypatch.setattr("ggufsmith.evaluate.replies._LEAST_LIMIT", 4)


@pytest.mark.usefixtures("short_replies")
@pytest.mark.parametrize("gate", [{"min_expected": 1}, {"max_kld": 1}])
def test_a_gate_evaluates_all_that_it_was_given(gguf_of, chats, out, gate):
    file = ggufsmith.quantize_model(gguf_of("llama"), out, text=chats, **PLAIN, **gate)
    assert file.replies.replies == 150
    assert file.sample is None
    assert file.replies.expected == ggufsmith.evaluate_replies(out, chats).expected


@pytest.mark.usefixtures("short_replies")
@pytest.mark.parametrize("options", [[], ["--min-expected", "0", "--validation-chunks", "1"]])
@pytest.mark.full
def test_a_figure_from_a_sample_says_so(gguf_of, chats, out, options):
    words = ["quantize", gguf_of("llama"), "-t", "Q8_0", "--text", chats, "-o", out, *options]
    lines = CliRunner().invoke(commands, [*map(str, words)]).stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines}
    assert rows["sample"][:4] == [rows["replies"][2], "of", "150", "chats;"]


def test_a_file_that_has_lost_its_model_ends_with_a_warning(editable, gguf_of, out, caplog):
    folder = editable()
    config = transformers.AutoConfig.from_pretrained(folder, initializer_range=0.6)
    random_model(config).save_pretrained(folder)
    words = ["quantize", str(folder), "--chunks", "1", "-o", str(out)]
    result = CliRunner().invoke(commands, words)
    assert result.exit_code == 0
    assert "no longer behaves as its model: its KL divergence is" in result.stdout.splitlines()[-1]
    assert caplog.records[-1].levelname == "WARNING"
    assert ggufsmith.quantize_model(gguf_of("llama"), out, chunks=1, force=True).warning is None


@pytest.mark.parametrize(("figure", "is_lost"), [(0.5, True), (float("nan"), True), (0.95, False)])
def test_an_embedder_or_a_reranker_can_be_lost_too(figure, is_lost):
    similarity = Similarity(figure, figure, 0, 10, "int8", "cpu")
    ordering = Ordering(figure, figure, 0.1, 2, 5, "int8", "cpu")
    assert bool(lost_model(Metrics(similarity=similarity))) == is_lost
    assert bool(lost_model(Metrics(ordering=ordering))) == is_lost


def test_an_adapter_whose_base_has_moved_can_be_the_reference(checkpoint, chats, tmp_path, out):
    adapter = tmp_path / "adapter"
    adapters.train(checkpoint("llama"), adapter)
    ggufsmith.convert_model(adapter, out, type="f32")
    edit_json(adapter / "adapter_config.json", lambda c: c.update(base_model_name_or_path="/moved/away"))
    options = {"reference": adapter, "tokens": 2}
    with pytest.raises(ggufsmith.InputError) as refused:
        ggufsmith.evaluate_replies(out, chats, **options)
    assert "--base" in refused.value.hint
    assert ggufsmith.evaluate_replies(out, chats, base=checkpoint("llama"), **options).identical == 150
