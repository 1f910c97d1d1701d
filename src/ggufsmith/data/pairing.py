"""Where llama.cpp and a checkpoint cut a text differently, each model reads its own tokens, and the two are
compared on those that both predict."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import groupby

import numpy as np
from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.data.passages import Passage
from ggufsmith.tokenizer.detokenizer import Detokenizer
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.merging import Encode

_SHORTEST_MATCH = 2  # tokens: a single one may match by chance


def _read_again(tokenizer: Tokenizer, original: Encode, tokens: list[int]) -> tuple[list[int], list[int]]:
    """A chunk's text, by each tokenizer. What both cut alike keeps its tokens."""
    vocabulary = tokenizer.vocabulary
    ours = list[int]()
    theirs = list[int]()
    for is_control, group in groupby(tokens, lambda token: vocabulary.types[token] == TokenType.CONTROL):
        run = [*group]
        pair = run, run
        if not is_control:
            text = "".join(map(Detokenizer(vocabulary), run))
            text = text.lstrip(" ") if vocabulary.add_space_prefix else text
            again = tokenizer.encode(text, parse_control=True), original(text)
            pair = pair if again[0] == again[1] else again
        ours = ours + pair[0]
        theirs = theirs + pair[1]
    return ours, theirs


def _matches(ours: list[int], theirs: list[int], scored: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Pairs of matching positions, for the `scored` positions of `theirs` that `ours` has too."""
    wanted = set(scored)
    for a, b, size in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        if size >= _SHORTEST_MATCH:
            yield from ((a + i, b + i) for i in range(size) if a + i and b + i in wanted)


def _paired(passage: Passage, tokenizer: Tokenizer, original: Encode, longest: int) -> Passage | None:
    tokens = passage.tokens.tolist()
    if min(tokens) < 0:  # it has an image
        return passage
    if passage.text is None:
        ours, theirs = _read_again(tokenizer, original, tokens)
    else:
        ours = tokenizer.with_prefix(tokenizer.encode(passage.text, parse_control=True))
        theirs = tokens
    if ours[: len(theirs)] == theirs == tokens:
        return passage
    ours = ours[:longest]
    theirs = theirs[:longest]
    scored = (at for run in passage.scored for at in range(len(theirs))[run])
    pairs = [*_matches(ours, theirs, scored)]
    if not pairs:
        return None
    own, other = ([slice(at, at + 1) for at in side] for side in zip(*pairs, strict=True))
    return Passage(
        np.array(ours[: own[-1].stop]), own, original=Passage(np.array(theirs[: other[-1].stop]), other)
    )


def with_originals(
    passages: list[Passage], tokenizer: Tokenizer, original: Encode, longest: int
) -> list[Passage]:
    """Chats come with the checkpoint's tokens, and chunks with llama.cpp's."""
    paired = [*filter(None, (_paired(each, tokenizer, original, longest) for each in passages))]
    if not paired:
        raise InputError(
            "llama.cpp and the checkpoint cut the text so differently that no prediction can be compared",
            "Give another text.",
        )
    if len(paired) < len(passages):
        log.warning(
            f"{len(passages) - len(paired)} of {len(passages)} passages are not scored, since llama.cpp and "
            "the checkpoint cut them so differently that no prediction can be compared"
        )
    return paired
