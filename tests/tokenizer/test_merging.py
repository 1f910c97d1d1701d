import itertools
import random

import pytest
from tokenizers import models

from ggufsmith.tokenizer.merging import merged


@pytest.mark.parametrize("seed", range(20))
def test_merging_by_windows_is_exact_whatever_the_order_of_merges(seed):
    chance = random.Random(seed)
    tokens = ["".join(letters) for size in range(1, 6) for letters in itertools.product("ab", repeat=size)]
    pairs = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    pairs = chance.sample(pairs, 150)
    theirs = models.BPE({token: index for index, token in enumerate(tokens)}, pairs)
    word = "".join(chance.choices(["a", "b", "ab", "a" * 50], [20, 20, 5, 1], k=500))
    ranks = {" ".join(pair): rank for rank, pair in enumerate(pairs)}
    assert merged(word, ranks, " ") == [token.value for token in theirs.tokenize(word)]
