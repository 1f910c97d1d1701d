"""llama.cpp's side of commands.py, for the commands that run a model.

Each function drives the llama.cpp that llama-cpp-python has compiled for this machine, as llama.cpp's own
programs drive it. The file is also a program, which needs no ggufsmith and prints the result as JSON:

python commands_peer.py FUNCTION KEYWORDS_AS_JSON
"""

import ctypes
import json
import os
import sys
from contextlib import closing
from pathlib import Path

import llama_cpp as llama
import numpy as np

BATCH = 512  # tokens
MOST_SEQUENCES = 16
# Texts that share an encoder's batch attend across all of it under a mask, so small batches are the fastest.
POOLED_BATCH = 160  # tokens

_silence = llama.llama_log_callback(lambda level, text, data: None)
llama.llama_log_set(_silence, None)
llama.llama_backend_init()


class Model:
    """A loaded model and, once `start` is called, its context."""

    def __init__(self, path, vocab_only=False):
        settings = llama.llama_model_default_params()
        settings.vocab_only = vocab_only
        self.model = llama.llama_model_load_from_file(os.fsencode(path), settings)
        if not self.model:
            sys.exit(f"llama.cpp cannot load {path}")
        self.vocab = llama.llama_model_get_vocab(self.model)
        self.batch = llama.llama_batch_init(BATCH, 0, 1)
        self.context = None

    def start(self, threads, sequences, length, embeddings=False):
        """Makes a context for so many sequences of that length."""
        options = llama.llama_context_default_params()
        options.n_threads = threads
        options.n_threads_batch = threads
        options.n_seq_max = sequences
        options.n_ctx = sequences * length
        options.n_batch = BATCH
        options.n_ubatch = BATCH
        options.embeddings = embeddings
        options.kv_unified = embeddings
        self.context = llama.llama_init_from_model(self.model, options)

    def close(self):
        if self.context:
            llama.llama_free(self.context)
        llama.llama_batch_free(self.batch)
        llama.llama_model_free(self.model)

    def tokenize(self, text, add_special=True):
        data = text.encode()
        ids = (llama.llama_token * (len(data) + 2))()
        count = llama.llama_tokenize(self.vocab, data, len(data), ids, len(ids), add_special, True)
        return ids[:count]

    def detokenize(self, ids):
        text = ctypes.create_string_buffer(64 * len(ids) + 1)
        tokens = (llama.llama_token * len(ids))(*ids)
        size = llama.llama_detokenize(self.vocab, tokens, len(ids), text, len(text), False, False)
        return text.raw[:size].decode(errors="replace")

    def chat_prompt(self, messages):
        """The tokens that ask for a reply to the messages, by llama.cpp's built-in form of the template."""
        turns = [llama.llama_chat_message(m["role"].encode(), m["content"].encode()) for m in messages]
        array = (llama.llama_chat_message * len(turns))(*turns)
        template = llama.llama_model_chat_template(self.model, None)
        text = ctypes.create_string_buffer(sum(len(turn.content) + 64 for turn in turns) + 64)
        size = llama.llama_chat_apply_template(template, array, len(turns), True, text, len(text))
        return self.tokenize(text.raw[:size].decode())

    def decode(self, entries):
        """Runs one batch. An entry is a token, its position, its sequence, and whether it has an output."""
        self.batch.n_tokens = len(entries)
        tokens, positions, sequences, outputs = zip(*entries, strict=True)
        np.ctypeslib.as_array(self.batch.token, (len(entries),))[:] = tokens
        np.ctypeslib.as_array(self.batch.pos, (len(entries),))[:] = positions
        np.ctypeslib.as_array(self.batch.logits, (len(entries),))[:] = outputs
        np.ctypeslib.as_array(self.batch.n_seq_id, (len(entries),))[:] = 1
        sequence_ids = self.batch.seq_id
        for index, sequence in enumerate(sequences):
            sequence_ids[index][0] = sequence
        if llama.llama_decode(self.context, self.batch):
            sys.exit("llama.cpp cannot decode")

    def top_token(self, index):
        """The likeliest token after that entry of the last batch."""
        logits = llama.llama_get_logits_ith(self.context, index)
        return int(np.ctypeslib.as_array(logits, (llama.llama_vocab_n_tokens(self.vocab),)).argmax())

    def extend(self, pending, starts):
        """Adds each sequence's `pending` tokens from its start on, and gives each one's next token."""
        entries = [
            (token, starts[sequence] + offset, sequence, offset == len(ids) - 1)
            for sequence, ids in pending.items()
            for offset, token in enumerate(ids)
        ]
        next_tokens = {}
        for first in range(0, len(entries), BATCH):
            batch = entries[first : first + BATCH]
            self.decode(batch)
            for index, (_, _, sequence, has_output) in enumerate(batch):
                if has_output:
                    next_tokens[sequence] = self.top_token(index)
        return next_tokens

    def complete(self, prompts, cached, most, ignore_eos=False):
        """The greedy completions of the prompts, which run together, as in llama-server's slots.

        `cached` has each slot's tokens, of which a prompt reuses the prefix that it shares.
        """
        memory = llama.llama_get_memory(self.context)
        pending = {}
        for slot, prompt in enumerate(prompts):
            cached[slot] = os.path.commonprefix([cached[slot], prompt[:-1]])  # noqa: RUF071 (not paths)
            llama.llama_memory_seq_rm(memory, slot, len(cached[slot]), -1)
            pending[slot] = prompt[len(cached[slot]) :]
        completions = [[] for _ in prompts]
        while pending:
            next_tokens = self.extend(pending, [*map(len, cached)])
            for slot, token in next_tokens.items():
                cached[slot] = cached[slot] + pending.pop(slot)
                if ignore_eos or not llama.llama_vocab_is_eog(self.vocab, token):
                    completions[slot].append(token)
                    if len(completions[slot]) < most:
                        pending[slot] = [token]
        return completions

    def pooled(self, texts, width):
        """Each text's pooled output: [texts, width]. Texts share batches, as in llama-embedding."""
        batches = [[]]
        for ids in texts:
            has_room = sum(map(len, batches[-1])) + len(ids) <= POOLED_BATCH
            if batches[-1] and not (has_room and len(batches[-1]) < MOST_SEQUENCES):
                batches.append([])
            batches[-1].append(ids)
        rows = []
        for batch in batches:
            self.decode([(id, at, slot, True) for slot, ids in enumerate(batch) for at, id in enumerate(ids)])
            for slot in range(len(batch)):
                row = llama.llama_get_embeddings_seq(self.context, slot)
                rows.append(np.ctypeslib.as_array(row, (width,)).copy())
        return np.stack(rows)


