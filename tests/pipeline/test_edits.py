"""Changes to metadata, judged by the gguf package and by llama.cpp."""

import gguf
import pytest
from gguf import GGUFValueType as Kind

import ggufsmith
from ggufsmith import GgufsmithError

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
        ("tokenizer.chat_template={% if %}", "not valid Jinja at line 1"),
        ("tokenizer.chat_template=chat.jinja", "does not print the user's message"),
        ("general.licence=mit", "has no key general.licence"),
        ("general.author=\udce9", "not UTF-8"),
    ],
)
def test_a_change_that_llama_cpp_would_misread_is_refused(gguf_of, out, rule, message):
    with pytest.raises(GgufsmithError, match=message):
        ggufsmith.convert_model(gguf_of("llama"), out, metadata=[rule])
    assert not list(out.parent.iterdir())
