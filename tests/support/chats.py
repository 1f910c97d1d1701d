"""Chats, their files, and what transformers makes of them."""

import json
import math

import torch
import transformers

from support.checkpoints import load

# It prints tools, calls and results, and marks the replies for transformers.
WITH_TOOLS = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool>{{ call.function | tojson }}{% endfor %}"
    "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]


def json_lines(path, records):
    """A list stands for a record with those messages."""
    records = ({"messages": record} if isinstance(record, list) else record for record in records)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def their_score(folder, chats, **variables):
    """The number of tokens in the replies, and their perplexity."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = load(folder)
    losses = []
    for messages in chats:
        found = tokenizer.apply_chat_template(
            messages,
            chat_template=WITH_TOOLS,
            return_assistant_tokens_mask=True,
            return_tensors="pt",
            **variables,
        )
        ids = found["input_ids"][0]
        mask = found["assistant_masks"][0].bool()
        logits = model(ids[None]).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[mask[1:]].tolist()
    return len(losses), math.exp(sum(losses) / len(losses))