def _lines(path):
    return Path(path).read_text(encoding="utf-8").splitlines()


def tokenize(model, text):
    with closing(Model(model, vocab_only=True)) as loaded:
        return loaded.tokenize(Path(text).read_bytes().decode())


def embed(model, file, threads):
    with closing(Model(model)) as loaded:
        loaded.start(threads, MOST_SEQUENCES, BATCH // MOST_SEQUENCES, embeddings=True)
        rows = loaded.pooled(map(loaded.tokenize, _lines(file)), llama.llama_model_n_embd(loaded.model))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def rerank(model, query, file, threads):
    """The passages' scores, in their own order. It is for a BERT, whose pairs have no template."""
    with closing(Model(model)) as loaded:
        loaded.start(threads, MOST_SEQUENCES, BATCH // MOST_SEQUENCES, embeddings=True)
        before = loaded.tokenize(query)
        pairs = (before + loaded.tokenize(passage)[1:] for passage in _lines(file))
        return loaded.pooled(pairs, 1)[:, 0]


def generate(model, prompts, tokens, threads):
    with closing(Model(model)) as loaded:
        encoded = [*map(loaded.tokenize, prompts)]
        loaded.start(threads, len(encoded), max(map(len, encoded)) + tokens)
        return loaded.complete(encoded, [[] for _ in encoded], tokens, ignore_eos=True)


def evaluate(model, file, tokens, threads):
    """The greedy reply at each of the assistant's turns. A chat keeps its slot, and so its cache."""
    chats = [json.loads(line)["messages"] for line in _lines(file)]
    with closing(Model(model)) as loaded:
        prompts = [
            [loaded.chat_prompt(chat[:at]) for at, each in enumerate(chat) if each["role"] == "assistant"]
            for chat in chats
        ]
        slots = min(MOST_SEQUENCES, len(chats))
        loaded.start(threads, slots, max(len(chat[-1]) for chat in prompts) + tokens)
        cached = [[] for _ in range(slots)]
        replies = []
        for first in range(0, len(chats), slots):
            turns = zip(*prompts[first : first + slots], strict=True)
            by_turn = [loaded.complete(turn, cached, tokens) for turn in turns]
            replies += [reply for chat in zip(*by_turn, strict=True) for reply in chat]
        return [loaded.detokenize(reply).strip() for reply in replies]


def describe(model, mmproj, images, prompt, threads):
    """The number of tokens in a prompt that has {} for its images, and the first token of the reply."""
    from llama_cpp import mtmd_cpp as mtmd

    with closing(Model(model)) as loaded:
        loaded.start(threads, 1, 2048)
        options = mtmd.mtmd_context_params_default()
        options.use_gpu = False
        options.warmup = False
        options.n_threads = threads
        projector = mtmd.mtmd_init_from_file(os.fsencode(mmproj), loaded.model, options)
        bitmaps = [mtmd.mtmd_helper_bitmap_init_from_file(projector, os.fsencode(x), False) for x in images]
        text = prompt.encode().replace(b"{}", mtmd.mtmd_default_marker() * len(images))
        given = mtmd.mtmd_input_text(text, len(text), False, True)
        chunks = mtmd.mtmd_input_chunks_init()
        array = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
        if mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(given), array, len(bitmaps)):
            sys.exit("llama.cpp cannot read the images")
        end = llama.llama_pos()
        if mtmd.mtmd_helper_eval_chunks(
            projector, loaded.context, chunks, 0, 0, BATCH, True, ctypes.byref(end)
        ):
            sys.exit("llama.cpp cannot decode")
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_free(projector)
        return {"prompt_tokens": end.value, "token": loaded.top_token(-1)}


if __name__ == "__main__":
    result = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    print(json.dumps(result, default=np.ndarray.tolist))
