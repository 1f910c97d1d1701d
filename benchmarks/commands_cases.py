"""The work that commands.py times: for each command, ours and llama.cpp's, from the smallest input up."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf.scripts
import numpy as np
from commands_inputs import Inputs
from harness import GGUFSMITH

PEER = Path(__file__).with_name("commands_peer.py")
GGUF_SCRIPTS = Path(next(iter(gguf.scripts.__path__)))
SHARD_TENSORS = 64
REPLY_TOKENS = 16
QUERY = "Which battles did the ship take part in?"


@dataclass(frozen=True)
class Setup:
    """What all cases share. Commands write to the `output` folder, which is empty before each run."""

    inputs: Inputs
    output: Path
    threads: int
    llama_bin: Path
    llama_source: Path | None
    vocabularies: list[Path]


@dataclass(frozen=True)
class Side:
    """One tool's way to do a case's work: whole `commands`, or Python `calls`.

    A call is a module, a function and its keywords. A tool that Python cannot call has none.
    """

    commands: list[list]
    calls: list[tuple[str, str, dict]]


@dataclass(frozen=True)
class Case:
    """`agreement` takes our JSON and llama.cpp's, and says how far the two results are the same."""

    input: str
    ours: Side
    theirs: Side
    agreement: Callable[[dict, object], str] | None = None


def _ours(arguments, function, **keywords):
    return Side([[*GGUFSMITH, *arguments, "--json"]], [("ggufsmith", function, keywords)])


def _peer(function, **keywords):
    command = [sys.executable, PEER, function, json.dumps(keywords, default=str)]
    return Side([command], [(PEER.stem, function, keywords)])


def _script(path, *runs):
    """A Python program of llama.cpp's, which is run once with each list of arguments."""
    commands = [[sys.executable, path, *arguments] for arguments in runs]
    calls = [("commands_call", "run_script", {"path": path, "arguments": arguments}) for arguments in runs]
    return Side(commands, calls)


def _converter(setup):
    if setup.llama_source is None:
        sys.exit("Converting needs --llama-source, a folder with llama.cpp's convert_hf_to_gguf.py.")
    return setup.llama_source / "convert_hf_to_gguf.py"


def _our_conversion(setup, checkpoint, type):
    output = setup.output / "model.gguf"
    arguments = "convert", checkpoint, "-o", output, "--type", type, "--threads", setup.threads
    return _ours(
        arguments, "convert_model", model=checkpoint, output=output, type=type, threads=setup.threads
    )


def convert(setup):
    for name in ("135M", "1.7B"):
        checkpoint = setup.inputs.checkpoint(name)
        arguments = [checkpoint, "--outfile", setup.output / "model.gguf", "--outtype", "bf16"]
        theirs = _script(_converter(setup), arguments)
        yield Case(f"{name} to BF16", _our_conversion(setup, checkpoint, "bf16"), theirs)


def convert_projector(setup):
    checkpoint = setup.inputs.checkpoint("vision")
    text = [checkpoint, "--outfile", setup.output / "model.gguf", "--outtype", "f16"]
    projector = [checkpoint, "--outfile", setup.output / "mmproj.gguf", "--outtype", "f16", "--mmproj"]
    theirs = _script(_converter(setup), text, projector)
    yield Case("SmolVLM-256M and its projector to F16", _our_conversion(setup, checkpoint, "f16"), theirs)


def _least_cosine(ours, theirs):
    cosines = (np.array(ours["embeddings"]) * np.array(theirs)).sum(1)
    return f"cosines from {cosines.min():.4f}"


def embed(setup):
    threads = setup.threads
    for preset, kind, count in (
        ("Q8_0", "sentences", 4),
        ("Q8_0", "sentences", 1000),
        ("F16", "paragraphs", 150),
    ):
        model = setup.inputs.gguf("embedder", preset)
        file = setup.inputs.lines(kind, count)
        arguments = "embed", model, "-f", file, "--threads", threads
        ours = _ours(arguments, "embed_texts", model=model, file=file, threads=threads)
        theirs = _peer("embed", model=model, file=file, threads=threads)
        yield Case(f"MiniLM {preset}, {count:,} {kind}", ours, theirs, _least_cosine)


