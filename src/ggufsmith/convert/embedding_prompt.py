"""The prompt in which an embedder reads a text, where sentence-transformers applies a chat template."""

from dataclasses import replace

from ggufsmith.convert.sentence_modules import SentenceModules
from ggufsmith.convert.sentence_prompts import stated_prompt
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.embedding_prompt import EMBED_TEMPLATE, TEXT
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.vocabulary import Vocabulary


def for_embedding(
    label: str, vocabulary: Vocabulary, sentence: SentenceModules
) -> tuple[Vocabulary, list[Difference]]:
    """The vocabulary with the embedder's prompt, and with the tokens that open and close that prompt.

    transformers adds such tokens to a rendered chat only in a multimodal processor, and then only if the
    chat does not begin with a BOS.
    """
    if not sentence.takes_messages:
        return vocabulary, []
    prompt, differences = stated_prompt(f"{label} is an embedder", vocabulary, sentence, {"user": TEXT})
    bos = vocabulary.tokens[vocabulary.special_ids["bos"]] if "bos" in vocabulary.special_ids else ""
    if bos and prompt.startswith(bos):
        prompt = prompt.removeprefix(bos)
        vocabulary = replace(vocabulary, add_bos=True, add_eos=False)
    elif not sentence.is_multimodal:
        vocabulary = replace(vocabulary, add_bos=False, add_eos=False)
        tokenizer = Tokenizer(vocabulary.to_metadata())
        if tokenizer.prefix or tokenizer.suffix:
            text = "llama.cpp puts special tokens around each text, and the model's chat template does not."
            differences.append(Difference("add_bos_token", text, followed=False))
    if prompt == TEXT:
        return vocabulary, differences
    text = f"llama.cpp embeds a text as it is given, so a client must send {prompt!r}."
    differences.append(Difference("chat_template", text, tolerated=True))
    return replace(vocabulary, templates={**vocabulary.templates, EMBED_TEMPLATE: prompt}), differences
