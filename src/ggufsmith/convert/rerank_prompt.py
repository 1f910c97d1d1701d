"""The prompt in which a language model is given a query and a passage to score.

llama.cpp takes it as plain text, with {query} and {document} as placeholders.
"""

import re
from collections.abc import Mapping

from ggufsmith.base.errors import OptionError
from ggufsmith.convert.sentence_modules import SentenceModules
from ggufsmith.convert.sentence_prompts import INSTRUCTION, stated_prompt
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.pairs import RERANK_TEMPLATE
from ggufsmith.tokenizer.vocabulary import Vocabulary

_QUERY = "{query}"
_DOCUMENT = "{document}"
_PLACEHOLDERS = {"query": _QUERY, "document": _DOCUMENT}
_PAIR_ROLES = re.compile(r"""(?s)(?=.*["']query["'])(?=.*["']document["'])""")

_QWENS_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
# By family, the prompt that Qwen trained its own reranker on, and its default instruction.
_USUAL_PROMPTS = {
    "qwen3": (
        _QWENS_OPENING + "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "Given a web search query, retrieve relevant passages that answer the query",
    ),
    "qwen3vl": (
        _QWENS_OPENING + "<Instruct>: {instruction}<Query>:{query}\n<Document>:{document}<|im_end|>\n"
        "<|im_start|>assistant\n",
        "Given a search query, retrieve relevant candidates that answer the query.",
    ),
}


def has_both_placeholders(prompt: str) -> bool:
    return _QUERY in prompt and _DOCUMENT in prompt


def pair_templates(templates: Mapping[str, str]) -> list[str]:
    """The chat templates that are written for a query and a passage, as llama.cpp's or as Jinja."""
    if has_both_placeholders(templates.get(RERANK_TEMPLATE, "")):
        return [templates[RERANK_TEMPLATE]]
    return [template for template in templates.values() if _PAIR_ROLES.match(template)]


def rerank_prompt(
    label: str, family: str, vocabulary: Vocabulary, sentence: SentenceModules
) -> tuple[str, list[Difference]]:
    """The prompt that the checkpoint's files state, or else the one that is usual for its family."""
    subject = f"{label} is a reranker"
    if sentence.takes_messages:  # sentence-transformers then uses its template, whatever that was written for
        return stated_prompt(subject, vocabulary, sentence, _PLACEHOLDERS)
    if sentence.modalities.values:
        text = "sentence-transformers tokenizes the query and the passage apart, and llama.cpp together."
        adds_tokens = vocabulary.add_bos or vocabulary.add_eos  # to each of the two
        joined = sentence.default_prompt + _QUERY + _DOCUMENT
        return joined, [Difference("modality_config", text, tolerated=not adds_tokens)]

    for template in pair_templates(vocabulary.templates):
        if has_both_placeholders(template):
            return template, []
        return stated_prompt(subject, vocabulary, sentence, _PLACEHOLDERS, template)

    if family not in _USUAL_PROMPTS:
        raise OptionError(
            f"{subject}, and states no prompt for a query and a passage",
            "Give the one that it was trained on, with --rerank-prompt.",
        )
    usual, instruction = _USUAL_PROMPTS[family]
    text = (
        "The checkpoint states no prompt for a query and a passage, so the file has that of Qwen's reranker."
    )
    prompt = usual.replace(INSTRUCTION, sentence.default_prompt or instruction)
    return prompt, [Difference("chat_template", text, tolerated=True)]
