"""Which checkpoints are rerankers, and what their files need for llama.cpp to join a query and a passage."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggufsmith.arch.config import Config
from ggufsmith.arch.parts.pooling import Ranker
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.convert.card import CARD
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.pairs import RERANK_TEMPLATE
from ggufsmith.tokenizer.vocabulary import WORDPIECE, Vocabulary

_SCORING = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|Rerank|Ranking")
_QWENS_NAME = re.compile(rb"(?im)^(#|base_model:\s*-?) *(Qwen/)?Qwen3-Reranker")
# The prompt that Qwen3-Reranker was trained on, with the default instruction of its model card.
_QWENS_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def _is_qwens(folders: Sequence[Path], hub_ids: Sequence[str]) -> bool:
    """Its config is a plain language model's, so only its id or its card's heading or base tells."""
    cards = (path.read_bytes() for folder in folders if (path := folder / CARD).is_file())
    return any("qwen3-reranker" in id.lower() for id in hub_ids) or any(map(_QWENS_NAME.search, cards))


def is_reranker(
    ranker: Ranker | None, whole: Config, hf_class: str, folders: Sequence[Path], hub_ids: Sequence[str]
) -> bool:
    """It refuses any other model with a head of its own."""
    scores_a_pair = hf_class.endswith("ForSequenceClassification") and (
        whole.count("num_labels", len(whole.section("id2label")) or 2) == 1
    )
    if ranker and not ranker.answers and scores_a_pair:
        return True
    if ranker and ranker.answers and (scores_a_pair or hf_class.endswith("ForCausalLM")):  # noqa: SIM102
        if _is_qwens(folders, hub_ids):
            return True
    if _SCORING.search(hf_class):
        raise UnsupportedError(
            f"{whole.label} describes a classifier or reranker, {hf_class}, whose head is not converted",
            "Rerankers with one label are, of BERT, RoBERTa, XLM-RoBERTa and ModernBERT, and Qwen3-Reranker.",
        )
    return False


def answer_ids(ranker: Ranker, vocabulary: Vocabulary, label: str) -> list[int]:
    if lacking := [answer for answer in ranker.answers if answer not in vocabulary.tokens]:
        raise InputError(
            f"{label} is a reranker without a token for {lacking[0]!r}", "Restore its tokenizer."
        )
    return [*map(vocabulary.tokens.index, ranker.answers)]


def for_pairs(ranker: Ranker, vocabulary: Vocabulary, config: Config) -> tuple[Vocabulary, list[Difference]]:
    """llama.cpp ends each of the two texts with an EOS, unless there is a template."""
    if ranker.answers:
        return replace(vocabulary, templates={**vocabulary.templates, RERANK_TEMPLATE: _QWENS_PROMPT}), []
    end = vocabulary.special_id("seperator" if vocabulary.model == WORDPIECE else "eos")
    ids = {**vocabulary.special_ids, "eos": end, "seperator": end}
    vocabulary = replace(vocabulary, special_ids=ids, add_eos=True, add_sep=ranker.separated)
    if not ranker.typed or config.count("type_vocab_size", 2) == 1:
        return vocabulary, []
    text = "llama.cpp gives a passage the token type of its query, which changes the scores and their order."
    return vocabulary, [Difference("type_vocab_size", text, settings={"query_end": end})]
