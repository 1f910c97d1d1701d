"""How long a file's greedy chat replies stay identical to the original's, on our runtime."""

import functools

import torch

from ggufsmith.base.machine import Resources
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.backend import open_backend
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.continuation import Draft, Ending
from ggufsmith.runtime.generating.generation import Generator
from ggufsmith.runtime.generating.samplers import Sampler, Sampling
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.sweep import Sweep, even_batches
from ggufsmith.tokenizer.chat import Chat, encode_chat
from ggufsmith.tokenizer.detokenizer import Detokenizer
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


def _backend(threads):
    return open_backend(Resources(threads, "cpu", None))


@functools.cache
def _replies(original, threads):
    """Each prompt's length, and the tokens of prompt and reply."""
    source = open_model(original)
    tokenizer = Tokenizer(source.metadata)
    prompts = [
        tokenizer.with_prefix(encode_chat(tokenizer, Chat.asking(request), prompt_reply=True))
        for request in REQUESTS
    ]

    never = Ending(REPLY, ())
    drafts = [
        Draft(ids, Sampler(Sampling(), 0, ids), never, Detokenizer(tokenizer.vocabulary), lambda _: None)
        for ids in prompts
    ]
    longest = max(map(len, prompts)) + REPLY
    with _backend(threads) as backend:
        model = backend.model(source)
        Generator(Decoder(model), KvCache(model, len(drafts), longest), None).run(drafts)
    padded = [draft.tokens + [0] * (longest - len(draft.tokens)) for draft in drafts]
    return [len(prompt) for prompt in prompts], torch.tensor(padded)


def identical_tokens(path, original, threads):
    """Of a reply's tokens: how many precede the first that the file would change, and how many it changes."""
    lengths, tokens = _replies(original, threads)
    with _backend(threads) as backend:
        model = backend.model(open_model(path))
        head = model.head()
        chosen = torch.cat(
            [head(x).argmax(1) for x in Sweep(model, even_batches(tokens, model.batch_tokens)).finish("")]
        ).view_as(tokens)
    same = chosen[:, :-1] == tokens[:, 1:]
    replies = torch.stack(
        [row[length - 1 :][:REPLY] for row, length in zip(same, lengths, strict=True)]
    ).float()
    return float(replies.cumprod(1).sum(1).mean()), float((1 - replies).sum(1).mean())
