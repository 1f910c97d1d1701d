"""A chat as text, for looking at what a model's template does."""

from collections.abc import Mapping, Sequence

from ggufsmith.base.errors import InputError
from ggufsmith.tokenizer.vocabulary import Vocabulary


def render_chat(vocabulary: Vocabulary, messages: Sequence[Mapping[str, str]], *, prompt_reply: bool) -> str:
    from ggufsmith.tokenizer.templates import compile_template  # Jinja is slow to import

    ends = {"bos", "eos"} & vocabulary.special_ids.keys()
    tokens = {f"{end}_token": vocabulary.tokens[vocabulary.special_id(end)] for end in ends}
    try:
        return compile_template(vocabulary.templates["default"]).render(
            tokens, messages=messages, add_generation_prompt=prompt_reply
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(f"the chat template fails: {error}") from error
