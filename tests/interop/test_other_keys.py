"""Whatever key a GGUF has outside its architecture's prefix, we obey it as the newest llama.cpp does, or
refuse the file."""

import numpy as np
import pytest
from support import adapters
from support.gguf_keys import ChangingFile, keys_read, other_keys
from support.newest import Refused
from support.running import distance, our_logits, sweep
from support.texts import HARD

import ggufsmith
from ggufsmith.arch.registry import is_encoder
from ggufsmith.formats.metadata import Kind, Value
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.running import open_to_run
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer

pytestmark = pytest.mark.full

TEXT = "".join([" Cafe\u0301  and  CAFÉ <dna>ACGT</dna> <mask> x <|end|> a<s>b </s>  c", *HARD, "the tree ."])
TOKENS = [*range(10, 50)]
TEXTS = "", "always", "first", "never", "default", "gpt-2", "Phi-3", "modern-bert", "jina-v2-de", "jina-v3"
VALUES = [
    *(Value(Kind.UINT32, number) for number in (0, 1, 2, 300, 1 << 20)),
    *(Value(Kind.FLOAT32, number) for number in (0.0, 3.0)),
    *(Value(Kind.BOOL, flag) for flag in (False, True)),
    *(Value(Kind.STRING, text) for text in TEXTS),
    Value(Kind.INT32, [300]),
    Value(Kind.UINT32, [300]),
    Value(Kind.BOOL, [True]),
    Value(Kind.STRING, ["blk.0.attn_q.weight"]),
    None,
]
# These say how the file is stored, and the tests of the reader and of shards have them.
STORAGE = "general.alignment", "general.architecture", "split.count", "split.no", "split.tensors.count"


def our_reading(metadata):
    tokenizer = Tokenizer(metadata)
    ids = [*tokenizer.prefix, *tokenizer.encode(TEXT, parse_control=True), *tokenizer.suffix]
    return {"ids": ids, "ending": tokenizer.ending_ids, "suppressed": [*tokenizer.vocabulary.suppressed]}


@pytest.mark.parametrize("name", ["llama", "llama1", "gemma4", "bert", "xlm-roberta"])
def test_each_other_key_of_a_model_is_obeyed_or_refused(newest, gguf_of, out, name):
    """One model has each kind of tokenizer."""
    file = ChangingFile(gguf_of(name), out)
    run = newest.states if is_encoder(file.source) else newest.logits
    usual_results = run(gguf_of(name), TOKENS)
    usual_reading = newest.reading(gguf_of(name), TEXT)

    def complaint(changes):
        try:
            with file.learning_kinds():
                is_same = np.array_equal(run(file.write(changes), TOKENS), usual_results)
            return None if is_same and newest.reading(out, TEXT) == usual_reading else ""
        except Refused as log:
            return str(log)

    read = keys_read([key for key in other_keys() if key not in STORAGE], file.source.metadata, complaint)
    assert {"prism.hadamard.version", "tokenizer.ggml.fim_pad_token_id"} <= read
    faults = []
    for key in sorted(read):
        for value in VALUES:
            if not file.may_have(key, value):
                continue
            try:
                with file.learning_kinds():
                    theirs = newest.reading(file.write({key: value}), TEXT)
                ours = our_reading(file.metadata({key: value}))
                results = usual_results if key.startswith("tokenizer.") else run(out, TOKENS)
                is_moved = not np.array_equal(results, usual_results)
                if is_moved and distance(our_logits(out, [TOKENS])[0], results) > 0.005:
                    faults.append(f"{key} = {value and value.data!r}: other results")
            except (Refused, ggufsmith.GgufsmithError):
                continue
            if wrong := [what for what in ours if ours[what] != theirs[what]]:
                faults.append(f"{key} = {value and value.data!r}: other {' and '.join(wrong)}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("token", ["<|fim_pad|>", "<PAD>", "<|repo_name|>", "<reponame>", "<|file_sep|>"])
def test_fill_in_the_middle_tokens_end_a_text_by_their_spelling(newest, gguf_of, out, token):
    file = ChangingFile(gguf_of("llama"), out)
    tokens = [*file.source.metadata["tokenizer.ggml.tokens"].data[:-1], token]
    changes = {"tokenizer.ggml.tokens": Value(Kind.STRING, tokens)}
    ending = our_reading(file.metadata(changes))["ending"]
    assert len(tokens) - 1 in ending
    assert ending == newest.special_ids(file.write(changes))["ending"]


@pytest.mark.parametrize("mask", ["<mask>", "[MASK]"])
@pytest.mark.parametrize("rule", ["default", "jina-v2-es", "jina-v2-code"])
@pytest.mark.parametrize("name", ["Modern-BERT", "Phi-3 modern-bert"])
def test_a_gemma4_mask_swallows_whitespace_by_the_split_rule_and_name(newest, gguf_of, out, mask, rule, name):
    file = ChangingFile(gguf_of("gemma4"), out)
    tokens = [*file.source.metadata["tokenizer.ggml.tokens"].data]
    tokens[tokens.index("<mask>")] = mask
    tokens[-3:] = "</s>", "<s>", "<|endoftext|>"  # llama.cpp loads no Phi-3 without them
    changes = {
        "tokenizer.ggml.tokens": Value(Kind.STRING, tokens),
        "tokenizer.ggml.pre": Value(Kind.STRING, rule),
        "general.name": Value(Kind.STRING, name),
    }
    text = f"a {mask} b \t{mask} {mask}\n c "
    tokenizer = Tokenizer(file.metadata(changes))
    ours = tokenizer.prefix + tokenizer.encode(text, parse_control=True)
    assert ours == newest.reading(file.write(changes), text)["ids"]


def test_each_key_of_an_adapter_is_obeyed_or_refused(newest, checkpoint, gguf_of, tmp_path, out):
    adapters.train(checkpoint("llama"), tmp_path / "adapter")
    lora = ggufsmith.convert_model(tmp_path / "adapter", tmp_path / "lora.gguf", adapter_only=True).path
    file = ChangingFile(lora, out)
    compared = set()
    for key in [key for key in other_keys() if key.startswith("adapter.")]:
        for value in {value and (value.kind, type(value.data)): value for value in VALUES}.values():
            try:
                source = open_to_run(gguf_of("llama"), {"lora": [file.write({key: value})]})
                expected = newest.logits(gguf_of("llama"), adapters.TOKENS[0].tolist(), out)
            except (Refused, ggufsmith.GgufsmithError):
                continue
            model = Model(source, CpuOps(1, False))
            assert distance(model.head()(sweep(model, adapters.TOKENS)[0]), expected) < 0.005, (key, value)
            compared.add(key)
    assert "adapter.lora.alpha" in compared
