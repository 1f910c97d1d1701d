"""What a reranker's file needs, for llama.cpp to join a query and a passage and to score them."""

from dataclasses import replace

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.parts.pooling import FoldedRanker, Ranker
from ggufsmith.arch.views import join_rows
from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.convert.folded_head import with_folded_head
from ggufsmith.convert.purpose import Purpose
from ggufsmith.convert.rerank_prompt import rerank_prompt
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import RERANK_TEMPLATE
from ggufsmith.tokenizer.vocabulary import WORDPIECE, Vocabulary


def _token_id(vocabulary: Vocabulary, token: str, label: str) -> int:
    """The id of a token that is given as the vocabulary spells it, or as text."""
    if token in vocabulary.tokens:
        return vocabulary.tokens.index(token)
    ids = Tokenizer(vocabulary.to_metadata()).encode(token, parse_control=True)
    if len(ids) != 1:
        raise OptionError(
            f"--answer-token {token!r} is {len(ids)} tokens in {label}",
            "Give one token, as text or as tokenizer.json spells it.",
        )
    return ids[0]


def answer_ids(ranker: Ranker, vocabulary: Vocabulary, purpose: Purpose, label: str) -> list[int]:
    """The tokens for a relevant passage and for an irrelevant one. A model that is scored by the first alone
    has that one twice."""
    if answers := purpose.given.answers:
        return [_token_id(vocabulary, token, label) for token in (answers[0], answers[-1])]
    for module in purpose.sentence.of_kind("LogitScore"):
        config = module.config()
        keys = "true_token_id", "false_token_id" if config.has("false_token_id") else "true_token_id"
        for key in keys:
            index = config.values.get(key)
            if type(index) is not int or not 0 <= index < len(vocabulary.tokens):
                raise config.invalid(key, "the id of a token")
        return [config.values[key] for key in keys]
    if isinstance(ranker, FoldedRanker):
        raise OptionError(
            f"{label} is a reranker, and does not say which tokens it is scored by",
            "Name them with --answer-token: first the one for a relevant passage.",
        )
    if lacking := [answer for answer in ranker.answers if answer not in vocabulary.tokens]:
        raise InputError(
            f"{label} is a reranker without a token for {lacking[0]!r}", "Restore its tokenizer."
        )
    return [*map(vocabulary.tokens.index, ranker.answers)]


def scoring_tensors(
    label: str, tensors: dict[str, LazyTensor], answers: list[int], *, wide: bool
) -> dict[str, LazyTensor]:
    """A reranker's tensors, without the head from which it took the rows of its `answers`. llama.cpp gives
    the softmax of two logits, so a lone answer is set against zero, which gives its sigmoid."""
    if Role.RANK_OUTPUT.tensor() not in tensors:
        return with_folded_head(label, tensors, answers, wide=wide)
    tensors = {name: tensor for name, tensor in tensors.items() if name != Role.OUTPUT.tensor()}
    if len(set(answers)) == 1:
        head = tensors[Role.RANK_OUTPUT.tensor()]
        first = replace(head, shape=(1, head.columns))
        zeros = replace(first, read=lambda start, stop: np.zeros((1, head.row_bytes), np.uint8))
        tensors[Role.RANK_OUTPUT.tensor()] = join_rows([first, zeros], head.shape)
    return tensors


def for_pairs(
    label: str, family: Family, vocabulary: Vocabulary, config: Config, purpose: Purpose
) -> tuple[Vocabulary, list[Difference]]:
    """The vocabulary with which llama.cpp joins a pair as the model expects. It ends each of the two texts
    with an EOS, unless there is a template."""
    ranker = family.stream.ranker
    assert ranker
    if ranker.answers:
        prompt = purpose.given.prompt
        differences: list[Difference] = []
        if prompt is None:
            prompt, differences = rerank_prompt(label, family.name, vocabulary, purpose.sentence)
        return replace(vocabulary, templates={**vocabulary.templates, RERANK_TEMPLATE: prompt}), differences
    end = vocabulary.special_id("seperator" if vocabulary.model == WORDPIECE else "eos")
    ids = {**vocabulary.special_ids, "eos": end, "seperator": end}
    vocabulary = replace(vocabulary, special_ids=ids, add_eos=True, add_sep=ranker.separated)
    if not ranker.typed or config.count("type_vocab_size", 2) == 1:
        return vocabulary, []
    text = "llama.cpp gives a passage the token type of its query, which changes the scores and their order."
    return vocabulary, [Difference("type_vocab_size", text, settings={"query_end": end})]
