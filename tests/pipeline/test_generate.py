import json

import pytest
import torch
import transformers
from support.checkpoints import load
from support.running import run
from support.texts import HARD, PROSE
from support.tokenizers import KINDS, save_tokenizer

from ggufsmith import GgufsmithError, InputError, OptionError, edit_model, generate_text, measure_passkey
from ggufsmith.evaluate.passkey import REPLY, hiding
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.continuation import Draft, Ending
from ggufsmith.tokenizer.detokenizer import Detokenizer
from ggufsmith.tokenizer.encoder import Tokenizer

PROMPTS = ["The loop", PROSE[:300], PROSE[:200] + " and then", "x"]


def written(*arguments, **options):
    return generate_text(*arguments, **{"tokens": 12, "ignore_eos": True, "threads": 1} | options).sequences


@pytest.mark.parametrize("name", ["llama3", "qwen35"])
def test_a_greedy_chat_matches_transformers(checkpoint, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name))
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    [found] = written(checkpoint(name), "Why?", system="Be brief.", cache_type="f32")
    with torch.no_grad():
        expected = load(checkpoint(name))(torch.tensor([prompt + list(found.ids)])).logits[
            0, len(prompt) - 1 : -1
        ]
    probs, ids = expected.softmax(1).max(1)
    assert (found.ids, found.prompt_tokens, found.ended_by) == (tuple(ids.tolist()), len(prompt), "length")
    assert found.probs == pytest.approx(probs.tolist(), rel=1e-3)
    assert found.text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["granitemoe", "qwen35moe"])
def test_a_sample_follows_from_the_seed_and_its_prompt_alone(gguf_of, monkeypatch, name):
    together = written(gguf_of(name), PROMPTS, top_p=0.9)
    assert together == tuple(written(gguf_of(name), prompt, top_p=0.9)[0] for prompt in PROMPTS)
    monkeypatch.setattr("ggufsmith.runtime.decoder.MOST_SEQUENCES", 2)
    assert written(gguf_of(name), PROMPTS[::-1], top_p=0.9) == together[::-1]
    assert written(gguf_of(name), PROMPTS[0], top_p=0.9, seed=1)[0].ids != together[0].ids


@pytest.mark.usefixtures("any_memory")
def test_a_model_larger_than_its_memory_gives_the_same(gguf_of):
    assert written(gguf_of("llama"), PROMPTS[:2], memory=1) == written(gguf_of("llama"), PROMPTS[:2])


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind in ("gpt-2", "gemma", "gemma4", "tokenizer.model")]
)
def test_tokens_spell_their_text_even_when_cut_inside_a_character(tmp_path, kind):
    save_tokenizer(tmp_path, kind)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    tokenizer, text = Tokenizer(open_tokenizer(tmp_path)), "".join(HARD)
    pieces = list(map(Detokenizer(tokenizer.vocabulary), tokenizer.encode(text)))
    assert "".join(pieces) == " " * tokenizer.vocabulary.add_space_prefix + text
    assert "" in pieces


def test_a_stop_text_is_cut_and_never_shown(gguf_of):
    tokenizer, shown = Tokenizer(open_tokenizer(gguf_of("llama"))), []
    draft = Draft([1], None, Ending(99, {0}, ["QZ§X"]), Detokenizer(tokenizer.vocabulary), shown.append)
    for token in tokenizer.encode("a QZ b QZ§X c"):
        if not draft.ended_by:
            draft.add(token, 1)
    assert (draft.result().text, draft.ended_by) == ("a QZ b ", "text")
    assert ("".join(shown[:-1]), shown[-1]) == ("a QZ b ", None)
    assert len(shown) > 3


def test_a_stop_token_ends_one_sequence_unless_it_is_ignored(gguf_of):
    whole = written(gguf_of("llama"), PROMPTS[:2])
    stop = whole[0].ids[5]
    options = {"override_kv": f"tokenizer.ggml.eos_token_id={stop}"}
    first, second = written(gguf_of("llama"), PROMPTS[:2], ignore_eos=False, **options)
    assert (first.ids, first.ended_by, second) == (
        whole[0].ids[: whole[0].ids.index(stop)],
        "token",
        whole[1],
    )
    assert written(gguf_of("llama"), PROMPTS[:2], **options) == whole


@pytest.mark.parametrize("name", ["llama", "nemotron_h"])
def test_the_context_shifts_when_it_is_full(gguf_of, name):
    [long], [shifted] = (written(gguf_of(name), "x", tokens=60, context=context) for context in (64, 16))
    fitting = 17 - long.prompt_tokens
    assert (len(shifted.ids), shifted.probs[:fitting]) == (60, long.probs[:fitting])
    assert shifted.probs[fitting] != long.probs[fitting]


