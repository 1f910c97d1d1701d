"""Changes to metadata, checked by the gguf package and by llama.cpp."""

import re

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind
from support.ggufs import rewrite, stored

import ggufsmith
from ggufsmith import GgufsmithError, OptionError
from ggufsmith.formats.metadata import Value

TEMPLATE = "{% for m in messages %}\n«{{ m.role }}» {{ m.content }}\n{% endfor %}"


def fields(path):
    return {key: (field.types[-1], field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}


def test_a_value_takes_the_type_of_its_key(checkpoint, out, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-16", newline="\r\n")
    rules = {
        "llama.context_length=64": (Kind.UINT32, 64),
        "llama.rope.freq_base=int:500": (Kind.FLOAT32, 500),
        "tokenizer.ggml.add_bos_token=False": (Kind.BOOL, False),
        "general.sampling.top_k=20": (Kind.INT32, 20),
        "general.url=https://example.org/?a=b": (Kind.STRING, "https://example.org/?a=b"),
        "my.count=int:3": (Kind.UINT32, 3),
        "my.offset=int64:-3": (Kind.INT64, -3),
        "my.byte=uint8:7": (Kind.UINT8, 7),
    }
    ggufsmith.convert_model(
        checkpoint("llama"), out, name="Zoë", metadata=list(rules), chat_template=template
    )
    found = fields(out)
    assert {rule: found[rule.partition("=")[0]] for rule in rules} == rules
    assert (found["general.name"][1], found["tokenizer.chat_template"][1]) == ("Zoë", TEMPLATE)


@pytest.mark.parametrize("edit", [{"name": "my-phi3"}, {"metadata": ["general.name=my-phi3"]}])
def test_a_name_does_not_change_how_llama_cpp_tokenizes(gguf_of, llama, text, out, edit):
    ggufsmith.quantize_model(gguf_of("llama"), out, preset="Q8_0", validate=False, **edit)
    assert fields(out)["general.name"][1] == "my-phi 3"
    assert llama.tokenize(out, text) == llama.tokenize(gguf_of("llama"), text)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("general.architecture=qwen2", "how the model is stored"),
        ("general.alignment=64", "how the model is stored"),
        ("split.count=int:2", "how the model is stored"),
        ("llama.attention.head_count=8", "how the model is stored"),
        ("llama.block_count=1", "how the model is stored"),
        ("general.file_type=2", "records how the file was made"),
        ("llama.context_length=0", "context_length is 0"),
        ("llama.context_length=4k", "is no uint32"),
        ("llama.rope.freq_base=0", "freq_base is 0"),
        ("llama.rope.scaling.type=yran", "yran"),
        ("tokenizer.ggml.eos_token_id=99999", "there are 1024 tokens"),
        ("tokenizer.ggml.pre=lama3", "lama3"),
        ("tokenizer.chat_template={% if %}", "not valid Jinja: at line 1"),
        ("tokenizer.chat_template=chat.jinja", "does not print the user's message"),
        ("general.licence=mit", "has no key general.licence"),
        ("general.author=\udce9", "not UTF-8"),
    ],
)
def test_a_change_that_llama_cpp_would_misread_is_refused(gguf_of, out, rule, message):
    with pytest.raises(GgufsmithError, match=message):
        ggufsmith.convert_model(gguf_of("llama"), out, metadata=[rule])
    assert not list(out.parent.iterdir())


def test_an_edit_changes_only_what_it_names(gguf_of, out):
    ggufsmith.edit_model(gguf_of("llama"), out, name="New", remove=["tokenizer.chat_template"])
    old, new = fields(gguf_of("llama")), fields(out)
    changed = {key for key in old | new if old.get(key) != new.get(key)}
    assert changed == {"general.name", "tokenizer.chat_template", "GGUF.kv_count"}
    assert stored(out) == stored(gguf_of("llama"))


def test_an_edit_in_place_rewrites_only_the_first_shard(gguf_of, llama, text, out):
    first, *rest = ggufsmith.split_model(gguf_of("llama"), out, split_max_tensors=8).files
    first.chmod(0o640)
    before = [path.stat().st_ino for path in rest]
    file = ggufsmith.edit_model(rest[-1], name="A much longer name " * 9, in_place=True)
    assert list(file.files) == sorted(out.parent.iterdir()) == [first, *rest]
    assert ([path.stat().st_ino for path in rest], first.stat().st_mode & 0o777) == (before, 0o640)
    assert fields(first)["general.name"][1].startswith("A much")
    assert np.array_equal(llama.log_probs(first, text)[1], llama.log_probs(gguf_of("llama"), text)[1])


def test_a_faulty_file_can_be_repaired(gguf_of, out):
    def damage(metadata, _):
        metadata["llama.context_length"] = Value(Kind.INT32, 512)
        metadata.put("llama.block_count", 3)
        metadata.put("general.name", "phi3")

    rewrite(gguf_of("llama"), out, damage)
    assert sum(check.status == "failed" for check in ggufsmith.verify_model(out).checks) == 3
    ggufsmith.edit_model(out, name="Plain", in_place=True)
    ggufsmith.edit_model(out, metadata=["llama.context_length=512", "llama.block_count=2"], in_place=True)
    assert ggufsmith.verify_model(out).ok
    assert fields(out)["general.name"][1] == "Plain"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remove": ["llama.rope.freq_base"]}, "would guess"),
        ({"remove": ["tokenizer.ggml.token_type"]}, "would guess"),
        ({"remove": ["general.architecture"]}, "how the model is stored"),
        ({"remove": ["general.nme"]}, "no key general.nme"),
        ({"name": "a", "metadata": ["general.name=b"]}, "given twice"),
        ({"name": "a", "in_place": True}, "either"),
        ({}, "nothing to change"),
    ],
)
def test_a_doubtful_edit_is_refused(gguf_of, out, options, message):
    with pytest.raises(OptionError, match=message):
        ggufsmith.edit_model(gguf_of("llama"), out, **options)


def test_the_card_and_the_sampling_settings_are_carried_over(editable, out):
    folder = editable()
    card = "---\nlicense: other\nlicense_name: 2.0\nbase_model:\n- org/one\n- /home/me/two\n---\n# Title\n"
    (folder / "README.md").write_text(card, encoding="utf-8-sig", newline="\r\n")
    (folder / "generation_config.json").write_text('{"temperature": 1, "top_k": 20, "top_p": "high"}')
    found = fields(ggufsmith.convert_model(folder, out).path)
    assert {key: value for key, value in found.items() if re.search(r"\.(license|base_m|sampling)", key)} == {
        "general.license": (Kind.STRING, "other"),
        "general.license.name": (Kind.STRING, "2.0"),
        "general.base_model.count": (Kind.UINT32, 1),
        "general.base_model.0.name": (Kind.STRING, "one"),
        "general.base_model.0.organization": (Kind.STRING, "org"),
        "general.base_model.0.repo_url": (Kind.STRING, "https://huggingface.co/org/one"),
        "general.sampling.temp": (Kind.FLOAT32, 1),
        "general.sampling.top_k": (Kind.INT32, 20),
    }


def test_a_broken_card_does_not_stop_a_conversion(editable, out, caplog):
    (folder := editable()).joinpath("README.md").write_text("---\nlicense: [mit\n---\n")
    assert "general.license" not in fields(ggufsmith.convert_model(folder, out).path)
    assert "no licence or base model is taken" in caplog.text
