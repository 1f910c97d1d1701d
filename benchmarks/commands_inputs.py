"""The inputs of commands.py. Each is made at its first use, and kept in the work folder."""

import json
import re
import sysconfig
import tempfile
from functools import cached_property
from pathlib import Path

from harness import GGUFSMITH, MODELS, timed
from huggingface_hub import snapshot_download
from images import MODEL as VISION_MODEL
from images import with_longest_edge

from ggufsmith.data.built_in.drawings import drawing

CHECKPOINTS = {
    **MODELS,
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "vision": VISION_MODEL,
}


class Inputs:
    """`folder` must have wiki.txt. Models that inputs.py has written there are used as they are."""

    def __init__(self, folder):
        self.folder = folder
        self.wiki = folder / "wiki.txt"

    def checkpoint(self, name):
        files = ["*.json", "*.txt", "model.safetensors"]
        return Path(snapshot_download(CHECKPOINTS[name], allow_patterns=files))

    def gguf(self, name, preset=None):
        """A model in 16 bits, or in a preset."""
        path = self.folder / (f"{name}-{preset}.gguf" if preset else f"{name}.gguf")
        if path.exists():
            return path
        if preset:
            flags = "-t", preset, "--calibration", "none", "--no-validate"
            if name == "reranker":  # both sides run the GGUF, so neither has token types
                flags += "--accept-difference", "type_vocab_size"
            timed(*GGUFSMITH, "quantize", self.checkpoint(name), "-o", path, *flags)
        else:
            timed(*GGUFSMITH, "convert", self.checkpoint(name), "-o", path)
        return path

    def first_shard(self, name, preset, tensors):
        """The first shard of a model that is split after every so many tensors."""
        folder = self.folder / f"{name}-{preset}-shards"
        if not folder.exists():
            whole = self.gguf(name, preset)
            timed(*GGUFSMITH, "split", whole, "-o", f"{folder}/", "--split-max-tensors", tensors)
        return min(folder.glob("*.gguf"))

    def vision_model(self):
        """A vision model in Q8_0 that sees each of `images` in three views, and its projector in F16."""
        folder = self.folder / "vision"
        if not folder.exists():
            with tempfile.TemporaryDirectory() as scratch:
                checkpoint = with_longest_edge(Path(scratch, "vision"), 1024)
                timed(*GGUFSMITH, "convert", checkpoint, "-o", f"{folder}/", "--type", "q8_0")
        return folder / "vision-Q8_0.gguf", folder / "mmproj-vision-F16.gguf"

    def images(self, count):
        paths = [self.folder / f"drawing-{seed}.png" for seed in range(count)]
        for seed, path in enumerate(paths):
            drawing((1024, 512), seed).save(path)
        return paths

    def _written(self, name, text):
        path = self.folder / name
        path.write_text(text, encoding="utf-8")
        return path

    def short_text(self):
        return self._written("short.txt", self.wiki.read_text(encoding="utf-8")[:1000])

    def code(self):
        """The start of Python's standard library. A repeated text would flatter our cache of words."""
        library = Path(sysconfig.get_path("stdlib"))
        modules = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
        text = "".join(path.read_text(encoding="utf-8", errors="ignore") for path in modules)
        return self._written("code.txt", text[: 10**7])

    @cached_property
    def paragraphs(self):
        """Those of wiki.txt that a BERT can take whole."""
        lines = map(str.strip, self.wiki.read_text(encoding="utf-8").splitlines())
        return [line for line in lines if 100 < len(line) < 1500 and not line.startswith("=")]

    @cached_property
    def sentences(self):
        found = (sentence for text in self.paragraphs for sentence in re.split(r"(?<= \.) ", text))
        return [sentence for sentence in found if len(sentence) > 20]

    def lines(self, kind, count):
        """A file with the first "sentences" or "paragraphs", each on a line."""
        return self._written(f"{kind}-{count}.txt", "\n".join(getattr(self, kind)[:count]))

    def chats(self, count, turns):
        """Chats in which the assistant is to repeat the first words of a sentence."""
        sentences = iter(self.sentences)
        records = []
        for _ in range(count):
            messages = [{"role": "system", "content": "Repeat the user's words exactly, and add nothing."}]
            for _ in range(turns):
                words = " ".join(re.findall("[A-Za-z]+", next(sentences))[:8])
                messages.append({"role": "user", "content": f"Repeat: {words}"})
                messages.append({"role": "assistant", "content": words})
            records.append(json.dumps({"messages": messages}))
        return self._written(f"chats-{count}-{turns}.jsonl", "\n".join(records))