def test_a_sequence_that_fails_leaves_the_others_intact(gguf_of):
    prompts, options = [PROSE[:300], "The loop " * 3, "x", ""], {"context": 32, "context_shift": False}
    long, full, fine, empty = written(gguf_of("llama"), prompts, tokens=25, **options)
    assert "tokens, and the context holds 32" in long.error
    assert "the cache is full" in full.error
    assert "is empty" in empty.error
    assert full.ids == written(gguf_of("llama"), prompts[1], tokens=25)[0].ids[: 33 - full.prompt_tokens]
    assert (fine,) == written(gguf_of("llama"), "x", tokens=25)
    with pytest.raises(OptionError, match="prompt 1 has"):
        written(gguf_of("llama"), prompts[0], **options)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_saved_state_spares_the_reading_and_changes_nothing(gguf_of, out, monkeypatch, name):
    prompts = [PROMPTS[1], PROMPTS[1] + "\nmore", PROMPTS[2]]
    expected, read, counts = written(gguf_of(name), prompts), Decoder.prefill, []
    assert written(gguf_of(name), prompts[0], save_state=out) == expected[:1]
    monkeypatch.setattr(Decoder, "prefill", lambda *a: counts.append(len(a[3])) or read(*a))
    assert written(gguf_of(name), prompts, load_state=out) == expected
    assert counts[0] == 0 < counts[1] < 8


def test_a_saved_state_outlives_a_new_key_that_changes_no_result(gguf_of, tmp_path, out):
    newer = edit_model(gguf_of("llama"), tmp_path / "newer.gguf", metadata="llama.some_new_key=int:1").path
    expected = written(gguf_of("llama"), "The loop goes on", save_state=out)
    assert written(newer, "The loop goes on", load_state=out) == expected


def test_a_state_file_for_anything_else_is_refused(gguf_of, checkpoint, out):
    written(gguf_of("llama"), "The loop", save_state=out)
    for model, options, message in [
        ("llama3", {}, "another model"),
        ("llama", {"rope_freq_base": 500}, "another model"),
        ("llama", {"cache_type": "q8_0"}, "another --cache-type"),
        ("llama", {"load_state": checkpoint("llama") / "model.safetensors"}, "is not a state file"),
        ("llama", {"load_state": gguf_of("llama")}, "is not a state file"),
        ("llama", {"save_state": out}, "already exists"),
    ]:
        with pytest.raises(GgufsmithError, match=message):
            written(gguf_of(model), "x", **{"load_state": out} | options)
    out.write_bytes(out.read_bytes()[:-1] + b"\x5a")
    with pytest.raises(InputError, match="is damaged"):
        written(gguf_of("llama"), "x", load_state=out)


@pytest.mark.full
def test_the_command_prints_sequences_in_order_and_fails_if_one_did(gguf_of):
    done = run(
        "generate", gguf_of("llama"), "-p", "a", "-p", PROSE[:900], "-p", "b", "-n", 4, "--context", 64
    )
    assert [line for line in done.stdout.splitlines() if line in ("[1]", "[2]", "[3]")] == [
        "[1]",
        "[2]",
        "[3]",
    ]
    assert (done.returncode, "error: prompt 2 has" in done.stderr) == (1, True)
    [found] = json.loads(run("generate", gguf_of("llama"), "-p", "b", "-n", 4, "--json").stdout)["sequences"]
    assert (found["ids"], len(found["probs"])) == (list(written(gguf_of("llama"), "b", tokens=4)[0].ids), 4)


@pytest.mark.parametrize("chat", [False, True])
def test_a_passkey_prompt_fills_its_length_with_the_key_at_its_depth(gguf_of, chat):
    tokenizer = Tokenizer(open_tokenizer(gguf_of("llama")))
    for depth in (0.1, 0.5, 1):
        ids = hiding(tokenizer, 54321, 3000, depth, chat=chat)
        text = "".join(map(Detokenizer(tokenizer.vocabulary), ids))
        assert 2930 < len(ids) + REPLY <= 3000
        assert text.index("54321") / len(text) == pytest.approx(depth, abs=0.04)


def test_passkey_reports_what_each_model_replied(gguf_of, monkeypatch):
    def reply(decoder, tokenizer, prompt, *_):
        """A reader that sees only the later half, unless it is the reference."""
        seen = prompt if "llama3" in decoder.model.source.label else prompt[len(prompt) // 2 :]
        return "".join(map(Detokenizer(tokenizer.vocabulary), seen))

    monkeypatch.setattr("ggufsmith.evaluate.passkey.reply", reply)
    result = measure_passkey(gguf_of("llama"), reference=gguf_of("llama3"), lengths=[900], depths=[0, 1])
    assert [(t.found, t.reference_found) for t in result.trials] == [(False, True), (True, True)]
    assert (result.found, result.reference_found) == (0.5, 1)


def test_self_extend_keeps_positions_within_reach(gguf_of, monkeypatch):
    step, positions = Decoder.step, []
    monkeypatch.setattr(Decoder, "step", lambda *a: positions.append(a[1].positions[0].copy()) or step(*a))
    result = measure_passkey(gguf_of("llama"), lengths=[800], depths=[0.5], group_size=4, group_width=64)
    used = positions[0][positions[0] >= 0]
    assert (len(used) > 700, result.found) == (True, 0)
    assert used[-1] < len(used) / 4 + 2 * 64
    assert set(used[1:] - used[:-1]) == {0, 1}
    assert used[-1] - used[-64] == 63
