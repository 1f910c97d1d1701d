"""Times `tokenize` on 1 and 10 MB without a space. commands.py times it on ordinary texts.

python benchmarks/tokenizing.py TEXT VOCABULARY.gguf ...
"""

import argparse
import re
import tempfile
from pathlib import Path

from commands import children_cpu
from harness import GGUFSMITH, heading, machine, row, timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its letters make the word")
    parser.add_argument("models", type=Path, nargs="+")
    options = parser.parse_args()
    letters = re.sub(b"[^A-Za-z]", b"", options.text.read_bytes())
    heading(f"One word, on {machine()}", "vocabulary", "MB", "CPU s", "peak MB")
    with tempfile.TemporaryDirectory() as folder:
        word = Path(folder, "word.txt")
        for model in options.models:
            for megabytes in (1, 10):
                size = megabytes * 10**6
                word.write_bytes((letters * (size // len(letters) + 1))[:size])
                before = children_cpu()
                run = timed(*GGUFSMITH, "tokenize", model, "-f", word, "--json")
                cpu = children_cpu() - before
                row(model.stem.removeprefix("ggml-vocab-"), megabytes, f"{cpu:.1f}", f"{run.peak_mb:.0f}")


if __name__ == "__main__":
    main()
