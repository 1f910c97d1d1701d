"""Work grows with the sample, and not with the longest chat or message. It is counted, never timed."""

import pytest
from support.chats import WITH_TOOLS, chat, json_lines, their_score
from support.texts import PROSE

from ggufsmith import measure_perplexity
from ggufsmith.data import replies
from ggufsmith.data.calibration import Calibration, read_calibration
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.passages import first_passages, spread_passages
from ggufsmith.data.questions import ask, read_exchanges
from ggufsmith.data.records import read_records
from ggufsmith.data.sentences import encode_sentence
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer

LONGEST = 131_072  # tokens, so that the context cuts nothing
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}

# As Qwen3's does, it shows reasoning only after the user's last message.
THINKING = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages if m.role == 'user' %}{% set last.user = loop.index %}{% endfor %}"
    "{% set seen = namespace(users=0) %}"
    "{% for m in messages %}{% set seen.users = seen.users + (m.role == 'user') %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and seen.users == last.user %}({{ m.reasoning }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool>{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
)
NUMBERED = "{% for m in messages %}[Round {{ loop.index }}] {{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
PLAIN = "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}\n{% endfor %}"


class CountingTokenizer(Tokenizer):
    """`sizes` has the length of each text that it was given."""

    def __init__(self, metadata):
        super().__init__(metadata)
        self.sizes = []

    def encode(self, text, **options):
        self.sizes.append(len(text))
        return super().encode(text, **options)


@pytest.fixture
def encoder_with(gguf_of):
    def build(template=WITH_TOOLS):
        metadata = open_tokenizer(gguf_of("llama"))
        metadata.put("tokenizer.chat_template", template)
        return TextEncoder(CountingTokenizer(metadata), None)

    return build


def exchanges(count):
    return [chat(f"Question {number}?", PROSE[90 * number :][:90].strip()) for number in range(count)]


def joined(chats):
    return [message for messages in chats for message in messages]


def agent(steps):
    """One question, and then calls and their results."""
    messages = chat("Go on.")
    for step in range(steps):
        messages.append(
            {"role": "assistant", "content": "", "reasoning": f"Step {step}", "tool_calls": [CALL]}
        )
        messages.append({"role": "tool", "content": str(step)})
    return messages


def characters_tokenized(encoder, path, chunks):
    encoder.tokenizer.sizes.clear()
    spread_passages(encoder, [path], 512, chunks, LONGEST, 0, Calibration())
    return sum(encoder.tokenizer.sizes)


def test_a_chunk_of_one_long_chat_costs_about_what_separate_chats_do(encoder_with, tmp_path):
    def cost(chats):
        return characters_tokenized(encoder_with(), json_lines(tmp_path / "c.jsonl", chats), 1)

    of_60 = cost([joined(exchanges(60))])
    assert of_60 < 8 * cost(exchanges(60))  # an excerpt has a reply's neighbours too
    assert cost([joined(exchanges(300))]) == of_60


@pytest.mark.parametrize(
    ("template", "make"),
    [(WITH_TOOLS, lambda count: joined(exchanges(count))), (THINKING, agent)],
    ids=["exchanges", "calls"],
)
def test_all_of_a_chat_costs_in_proportion_to_its_length(encoder_with, tmp_path, template, make):
    short, long = (
        characters_tokenized(encoder_with(template), json_lines(tmp_path / "c.jsonl", [make(count)]), None)
        for count in (15, 60)
    )
    assert long < 5 * short


def test_the_questions_of_a_chat_have_their_whole_prompts_for_linear_tokenizing(encoder_with, tmp_path):
    costs = []
    for count in (30, 120):
        encoder = encoder_with()
        asked = read_exchanges(
            encoder, json_lines(tmp_path / "c.jsonl", [joined(exchanges(count))]), has_reference=False
        )
        questions = ask(encoder, asked)
        costs.append(sum(encoder.tokenizer.sizes))
    assert costs[1] < 6 * costs[0]  # and not 16 times
    for exchange, question in list(zip(asked, questions, strict=True))[::7]:
        before = exchange.up_to(len(exchange.messages) - 1)
        assert question.prompt == encoder.chat(before, prompt_reply=True)


