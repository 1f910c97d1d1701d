"""Writes the texts and the models that the other benchmarks read."""

import argparse
import gzip
import re
import shutil
import sysconfig
from pathlib import Path

from harness import GGUFSMITH, MODELS, timed

MODULES = "argparse bisect csv difflib fractions heapq pathlib shlex textwrap zipapp"
LICENCE = Path("/usr/share/common-licenses/GFDL-1.3")
MANUAL = Path("/usr/share/debian-reference/debian-reference.de.txt.gz")
QUANTS = ("1.7B", "Q4_K_M"), ("1.7B", "Q3_K_M"), ("granite", "IQ2_M")


def texts(options):
    folder, wiki = options.work, options.wiki.read_text(encoding="utf-8")
    (folder / "wiki.txt").write_text(wiki, encoding="utf-8")
    (folder / "from-nero.txt").write_text(wiki[wiki.index(" = Nero = ") :], encoding="utf-8")
    modules = (
        path for name in MODULES.split() for path in Path(sysconfig.get_path("stdlib")).glob(f"{name}.py")
    )
    (folder / "python.txt").write_bytes(b"\n".join(map(Path.read_bytes, modules)))
    shutil.copy(LICENCE, folder / "legal.txt")
    paragraphs = (
        " ".join(text.split()) for text in re.split(r"\n\s*\n", gzip.decompress(MANUAL.read_bytes()).decode())
    )
    prose = (
        text
        for text in paragraphs
        if len(text) > 200 and text.endswith(".") and not re.search(r"[|+$#]|\d\.\d", text)
    )
    (folder / "german.txt").write_text("\n".join(prose), encoding="utf-8")


def models(options):
    for name in dict(QUANTS):
        timed(*GGUFSMITH, "convert", MODELS[name], "-o", options.work / f"{name}.gguf", "--force")
    for name, preset in QUANTS:
        flags = "-t", preset, "--effort", "fast", "--no-validate", "--force"
        timed(*GGUFSMITH, "quantize", MODELS[name], "-o", options.work / f"{name}-{preset}.gguf", *flags)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (texts, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wiki", type=Path, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--work", type=Path, default=Path("bench"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](options)