def _score_difference(ours, theirs):
    largest = max(abs(passage["score"] - theirs[passage["index"]]) for passage in ours["passages"])
    return f"scores within {largest:.2f}"


def rerank(setup):
    model = setup.inputs.gguf("reranker", "Q8_0")
    for count in (4, 200):
        file = setup.inputs.lines("paragraphs", count)
        arguments = "rerank", model, "-q", QUERY, "-f", file, "--threads", setup.threads
        keywords = {"model": model, "query": QUERY, "file": file, "threads": setup.threads}
        ours = _ours(arguments, "rerank_passages", **keywords)
        yield Case(f"MiniLM Q8_0, {count} paragraphs", ours, _peer("rerank", **keywords), _score_difference)


def _same_first_tokens(ours, theirs):
    """Two runtimes round differently, so their greedy texts part sooner or later."""
    pairs = [*zip(ours["sequences"], theirs, strict=True)]
    assert all(len(sequence["ids"]) == len(ids) for sequence, ids in pairs)
    same = sum(sequence["ids"][0] == ids[0] for sequence, ids in pairs)
    return f"{same} of {len(pairs)} first tokens"


def generate(setup):
    inputs = setup.inputs
    for name, label, prompts, tokens in (
        ("135M", "a sentence", inputs.sentences[:1], 16),
        ("1.7B", "a paragraph", inputs.paragraphs[:1], 128),
        ("1.7B", "8 sentences", inputs.sentences[:8], 16),
    ):
        model = inputs.gguf(name, "Q4_K_M")
        flags = [word for prompt in prompts for word in ("-p", prompt)]
        arguments = "generate", model, *flags, "-n", tokens, "--ignore-eos", "--threads", setup.threads
        keywords = {"model": model, "prompts": prompts, "tokens": tokens, "threads": setup.threads}
        ours = _ours(arguments, "generate_text", ignore_eos=True, **keywords)
        theirs = _peer("generate", **keywords)
        yield Case(f"{name} Q4_K_M, {tokens} tokens after {label}", ours, theirs, _same_first_tokens)


def _expected_counts(file):
    chats = [json.loads(line)["messages"] for line in file.read_text(encoding="utf-8").splitlines()]
    expected = [each["content"] for chat in chats for each in chat if each["role"] == "assistant"]

    def counts(ours, theirs):
        as_expected = sum(reply == wanted for reply, wanted in zip(theirs, expected, strict=True))
        return f"{ours['expected']} and {as_expected} of {len(expected)} as expected"

    return counts


def evaluate(setup):
    model = setup.inputs.gguf("135M", "Q4_K_M")
    for label, chats, turns in (("2 chats", 2, 1), ("128 chats", 128, 1), ("a chat of 48 turns", 1, 48)):
        file = setup.inputs.chats(chats, turns)
        arguments = "evaluate", model, "-f", file, "-n", REPLY_TOKENS, "--threads", setup.threads
        keywords = {"model": model, "file": file, "tokens": REPLY_TOKENS, "threads": setup.threads}
        ours = _ours(arguments, "evaluate_replies", **keywords)
        yield Case(f"135M Q4_K_M, {label}", ours, _peer("evaluate", **keywords), _expected_counts(file))


def _same_ids(ours, theirs):
    return "the same ids" if ours["ids"] == theirs else "OTHER IDS"


