"""Measures a GGUF as llama-perplexity does, in the llama.cpp that llama-cpp-python has compiled for this
machine. It prints JSON: `ppl`, `tokens`, `decode_seconds` and, with a reference, `kld`."""

import argparse
import json
import time
from pathlib import Path

import llama_cpp as llama
import numpy as np

CONTEXT = 512
FIRST = CONTEXT // 2  # position whose prediction is scored


class Runner:
    def __init__(self, path, threads):
        settings = llama.llama_model_default_params()
        if not (model := llama.llama_model_load_from_file(bytes(path), settings)):
            raise SystemExit(f"llama.cpp cannot load {path}")
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = CONTEXT
        options.n_threads = options.n_threads_batch = threads
        self.context, self.vocab = (
            llama.llama_init_from_model(model, options),
            llama.llama_model_get_vocab(model),
        )
        self.batch, self.seconds = llama.llama_batch_init(CONTEXT, 0, 1), 0

    def tokens(self, text):
        ids = (llama.llama_token * (len(text) + 2))()
        return ids[: llama.llama_tokenize(self.vocab, text, len(text), ids, len(ids), True, False)]

    def log_probs(self, chunk):
        batch = self.batch
        batch.n_tokens = CONTEXT
        for at, token in enumerate(chunk):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, at >= FIRST
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        llama.llama_memory_clear(llama.llama_get_memory(self.context), True)
        start = time.perf_counter()
        if llama.llama_decode(self.context, batch):
            raise SystemExit("llama.cpp cannot decode")
        self.seconds += time.perf_counter() - start
        shape = CONTEXT - FIRST - 1, llama.llama_vocab_n_tokens(self.vocab)
        logits = np.ctypeslib.as_array(llama.llama_get_logits(self.context), shape)
        top = logits.max(1, keepdims=True)
        return logits - top - np.log(np.exp(logits - top).sum(1, keepdims=True))


def reference_log_probs(options, chunks):
    """Each chunk's are computed once, and are kept for the other files."""
    options.keep.mkdir(parents=True, exist_ok=True)
    runner = None
    for number, chunk in enumerate(chunks):
        if not (path := options.keep / f"{number}.npy").exists():
            runner = runner or Runner(options.reference, options.t)
            np.save(path, runner.log_probs(chunk))
        yield np.load(path)


def main(options):
    llama.llama_backend_init()
    runner = Runner(options.m, options.t)
    ids, bos = runner.tokens(options.f.read_bytes().removesuffix(b"\n")), runner.tokens(b"")
    starts = range(0, len(ids) - CONTEXT + 1, CONTEXT)[: options.chunks]
    chunks = [bos + ids[start + len(bos) : start + CONTEXT] for start in starts]
    exact, losses, divergences = reference_log_probs(options, chunks), [], []
    for chunk in chunks:
        found = runner.log_probs(chunk)
        losses.append(-found[range(len(found)), chunk[FIRST + 1 :]])
        if options.reference:
            divergences.append(np.einsum("tv,tv->t", np.exp(p := next(exact)), p - found))
    figures = {
        "ppl": float(np.exp(np.mean(losses))),
        "tokens": np.size(losses),
        "decode_seconds": runner.seconds,
    }
    print(json.dumps(figures | ({"kld": float(np.mean(divergences))} if divergences else {})))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", type=Path, required=True, help="the model")
    parser.add_argument("-f", type=Path, required=True, help="the text")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--reference", type=Path, help="a GGUF; it needs --keep")
    parser.add_argument("--keep", type=Path, help="a folder for the reference's results on this text")
    main(parser.parse_args())
