"""Prints llama.cpp's tokens a second in greedy decoding. It needs llama-cpp-python, and not ggufsmith.

python peer_steps.py MODEL THREADS SEQUENCES STEPS
"""

import sys
import time

from commands_peer import Model

PROMPT_TOKENS = 10


def main(path, threads, sequences, steps):
    model = Model(path)
    model.start(threads, sequences, 256)

    def step(tokens, position):
        return model.extend({slot: [token] for slot, token in tokens.items()}, [position] * sequences)

    tokens = {slot: 1000 + slot for slot in range(sequences)}
    for position in range(PROMPT_TOKENS):
        tokens = step(tokens, position)
    start = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + steps):
        tokens = step(tokens, position)
    print(sequences * steps / (time.perf_counter() - start))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
