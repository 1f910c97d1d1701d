"""What sentence-transformers makes of texts by a chat template, as plain text with placeholders."""

from collections.abc import Mapping
from dataclasses import replace

from ggufsmith.base.errors import InputError
from ggufsmith.convert.sentence_modules import SentenceModules
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.chat import Chat, render_chat, render_in_parts
from ggufsmith.tokenizer.vocabulary import Vocabulary

INSTRUCTION = "{instruction}"
_AWKWARD_TEXT = 'A "quoted" <é>\nline'


def stated_prompt(
    subject: str,
    vocabulary: Vocabulary,
    sentence: SentenceModules,
    placeholders: Mapping[str, str],
    template: str | None = None,
) -> tuple[str, list[Difference]]:
    """The prompt for a message of each role in `placeholders`, after the model's default instruction.

    The template is the one that sentence-transformers' files choose, unless one is given.
    """
    settings = sentence.template_settings
    if template is None:
        chosen = str(settings.values.get("chat_template", "default"))
        template = vocabulary.templates.get(chosen, chosen)
    else:
        settings = settings.plus({"add_generation_prompt": True})
    vocabulary = replace(vocabulary, templates={"default": template})
    instruction = sentence.default_prompt
    rendered = render_in_parts if sentence.has_structured_messages else render_chat

    def render(texts: Mapping[str, str]) -> str:
        turns = {"system": instruction and INSTRUCTION, **texts}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        chat = Chat(messages, settings.values)
        text = rendered(vocabulary, chat, prompt_reply=settings.flag("add_generation_prompt"))
        return text.replace(INSTRUCTION, instruction)

    roles = " and ".join(f"`{role}`" for role in placeholders)
    inputs = "the query or the passage" if "query" in placeholders else "the text"
    hint = f"Restore its chat template, which prints the messages of {roles}."
    try:
        prompt = render(placeholders)
        awkward = render(dict.fromkeys(placeholders, _AWKWARD_TEXT))
    except InputError as error:
        raise InputError(f"{subject}, and {error.message}", hint) from error
    expected = prompt
    for placeholder in placeholders.values():
        if placeholder not in prompt:
            raise InputError(f"{subject}, and its chat template drops {inputs}", hint)
        expected = expected.replace(placeholder, _AWKWARD_TEXT)
    if awkward == expected:
        return prompt, []
    return prompt, [Difference("chat_template", f"Its template changes {inputs}, and the file's cannot.")]
