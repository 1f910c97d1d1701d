"""The `generate` command."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufsmith.base.errors import InputError, OptionError, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import (
    Paths,
    as_paths,
    flags_of,
    one_or_many,
    options_of,
    refuse_unused,
    take,
    taking,
)
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import log
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.files import is_table, read_pieces
from ggufsmith.data.records import read_table
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import RUN_OPTIONS, open_to_run, require_images
from ggufsmith.runtime.generating.continuation import Continuation, Draft, Ending
from ggufsmith.runtime.generating.samplers import Sampler, Sampling
from ggufsmith.tokenizer.chat import IMAGES, MARK, Chat
from ggufsmith.tokenizer.detokenizer import Detokenizer
from ggufsmith.tokenizer.encoder import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

GENERATION_CONTEXT = 4096
KEPT_TOKENS = 4


_ENDINGS = {"length": "the limit of tokens", "token": "a stop token", "text": "a stop text"}


@dataclass(frozen=True, repr=False)
class Generation(Result):
    """A continuation for each prompt, in the order of the prompts."""

    sequences: tuple[Continuation, ...]

    _main_fields = ("sequences",)

    def _sections(self) -> Sections:
        rows = [
            (str(number), each.error or _ENDINGS[each.ended_by], each.text)
            for number, each in enumerate(self.sequences, 1)
        ]
        yield Table(rows, ("prompt", "ended by", "text"))


def _read_prompts(path: Path) -> Iterator[str | Chat]:
    """A text file is one. A chat is answered after its last message that is not the assistant's."""
    if not is_table(path):
        yield "".join(read_pieces(path)).removesuffix("\n")
        return
    for record in read_table(path):
        if isinstance(record, Chat):
            turns = [*dropwhile(lambda message: message["role"] == "assistant", reversed(record.messages))]
            if not turns:
                raise InputError(f"{record.place}, has nothing to reply to", "Add a message of the user.")
            record = replace(record, messages=turns[::-1], plain="")
        yield record


def _encode(
    encoder: TextEncoder, prompt: str | Chat, chat: bool, system: str | None, images: list[Path]
) -> list[int]:
    if re.search("[\ud800-\udfff]", (prompt if isinstance(prompt, str) else "") + (system or "")):
        raise OptionError("a prompt is not valid UTF-8", "Check the terminal's encoding, or use -f.")
    if isinstance(prompt, str) and not (chat or images) and system is None:
        return encoder.tokenizer.with_prefix(encoder.tokenizer.encode(prompt, parse_control=True))
    asked = Chat.asking(prompt) if isinstance(prompt, str) else prompt
    if images:
        *earlier, last = asked.messages
        content = MARK * len(images) + (
            last["content"] if IMAGES in last else last["content"].replace(MARK, "")
        )
        last = last | {"content": content, IMAGES: [*images, *last.get(IMAGES, ())]}
        asked = replace(asked, messages=[*earlier, last])
    if system is not None and asked.messages[0]["role"] != "system":
        asked = replace(asked, messages=[{"role": "system", "content": system}, *asked.messages])
    return encoder.chat(asked, prompt_reply=True)


def _ending(tokenizer: Tokenizer, tokens: int, stops: Sequence[str], ignore_eos: bool) -> Ending:
    if not all(stops):
        raise OptionError("--stop is empty", "Give the text at which to stop.")
    spelled = (tokenizer.encode(stop, parse_control=True) for stop in stops)
    control = {ids[0] for ids in spelled if len(ids) == 1 and not Detokenizer(tokenizer.vocabulary)(ids[0])}
    return Ending(tokens, control | (set() if ignore_eos else tokenizer.ending_ids), stops)


def _refuse_unfit(drafts: Sequence[Draft], context: int) -> None:
    """Ends those that cannot be run. If that is all of them, nothing is."""
    for number, draft in enumerate(drafts, 1):
        if not draft.tokens:
            draft.end(
                OptionError(f"prompt {number} is empty, and the model has no BOS", "Give it some text.")
            )
        elif draft.prompt_tokens > context:
            fault = f"prompt {number} has {draft.prompt_tokens} tokens, and the context holds {context}"
            draft.end(OptionError(fault, "Raise --context, or shorten it."))
    if drafts[0].error and all(draft.error for draft in drafts):
        raise drafts[0].error