def test_a_part_of_a_chat_is_counted_in_replies(encoder_with, tmp_path):
    path = json_lines(tmp_path / "c.jsonl", [joined(exchanges(100))])
    [passage], sample = spread_passages(encoder_with(), [path], 512, 1, LONGEST, 0, Calibration())
    assert passage.scored[-2].stop < 512 <= len(passage.tokens)
    assert str(sample) == f"{len(passage.scored)} of 100 replies"


def test_a_long_chat_is_scored_as_in_transformers(checkpoint, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, *chat(*["Again?", "Again?", "Again?", "No."] * 4)]
    path = json_lines(tmp_path / "c.jsonl", [messages])
    found = measure_perplexity(checkpoint("llama"), path, cache_type="f32")
    assert (found.tokens, found.ppl) == pytest.approx(their_score(checkpoint("llama"), [messages]), 1e-4)


@pytest.mark.parametrize("template", [WITH_TOOLS, THINKING, NUMBERED, PLAIN], ids=range(4))
def test_excerpts_place_each_reply_where_the_whole_chat_does(encoder_with, tmp_path, template):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Hello."},
        *chat("Yes?", "Yes.", "ASSISTANT: Yes.\n", "Yes.", "And?", "\n\nA zoo"),
        *agent(2),
        {"role": "assistant", "content": "Done."},
        *chat("Yes?", "Yes.", "Yes?", ""),
        *agent(3),
    ]
    encoder = encoder_with(template)
    [whole] = read_records(json_lines(tmp_path / "c.jsonl", [messages]))
    ids = encoder.chat(whole)
    expected = {index: replies.find_reply(encoder, whole, index, ids) for index in whole.replies}
    assert dict(replies.find_replies(encoder, whole, ids)) == {k: v for k, v in expected.items() if v}


def test_each_call_after_the_last_question_is_scored_once(encoder_with, tmp_path):
    path = json_lines(tmp_path / "c.jsonl", [agent(3)])
    [passage] = first_passages(encoder_with(THINKING), path, 512, None, LONGEST)
    assert len({reply.stop for reply in passage.scored}) == 3


def huge(characters):
    return (PROSE[:50_000] * (characters // 50_000 + 1))[:characters]


def test_calibration_tokenizes_only_a_sample_of_a_huge_message(encoder_with, tmp_path):
    encoder = encoder_with()
    path = json_lines(tmp_path / "c.jsonl", [chat(huge(4_300_000), "Long.")])
    found = read_calibration(encoder, [path], 512, 1, 0)
    assert max(encoder.tokenizer.sizes) < 100_000
    assert sum(encoder.tokenizer.sizes) < 1_200_000
    assert found.coverage.estimated


def test_a_long_chat_in_pieces_has_the_tokens_of_the_whole(encoder_with, tmp_path):
    encoder = encoder_with()
    path = json_lines(tmp_path / "c.jsonl", [chat(huge(140_000), "Long."), chat("Hi", "Short.")])
    text = f"<|turn|>user\n{huge(140_000)}<|end|>\n<|turn|>assistant\nLong.<|end|>\n"
    ids = encoder.tokenizer.encode(text, parse_control=True)
    found = read_calibration(encoder, [path], len(ids), None, 0)
    assert found.chunks == [ids]
    assert len(found.replies) == 1


def test_validation_tokenizes_only_the_beginning_of_a_huge_message(encoder_with, tmp_path):
    encoder = encoder_with()
    path = json_lines(tmp_path / "c.jsonl", [chat("Go", huge(2_000_000))])
    [passage] = first_passages(encoder, path, 512, 1, 1024)
    assert sum(encoder.tokenizer.sizes) < 200_000
    start = f"<|turn|>user\nGo<|end|>\n<|turn|>assistant\n{huge(9000)}"
    assert passage.tokens.tolist() == encoder.tokenizer.encode(start, parse_control=True)[:1024]


def test_an_embedder_tokenizes_only_the_beginning_of_a_huge_line(gguf_of):
    tokenizer = CountingTokenizer(open_tokenizer(gguf_of("bert")))
    ids = encode_sentence(tokenizer, huge(2_000_000), 64)
    assert sum(tokenizer.sizes) < 200_000
    assert ids.tolist() == encode_sentence(tokenizer, huge(2000), 64).tolist()
