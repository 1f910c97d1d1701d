"""A working tokenizer, made from GGUF metadata alone, so that it gives llama.cpp's ids."""

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.tokenizer.pieces import MODELS
from ggufsmith.tokenizer.special import SpecialTokens
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, GEMMA4, SENTENCEPIECE, WORDPIECE, Vocabulary

# llama.cpp ends a text at these fill-in-the-middle tokens. Where no key gives one, it goes by the spelling.
_FIM_ENDINGS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def _fim_ending_ids(metadata: Metadata, vocabulary: Vocabulary) -> set[int]:
    ids = set()
    for name, spellings in _FIM_ENDINGS.items():
        stated = metadata.find(f"tokenizer.ggml.{name}_token_id", int)
        if stated is not None and 0 <= stated < len(vocabulary.tokens):
            ids.add(stated)
        else:
            ids |= {index for index, token in enumerate(vocabulary.tokens) if token in spellings}
    return ids


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        self.vocabulary = vocabulary = Vocabulary.from_metadata(metadata)
        model = vocabulary.model
        if model not in MODELS:
            raise UnsupportedError(
                f"the tokenizer model {model!r} is not supported", f"These are: {', '.join(MODELS)}."
            )
        key = "tokenizer.ggml.metaspace.prepend_scheme"
        if model in (BYTE_LEVEL, GEMMA4) and (scheme := metadata.read(key, str, "never")) != "never":
            raise UnsupportedError(f"{key} = {scheme!r} is not supported")
        self._encode = MODELS[model](vocabulary)
        self._special = SpecialTokens(vocabulary)
        add_bos = vocabulary.add_bos
        if add_bos is None:
            is_byte_level = model == BYTE_LEVEL
            add_bos = split_rule(vocabulary.split_rule).adds_bos if is_byte_level else model == SENTENCEPIECE
        self.prefix = [vocabulary.special_id("bos")] if add_bos or model in (GEMMA4, WORDPIECE) else []
        last = "seperator" if model == WORDPIECE else "eos"
        self.suffix = [vocabulary.special_id(last)] if vocabulary.add_eos or model == WORDPIECE else []
        ids = vocabulary.special_ids
        self.stop_ids = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
        self.ending_ids = self.stop_ids | self._special.ending_ids | _fim_ending_ids(metadata, vocabulary)

    def encode(self, text: str, *, parse_control: bool = False) -> list[int]:
        """The ids of a text, without BOS or EOS.

        A control token's spelling is plain text unless `parse_control`.
        """
        ids = []
        for part in self._special.split(text, parse_control):
            ids += [part] if isinstance(part, int) else self._encode(part)
        return ids

    def with_prefix(self, ids: list[int]) -> list[int]:
        """Adds the model's BOS, unless a chat template has put it there."""
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids
