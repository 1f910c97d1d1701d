"""Fuzzes one reader with atheris, from the `fuzz` extra.

    python tests/fuzz/run.py gguf|imatrix|recipe [libFuzzer's options]

It runs for a minute, and fails on an input that takes a second. Inputs are kept in build/fuzz/.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggufsmith", "tomllib"]):
    from readers import check, seeds

if __name__ == "__main__":
    program, reader, *options = sys.argv
    folder = Path(__file__).parents[2] / "build/fuzz" / reader
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds(folder)[reader]):
        (corpus / f"seed-{index}").write_bytes(seed)
    limits = ["-max_total_time=60", "-timeout=1", "-malloc_limit_mb=200", f"-artifact_prefix={folder}/"]
    atheris.Setup(
        [program, str(corpus), *limits, *options], lambda data: check(reader, folder / "input", data)
    )
    atheris.Fuzz()
