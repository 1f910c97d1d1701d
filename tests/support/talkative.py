"""A tiny model that writes words, and ends its turn after a few."""

import gguf

import ggufsmith
from ggufsmith.formats.gguf_reader import read_gguf
from support.chats import WITH_TOOLS


def talkative(path, folder):
    (template := folder / "chat.jinja").write_text(WITH_TOOLS)
    copy = ggufsmith.edit_model(path, folder / "original.gguf", chat_template=template).path
    tokens = read_gguf(copy).metadata.read("tokenizer.ggml.tokens", list)
    reader = gguf.GGUFReader(copy, "r+")
    [head] = [x.data for x in reader.tensors if x.name == "output.weight"]
    words = [
        at
        for at, token in enumerate(tokens)
        if token[0] == "Ġ" and token[1:].isascii() and token[2:].isalpha()
    ]
    rows = head[words[:8]].copy()
    head[:] = 0
    head[words[:3]], head[words[3:6]] = rows[:3], -rows[:3]
    head[tokens.index("<|end|>")] = 1.3 * rows[6]
    return copy
