"""Prints llama.cpp's tokens a second in greedy decoding. It needs llama-cpp-python, and not ggufsmith.

python peer_steps.py MODEL THREADS SEQUENCES STEPS
"""

import sys
import time

import llama_cpp as llama
import numpy as np

PROMPT_TOKENS = 10


def main(path, threads, sequences, steps):
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = threads
    options.n_seq_max, options.n_ctx = sequences, 256 * sequences
    context, batch = llama.llama_init_from_model(model, options), llama.llama_batch_init(sequences, 0, 1)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(tokens, position):
        batch.n_tokens = sequences
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, True
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, i
        if llama.llama_decode(context, batch):
            sys.exit("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (sequences, vocabulary)).argmax(1)

    tokens = 1000 + np.arange(sequences)
    for position in range(PROMPT_TOKENS):
        tokens = step(tokens, position)
    start = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + steps):
        tokens = step(tokens, position)
    print(sequences * steps / (time.perf_counter() - start))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
