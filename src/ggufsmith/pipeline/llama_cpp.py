"""Runs a file in the user's own build of llama.cpp, and compares its tokens and results with ours."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError
from ggufsmith.base.machine import Resources
from ggufsmith.data.built_in import built_in_lines
from ggufsmith.data.chunks import with_bos
from ggufsmith.data.passages import second_halves
from ggufsmith.formats.logits_file import LogitsFile
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.probe import TEXTS
from ggufsmith.verify.soundness import Faults, Finding, run_check

_CONTEXT = 128
_CHUNKS = 2
# Two sound runtimes round activations differently. The divergence may be this much, and so many times that
# which our own rounding of them causes.
_FLOOR = 0.01
_TIMES = 3


@dataclass(frozen=True)
class Build:
    folder: Path
    threads: int

    @classmethod
    def find(cls, folder: Path, threads: int) -> "Build":
        for place in (folder, folder / "bin", folder / "build/bin"):
            if all(shutil.which(place.absolute() / f"llama-{name}") for name in ("tokenize", "perplexity")):
                return cls(place.absolute(), threads)
        raise OptionError(
            f"{folder} has no llama-tokenize and llama-perplexity",
            "Give the folder of llama.cpp's programs, such as llama.cpp/build/bin.",
        )

    def run(self, name: str, *arguments: object) -> str:
        """Runs one of the build's programs, without the variables that could name another model."""
        env = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
        command = [str(self.folder / f"llama-{name}"), *map(str, arguments)]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            check=False,
        )
        if done.returncode:
            logged = re.search(r"(?m)^.*(error:|error loading|ASSERT| E ).*", done.stderr)
            cause = logged[0].strip()[:300] if logged else f"it ended with code {done.returncode}"
            raise InputError(f"llama-{name} fails: {cause}")  # it may exit before its log is written
        return done.stdout

    def evaluate(self, source: WeightSource) -> list[Finding]:
        with TemporaryDirectory() as name:
            work = Path(name)
            findings = run_check("llama.cpp runs it", _run_model(self, source, work))
            if findings[0].status == "failed":
                return findings
            findings += run_check("llama.cpp's tokens", _token_ids(self, source, work))
            return findings + run_check(
                "llama.cpp's results", _probabilities(source, work / "base.kld", self.threads)
            )


def _token_ids(build: Build, source: WeightSource, work: Path) -> Faults:
    tokenizer = Tokenizer(source.metadata)
    tokens = tokenizer.vocabulary.tokens
    ends = (tokens[id] for id in sorted(tokenizer.stop_ids) if id < len(tokens))
    text = "\n".join([*TEXTS, *ends, "end"])
    path = work / "probe.txt"
    path.write_bytes(text.encode())
    printed = build.run("tokenize", "-m", source.files[0].absolute(), "-f", path, "--ids", "--no-escape")
    if not (listed := re.search(r"(?m)^\[[\d, ]*\]", printed)):
        raise InputError("llama-tokenize printed no ids")
    ours = [*tokenizer.prefix, *tokenizer.encode(text, parse_control=True), *tokenizer.suffix]
    for at, (own, theirs) in enumerate(zip_longest(ours, json.loads(listed[0]))):
        if own != theirs:
            before = "".join(tokens[id] for id in ours[max(0, at - 4) : at])
            yield "failed", f"after {before!r} it has the token {theirs}, and we have {own}"
            return


def _run_model(build: Build, source: WeightSource, work: Path) -> Faults:
    options = "-m", source.files[0].absolute(), "-t", build.threads, "-c", _CONTEXT, "-b", _CONTEXT
    if is_encoder(source):
        if not shutil.which(build.folder / "llama-embedding"):
            raise UnsupportedError(f"{build.folder} has no llama-embedding")
        build.run("embedding", *options, "-p", "Hello")
        return
    text = work / "text.txt"
    text.write_bytes("\n".join(built_in_lines("validation")).encode())
    base = "--kl-divergence-base", work / "base.kld"
    build.run("perplexity", *options, "-f", text, "--chunks", _CHUNKS, *base)
    if not (work / "base.kld").exists():
        yield "failed", "llama-perplexity wrote no probabilities"


def _probabilities(source: WeightSource, path: Path, threads: int) -> Faults:
    """On the tokens that llama.cpp chose, so that a difference in those does not count twice."""
    if not path.exists():
        raise UnsupportedError("llama.cpp gave none")
    family_of_gguf(source.metadata).check(source)

    from ggufsmith.evaluate.perplexity import score
    from ggufsmith.runtime.backend import open_backend

    tokenizer = Tokenizer(source.metadata)
    base = LogitsFile(path, len(tokenizer.vocabulary.tokens))
    passages = second_halves(with_bos(tokenizer, base.chunks))
    with (
        open_backend(Resources(threads, "cpu")) as rounding,
        open_backend(Resources(threads, "cpu", None, "float")) as exact,
    ):
        model = rounding.model(source)
        found = score(model, base, passages, "int8")
        allowed = _FLOOR
        if not (found.kld or 0) <= allowed:
            allowed += _TIMES * (score(model, exact.model(source), passages, "int8").kld or 0)
    detail = f"KL divergence {found.kld:.6f}, same top token {found.same_top:.1%}, on {found.tokens} tokens"
    yield (
        ("ok", detail)
        if (found.kld or 0) <= allowed
        else ("failed", f"{detail}; rounding explains {allowed:.4f}")
    )
