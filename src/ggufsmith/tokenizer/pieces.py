"""The two ways of cutting plain text into tokens, as llama.cpp does them."""

import heapq
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from ggufsmith.base.errors import InputError
from ggufsmith.base.waiting import interruptibly
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.vocabulary import SPACE, Vocabulary

_LONG_TEXT = 100_000


class ByteLevel:
    def __init__(self, vocabulary: Vocabulary) -> None:
        from tokenizers import Regex, Tokenizer, models, pre_tokenizers

        rule = split_rule(vocabulary.split_rule)
        ids = {token: index for index, token in enumerate(vocabulary.tokens)}
        pairs = (merge.partition(" ")[::2] for merge in vocabulary.merges)
        merges = [
            (left, right) for left, right in pairs if left in ids and right in ids and left + right in ids
        ]
        self._tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words))
        splits = [
            pre_tokenizers.Split(Regex(pattern), "isolated")
            for pattern in rule.approximation or rule.patterns
        ]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    def __call__(self, text: str) -> list[int]:
        def encode() -> list[int]:  # the batch form releases the GIL
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

        return interruptibly(encode) if len(text) > _LONG_TEXT else encode()


class SentencePiece:
    """Joins the neighbours that make the best-scored token, leftmost first, until none make one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = {token: index for index, token in enumerate(vocabulary.tokens)}
        self._joinable = {pair for token in vocabulary.tokens for pair in pairwise(token)}
        self._cached = lru_cache(1 << 16)(self._encode_run)

    def __call__(self, text: str) -> list[int]:
        text = (" " * self._vocabulary.add_space_prefix + text).replace(" ", SPACE)
        # No merge crosses two characters that no token has side by side.
        cuts = (index for index, pair in enumerate(pairwise(text), 1) if pair not in self._joinable)
        return [
            token
            for start, stop in pairwise([0, *cuts, len(text)])
            for token in self._cached(text[start:stop])
        ]

    def _encode_run(self, text: str) -> list[int]:
        ends = list(range(1, len(text) + 1))  # of the piece that starts here; 0 once it is absorbed
        before = list(range(-1, len(text)))
        queue: list[tuple[float, int, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (right := ends[left]) < len(text):
                token = self._ids.get(text[left : ends[right]])
                if token is not None:
                    heapq.heappush(queue, (-self._vocabulary.scores[token], left, right, ends[right]))

        for start in range(len(text)):
            offer(start)
        while queue:
            _, left, right, end = heapq.heappop(queue)
            if ends[left] == right and ends[right] == end:
                ends[left], ends[right], before[end] = end, 0, left
                offer(before[left])
                offer(left)
        return [token for start, end in enumerate(ends) if end for token in self._spell(text[start:end])]

    def _spell(self, piece: str) -> Iterator[int]:
        for token in [piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()]:
            if token not in self._ids:
                raise InputError(
                    f"the tokenizer has no token and no byte tokens for {piece!r}",
                    "llama.cpp fails on such text too. Remove that character.",
                )
            yield self._ids[token]
