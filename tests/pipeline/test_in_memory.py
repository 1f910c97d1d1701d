"""The API takes models, data and its own results in place of paths."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from support import adapters
from support.chats import chat, json_lines
from support.checkpoints import load
from support.texts import PROSE

import ggufsmith
from ggufsmith.base.machine import cache_folder
from ggufsmith.formats.gguf_reader import read_gguf

PLAIN = {"preset": "Q8_0", "calibration": "none", "validate": False}
CHATS = [chat(PROSE[at : at + 300], PROSE[at + 300 : at + 400]) for at in range(0, 4000, 400)]
TEXTS = [PROSE[at : at + 900] for at in range(0, 4500, 900)]


@pytest.fixture
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))


def weights(path):
    return {name: tensor.read_all().tobytes() for name, tensor in read_gguf(path).tensors.items()}


def assert_is_the_model(file, model, tokenizer):
    """The file's perplexity is that of the model in memory, by transformers."""
    found = ggufsmith.measure_perplexity(file, CHATS[:1], cache_type="f32")
    prompt = tokenizer.apply_chat_template(CHATS[0][:1], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(tokenizer.apply_chat_template(CHATS[0])["input_ids"][: len(prompt) + found.tokens])
    with torch.no_grad():
        logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
    loss = torch.nn.functional.cross_entropy(logits, ids[len(prompt) :])
    assert found.ppl == pytest.approx(loss.exp().item(), rel=1e-4)


def test_a_model_in_memory_is_converted_as_it_is_there(checkpoint, tokenizer, tmp_path):
    model = load(checkpoint("llama"))
    model.lm_head.weight.data *= 3
    file = ggufsmith.convert_model(model, tmp_path, tokenizer=tokenizer, type="f32")
    assert file.path.name == f"{checkpoint('llama').name}-F32.gguf"
    assert_is_the_model(file, model, tokenizer)
    assert not [*cache_folder("in-memory").iterdir()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"modules_to_save": ["lm_head"], "target_modules": ["q_proj"]}, marks=pytest.mark.full),
        pytest.param({"use_dora": True}, marks=pytest.mark.full),
        pytest.param({"init_lora_weights": "pissa"}, marks=pytest.mark.full),
        pytest.param({"target_modules": ["embed_tokens", "v_proj"]}, marks=pytest.mark.full),
        pytest.param({"trainable_token_indices": [*range(300)]}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_peft_model_is_merged_with_its_base_in_memory_and_stays_unchanged(
    checkpoint, tokenizer, tmp_path, out, options
):
    base = load(checkpoint("llama"))
    base.model.norm.weight.data *= 2  # so that it is not the base on disk
    model = adapters.train(None, tmp_path / "adapter", base, **options)
    before = copy.deepcopy(model.state_dict())
    assert_is_the_model(
        ggufsmith.convert_model(model, out, tokenizer=tokenizer, type="f32"), model, tokenizer
    )
    assert before.keys() == model.state_dict().keys()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.full
@pytest.mark.parametrize(
    "form", ["loaded by transformers", "second adapter", "inner model", "merged", "emptied"]
)
def test_other_ways_to_hold_an_adapter(checkpoint, tokenizer, tmp_path, out, form):
    model = adapters.train(checkpoint("llama"), tmp_path / "adapter")
    if form == "loaded by transformers":
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    elif form == "second adapter":
        model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.set_adapter("other")
    elif form == "emptied":
        model.merge_and_unload()
    else:
        model = model.get_base_model() if form == "inner model" else model.merge_and_unload()
    assert_is_the_model(
        ggufsmith.convert_model(model, out, tokenizer=tokenizer, type="f32"), model, tokenizer
    )


def test_a_peft_model_whose_parts_would_not_add_up_is_refused(checkpoint, tokenizer, tmp_path, out):
    model = adapters.train(checkpoint("llama"), tmp_path / "adapter")
    with model.disable_adapter(), pytest.raises(ggufsmith.OptionError, match="disabled"):
        ggufsmith.convert_model(model, out, tokenizer=tokenizer)
    with pytest.raises(ggufsmith.OptionError, match="needs its tokenizer"):
        ggufsmith.convert_model(model, out)
    model.merge_adapter()
    with pytest.raises(ggufsmith.OptionError, match="merge_and_unload"):
        ggufsmith.convert_model(model, out, tokenizer=tokenizer)
    assert not out.exists()


@pytest.mark.parametrize(
    "form",
    [
        "list",
        pytest.param("Dataset", marks=pytest.mark.full),
        pytest.param("DataFrame", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize(
    "records",
    [[{"messages": each} for each in CHATS], [{"text": each} for each in TEXTS]],
    ids=["chats", "texts"],
)
def test_data_in_memory_is_read_as_its_file_is(gguf_of, tmp_path, records, form):
    expected = ggufsmith.measure_perplexity(gguf_of("llama"), json_lines(tmp_path / "d.jsonl", records))
    data = [value for record in records for value in record.values()]
    if form != "list":
        import datasets

        unwanted = datasets.Dataset.from_list([records[-1], *records])
        data = unwanted.select([*range(1, len(records)), 0])
        data = data.to_pandas() if form == "DataFrame" else data
    assert ggufsmith.measure_perplexity(gguf_of("llama"), data) == expected


def test_a_list_of_strings_is_texts_unless_all_are_like_paths(gguf_of, out):
    assert ggufsmith.compute_imatrix(gguf_of("llama"), out, texts=TEXTS, chunks=1).coverage.available > 1
    with pytest.raises(ggufsmith.InputError, match=r"my notes\.txt"):
        ggufsmith.compute_imatrix(gguf_of("llama"), out, texts=["my notes.txt", "data/"], force=True)


def test_chats_serve_as_prompts(gguf_of):
    [by_chat] = ggufsmith.generate_text(gguf_of("llama"), [chat("Hello?")], tokens=3).sequences
    assert by_chat == ggufsmith.generate_text(gguf_of("llama"), "Hello?", chat=True, tokens=3).sequences[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": CHATS}, "Choose one split"),
        ([], "is empty"),
        (iter(CHATS), "cannot be a list_iterator"),
        ([{"messages": CHATS[0], "image": object()}], "neither text nor JSON"),
        ([CHATS[0], 7], "^file in memory.json, record 2, holds 7"),
    ],
)
def test_other_data_is_refused(gguf_of, data, message):
    with pytest.raises(ggufsmith.GgufsmithError, match=message):
        ggufsmith.evaluate_replies(gguf_of("llama"), data)


def test_results_serve_as_models_and_as_an_imatrix(gguf_of, tmp_path):
    model = gguf_of("llama")
    imatrix = ggufsmith.compute_imatrix(model, tmp_path / "i.gguf", chunks=1)
    file = ggufsmith.quantize_model(model, tmp_path, preset="Q4_0", imatrix=imatrix, validate=False)
    assert ggufsmith.inspect_model(file).preset == "Q4_0"
    assert weights(ggufsmith.edit_model(file, tmp_path / "named.gguf", name="Named").path) == weights(
        file.path
    )
    with pytest.raises(ggufsmith.OptionError, match="only planned"):
        ggufsmith.verify_model(ggufsmith.quantize_model(model, tmp_path, dry_run=True, **PLAIN))


@pytest.mark.full
def test_several_presets_of_a_model_in_memory_make_a_batch_that_serves_as_models(
    checkpoint, tokenizer, tmp_path
):
    model = load(checkpoint("llama"))
    options = {"tokenizer": tokenizer, "calibration": CHATS, "effort": "fast", "validate": False}
    batch = ggufsmith.quantize_model(model, tmp_path, preset=["Q8_0", "Q4_0"], **options)
    compared = ggufsmith.compare_models(
        batch, model, tokenizer=tokenizer, output=tmp_path / "p.png", chunks=1
    )
    eight, four = (each.validation.kld for each in compared.models)
    assert 0 < eight < four


def test_a_killed_calls_copy_is_removed_by_the_next(gguf_of):
    left = cache_folder("in-memory") / "killed"
    (left / "copies").mkdir(parents=True)
    (left / "copies/model.safetensors").touch()
    (left / ".lock").touch()
    ggufsmith.manage_cache("prune")
    assert not left.exists()


def test_a_result_has_a_short_repr_and_a_table_that_keeps_text_as_text(gguf_of, out):
    file = ggufsmith.quantize_model(gguf_of("llama"), out, **PLAIN)
    assert repr(file) == f"ModelFile(path={str(out)!r}, preset='Q8_0', size={file.size})"
    replies = ggufsmith.evaluate_replies(file, [chat("<script>1</script>", "<b>no</b>")], tokens=2)
    assert replies.changed[0].place == "file in memory.json, record 1"
    for result in (
        file,
        replies,
        ggufsmith.inspect_model(file),
        ggufsmith.verify_model(file),
        ggufsmith.list_supported(),
    ):
        assert len(repr(result)) < 120 + len(str(out))
        assert "<table" in result._repr_html_()
    assert "&lt;b&gt;no" in replies._repr_html_()
    assert "<script>" not in replies._repr_html_()


def test_an_exceptions_text_includes_its_hint():
    with pytest.raises(ggufsmith.OptionError) as refused:
        ggufsmith.list_supported("preset")
    error = pickle.loads(pickle.dumps(refused.value))
    assert (
        str(error)
        == f"{error.message}\nHint: {error.hint}"
        == "kind cannot be 'preset'\nHint: Did you mean presets?"
    )


def test_a_trainers_checkpoint_is_not_named_after_the_temporary_folder(checkpoint, tokenizer, out):
    model = load(checkpoint("llama"))
    model.name_or_path = "out/checkpoint-26"
    file = ggufsmith.convert_model(model, out, tokenizer=tokenizer)
    assert ggufsmith.inspect_model(file).metadata["general.name"] == "llama-finetune"


def test_a_slice_of_a_dataset_is_its_records(gguf_of):
    columns = {"messages": CHATS[:3], "id": [1, 2, 3]}
    assert ggufsmith.evaluate_replies(gguf_of("llama"), columns, tokens=1).replies == 3


@pytest.mark.parametrize(
    ("keyword", "hint"), [("type", "keyword is preset"), ("chunk", "Did you mean chunks")]
)
def test_a_wrong_keyword_gets_a_suggestion(keyword, hint):
    with pytest.raises(TypeError, match=hint):
        ggufsmith.quantize_model("model", **{keyword: 1})
