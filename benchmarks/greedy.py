"""How long a file's greedy chat replies stay identical to the original's, on our runtime."""

import functools

import numpy as np
import torch

from ggufsmith.pipeline.opening import open_model
from ggufsmith.pipeline.options import Resources
from ggufsmith.pipeline.session import open_session
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.writers import Writer, write
from ggufsmith.runtime.sweep import sweep
from ggufsmith.tokenizer.chat import encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer

REPLY = 64  # tokens
# Model-written.
REQUESTS = [
    form.format(topic)
    for form in (
        "Explain {} to a child.",
        "Give three facts about {}.",
        "Write a short poem about {}.",
        "What do people get wrong about {}?",
    )
    for topic in (
        "volcanoes",
        "compound interest",
        "the printing press",
        "sleep",
        "chess",
        "honey bees",
        "encryption",
        "the tides",
    )
]


def _session(threads):
    return open_session(Resources.of(threads, "cpu", None))


@functools.cache
def _replies(original, threads):
    """Each prompt's length, and the tokens of prompt and reply."""
    source = open_model(original)
    tokenizer = Tokenizer(source.metadata)
    prompts = [
        tokenizer.with_prefix(
            encode_chat(tokenizer, [{"role": "user", "content": request}], prompt_reply=True)
        )
        for request in REQUESTS
    ]
    writers = [Writer(lambda prompt=prompt: prompt, (), np.random.default_rng(0)) for prompt in prompts]
    with _session(threads) as session:
        write(Decoder(session.model(source)), writers, max(map(len, prompts)) + REPLY, 1e-6, lambda _: None)
    return [len(prompt) for prompt in prompts], torch.tensor([writer.tokens for writer in writers])


def identical_tokens(path, original, threads):
    """Of a reply's tokens: how many precede the first that the file would change, and how many it changes."""
    lengths, tokens = _replies(original, threads)
    with _session(threads) as session:
        model = session.model(open_model(path))
        head = model.head()
        chosen = torch.cat([head(x).argmax(1) for x in sweep(model, tokens, session.memory, "")]).view_as(
            tokens
        )
    same = chosen[:, :-1] == tokens[:, 1:]
    replies = torch.stack(
        [row[length - 1 :][:REPLY] for row, length in zip(same, lengths, strict=True)]
    ).float()
    return float(replies.cumprod(1).sum(1).mean()), float((1 - replies).sum(1).mean())