def tokenize(setup):
    model = setup.inputs.gguf("135M", "Q4_K_M")
    texts = {"1.3 MB of prose": setup.inputs.wiki, "10 MB of code": setup.inputs.code()}
    works = [(model, "1 kB", setup.inputs.short_text())]
    works += [(path, *labelled) for path in (model, *setup.vocabularies) for labelled in texts.items()]
    for vocabulary, size, text in works:
        name = "SmolLM2" if vocabulary == model else vocabulary.stem.removeprefix("ggml-vocab-")
        ours = _ours(("tokenize", vocabulary, "-f", text), "tokenize_file", model=vocabulary, text=text)
        program = setup.llama_bin / "llama-tokenize"
        command = [program, "-m", vocabulary, "-f", text, "--ids", "--no-escape", "--log-disable"]
        theirs = Side([command], _peer("tokenize", model=vocabulary, text=text).calls)
        yield Case(f"{name}, {size}", ours, theirs, _same_ids)


def _prompt_lengths(ours, theirs):
    return f"{ours['sequences'][0]['prompt_tokens']} and {theirs['prompt_tokens']} tokens"


def projector(setup):
    model, mmproj = setup.inputs.vision_model()
    question = "What is this?"
    rendered = f"<|im_start|>User:{{}}{question}<end_of_utterance>\nAssistant:"
    for label, count in (("an image", 1), ("2 images", 2)):
        images = setup.inputs.images(count)
        flags = [word for image in images for word in ("--image", image)]
        arguments = "generate", model, "--mmproj", mmproj, *flags, "-p", question, "-n", 1
        keywords = {"model": model, "mmproj": mmproj, "images": images, "threads": setup.threads}
        arguments += "--threads", setup.threads
        ours = _ours(arguments, "generate_text", prompts=question, tokens=1, **keywords)
        theirs = _peer("describe", prompt=rendered, **keywords)
        yield Case(f"SmolVLM-256M, {label}", ours, theirs, _prompt_lengths)


FILES = {"135M Q4_K_M": ("135M", "Q4_K_M"), "1.7B BF16": ("1.7B", None)}


def split(setup):
    output = setup.output / "model.gguf"
    limit = "--split-max-tensors", SHARD_TENSORS
    for label, (name, preset) in FILES.items():
        model = setup.inputs.gguf(name, preset)
        keywords = {"model": model, "output": output, "split_max_tensors": SHARD_TENSORS}
        ours = _ours(("split", model, "-o", output, *limit), "split_model", **keywords)
        command = [setup.llama_bin / "llama-gguf-split", *limit, model, output.with_suffix("")]
        yield Case(label, ours, Side([command], []))


def merge(setup):
    output = setup.output / "model.gguf"
    for label, (name, preset) in FILES.items():
        shard = setup.inputs.first_shard(name, preset, SHARD_TENSORS)
        ours = _ours(("merge", shard, "-o", output), "merge_model", model=shard, output=output)
        yield Case(label, ours, Side([[setup.llama_bin / "llama-gguf-split", "--merge", shard, output]], []))


def edit(setup):
    output = setup.output / "model.gguf"
    for label, (name, preset) in FILES.items():
        model = setup.inputs.gguf(name, preset)
        arguments = "edit", model, "-o", output, "--name", "Edited"
        ours = _ours(arguments, "edit_model", model=model, output=output, name="Edited")
        theirs = _script(GGUF_SCRIPTS / "gguf_new_metadata.py", [model, output, "--general-name", "Edited"])
        yield Case(label, ours, theirs)


def _same_tensors(ours, theirs):
    same = [tensor["name"] for tensor in ours["tensors"]] == [*theirs["tensors"]]
    return "the same tensors" if same else "OTHER TENSORS"


def inspect(setup):
    for label, (name, preset) in FILES.items():
        model = setup.inputs.gguf(name, preset)
        ours = _ours(("inspect", model), "inspect_model", model=model)
        yield Case(label, ours, _script(GGUF_SCRIPTS / "gguf_dump.py", [model, "--json"]), _same_tensors)


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (
        *(convert, convert_projector, embed, rerank, generate, evaluate),
        *(tokenize, projector, split, merge, edit, inspect),
    )
}
