"""The prompt in which a language model is given a query and a passage to score.

llama.cpp takes it as plain text, with {query} and {document} as placeholders.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import InputError
from ggufsmith.convert.sentence_modules import SentenceModules
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.chat import Chat, render_chat
from ggufsmith.tokenizer.pairs import RERANK_TEMPLATE
from ggufsmith.tokenizer.vocabulary import Vocabulary

_QUERY = "{query}"
_DOCUMENT = "{document}"
_INSTRUCTION = "{instruction}"
_PAIR_ROLES = re.compile(r"""(?s)(?=.*["']query["'])(?=.*["']document["'])""")
_AWKWARD_TEXT = 'A "quoted" <é>\nline'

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


def _has_both_placeholders(prompt: str) -> bool:
    return _QUERY in prompt and _DOCUMENT in prompt


def pair_templates(templates: Mapping[str, str]) -> list[str]:
    """The chat templates that are written for a query and a passage, as llama.cpp's or as Jinja."""
    if _has_both_placeholders(templates.get(RERANK_TEMPLATE, "")):
        return [templates[RERANK_TEMPLATE]]
    return [template for template in templates.values() if _PAIR_ROLES.match(template)]


def _from_template(
    label: str, vocabulary: Vocabulary, template: str, settings: Config, instruction: str
) -> tuple[str, list[Difference]]:
    """The prompt that a chat template prints, given a message for each text as by sentence-transformers."""
    vocabulary = replace(vocabulary, templates={"default": template})

    def render(query: str, document: str) -> str:
        turns = {"system": instruction and _INSTRUCTION, "query": query, "document": document}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        chat = Chat(messages, settings.values)
        text = render_chat(vocabulary, chat, prompt_reply=settings.flag("add_generation_prompt"))
        return text.replace(_INSTRUCTION, instruction)

    hint = "Restore its chat template, which prints the messages of the roles `query` and `document`."
    try:
        prompt = render(_QUERY, _DOCUMENT)
        awkward = render(_AWKWARD_TEXT, _AWKWARD_TEXT)
    except InputError as error:
        raise InputError(f"{label} is a reranker, and {error}", hint) from error
    if not _has_both_placeholders(prompt):
        raise InputError(f"{label} is a reranker, and its chat template drops the query or the passage", hint)
    if awkward == prompt.replace(_QUERY, _AWKWARD_TEXT).replace(_DOCUMENT, _AWKWARD_TEXT):
        return prompt, []
    text = "Its template changes the query or the passage, and llama.cpp inserts them as they are."
    return prompt, [Difference("chat_template", text)]


def rerank_prompt(
    label: str, family: str, vocabulary: Vocabulary, sentence: SentenceModules
) -> tuple[str, list[Difference]]:
    """The prompt that the checkpoint's files state, or else the one that is usual for its family."""
    modalities = sentence.inputs.section("modality_config")
    if modalities and "message" not in modalities:
        text = "sentence-transformers tokenizes the query and the passage apart, and llama.cpp together."
        joined = sentence.default_prompt + _QUERY + _DOCUMENT
        return joined, [Difference("modality_config", text, tolerated=True)]

    processing = Config(sentence.inputs.label, sentence.inputs.section("processing_kwargs"))
    settings = Config(processing.label, processing.section("chat_template"))
    templates = pair_templates(vocabulary.templates)
    if modalities:  # sentence-transformers then uses this template, whatever it was written for
        chosen = str(settings.values.get("chat_template", "default"))
        templates = [vocabulary.templates.get(chosen, chosen)]
    else:
        settings = settings.plus({"add_generation_prompt": True})
    if templates and _has_both_placeholders(templates[0]):
        return templates[0], []
    if templates:
        return _from_template(label, vocabulary, templates[0], settings, sentence.default_prompt)

    usual, instruction = _USUAL_PROMPTS[family]
    text = (
        "The checkpoint states no prompt for a query and a passage, so the file has that of Qwen's reranker."
    )
    prompt = usual.replace(_INSTRUCTION, sentence.default_prompt or instruction)
    return prompt, [Difference("chat_template", text, tolerated=True)]