@taking_objects(lists=["files"], strings={"prompts": "files"})
@taking(options_of(Sampling) | RUN_OPTIONS)
def generate_text(
    model: StrPath,
    prompts: str | Sequence[str] = (),
    *,
    files: Paths | None = None,
    images: Paths | None = None,
    tokens: int = 128,
    chat: bool = False,
    system: str | None = None,
    stops: str | Sequence[str] = (),
    ignore_eos: bool = False,
    context: int | None = None,
    context_shift: bool = True,
    keep: int = KEPT_TOKENS,
    cache_type: str = "f16",
    load_state: StrPath | None = None,
    save_state: StrPath | None = None,
    show_cache: bool = False,
    seed: int = 0,
    mmproj: StrPath | None = None,
    force: bool = False,
    on_text: Callable[[int, str | None], None] = lambda index, text: None,
    **given: Any,
) -> Generation:
    """Continues each of `prompts`, and then each of `files` or each record in them, by up to `tokens` tokens.

    `images` lead each prompt's last message, and a GGUF sees them with `mmproj` or the projector beside it.
    It takes the likeliest token unless a `temperature`, or a sampler that then implies one of 1, is given.
    `on_text` gets a prompt's index with each new piece of its text, and with None at its end. A sequence that
    fails has an `error`, and the others go on.
    """
    resources = take(Resources, given)
    require_at_least(1, tokens=tokens, context=context)
    require_at_least(0, seed=seed, keep=keep)
    sampling = take(Sampling, given)
    if sampling.is_greedy:
        refuse_unused(flags_of(seed=seed != 0), "greedy decoding draws nothing", "Give --temperature")
    if not context_shift:
        refuse_unused(flags_of(keep=keep != KEPT_TOKENS), "--no-context-shift drops no tokens")
    texts: list[str | Chat] = [
        *one_or_many(prompts),
        *(prompt for path in as_paths(files) for prompt in _read_prompts(path)),
    ]
    if not texts:
        raise OptionError("there is no prompt", "Give one with -p, or a file with -f.")
    source = open_to_run(model, given, mmproj)
    if save_state is not None:
        check_output(as_path(save_state), [*source.files, *as_paths(files)], force=force)
    encoder = TextEncoder.of(source)
    tokenizer = encoder.tokenizer
    ending = _ending(tokenizer, tokens, one_or_many(stops), ignore_eos)
    drafts = []
    for index, ids in enumerate(_encode(encoder, text, chat, system, as_paths(images)) for text in texts):
        if save_state is not None and min(ids, default=0) < 0:
            raise OptionError("a state file holds no prompt with an image", "Drop --save-state.")
        sampler = Sampler(sampling, seed, ids, tokenizer.vocabulary.suppressed)
        drafts.append(Draft(ids, sampler, ending, Detokenizer(tokenizer.vocabulary), partial(on_text, index)))
    require_images(mmproj, any(min(draft.tokens, default=0) < 0 for draft in drafts))

    from ggufsmith.runtime.backend import open_backend
    from ggufsmith.runtime.decoder import Decoder, what_fits
    from ggufsmith.runtime.generating.generation import Generator
    from ggufsmith.runtime.generating.saved_state import Saved, conditions, read_state, write_state
    from ggufsmith.runtime.kv_cache import KvCache

    with open_backend(resources, encoder.images) as backend:
        runner = backend.model(source, cache_type)
        context = context or min(GENERATION_CONTEXT, runner.settings.context)
        runner.require_length(context)
        _refuse_unfit(drafts, context)
        usable = [draft for draft in drafts if not draft.error]
        stated = conditions(runner, backend.activations, context) if load_state or save_state else {}

        def replay(ids: list[int]) -> dict[str, "Tensor"]:
            cache = KvCache(runner, 1, max(1, len(ids)), context)
            return Generator(Decoder(runner, 0), cache, None).state_after(ids)

        saved = read_state(as_path(load_state), stated, replay) if load_state else []
        longest = max(*(draft.prompt_tokens + tokens for draft in usable), *(len(s.tokens) for s in saved), 1)
        capacity = min(context, longest)
        together, resident = what_fits(runner, capacity)
        cache = KvCache(runner, min(together, len(usable)), capacity, context)
        generator = Generator(Decoder(runner, resident), cache, keep if context_shift else None, saved)
        if save_state is not None:
            saved.extend(Saved(d.tokens[:-1], generator.state_after(d.tokens[:-1])) for d in usable)
            write_state(as_path(save_state), stated, saved[-len(usable) :], force=force)
        generator.run(usable)
        for line in cache.view().splitlines() if show_cache else ():
            log.info(line)
    return Generation(tuple(draft.result() for draft in drafts))
