"""The tokens that are found in a text by their spelling, before the rest of it is cut."""

from collections import defaultdict

from gguf import TokenType

from ggufsmith.tokenizer.vocabulary import PHI3_KEEP_SPACE, Vocabulary

# llama.cpp gives these their type by name, whatever the file says.
ALWAYS_CONTROL = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_turn>", "<end_of_utterance>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "<|eot|>", "[e~[", "<|ifm|im_end|>"),
)
ALWAYS_USER_DEFINED = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>")
_WHITESPACE = " \t\n\v\f\r"


def _types_by_name(tokens: set[str]) -> dict[str, int]:
    types: dict[str, int] = dict.fromkeys(ALWAYS_CONTROL, TokenType.CONTROL)
    types |= dict.fromkeys(ALWAYS_USER_DEFINED, TokenType.USER_DEFINED)
    if tokens & {"<|call|>", "<|calls|>"} and tokens & {"<|return|>", "<|flush|>"}:
        types["<|end|>"] = TokenType.USER_DEFINED
    if "<|tool_response>" in tokens:
        types["</s>"] = TokenType.NORMAL
    return types


class SpecialTokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._strips_after = vocabulary.strips_after_special
        self._strips_before = vocabulary.strips_before
        named = _types_by_name(set(ALWAYS_CONTROL).intersection(vocabulary.tokens))
        types = list(map(named.get, vocabulary.tokens, vocabulary.types))
        spelled = (TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNKNOWN)
        # Those that are control tokens by their names also end a text.
        ends = {token for token, type in named.items() if type == TokenType.CONTROL}
        self.ending_ids = {index for index, token in enumerate(vocabulary.tokens) if token in ends}
        # Grouped by their first characters, since thousands may share them.
        self._groups: dict[str, list[tuple[str, int, bool]]] = defaultdict(list)
        for index, type in enumerate(types):
            if type in spelled and (token := vocabulary.tokens[index]):
                self._groups[token[:4]].append((token, index, type != TokenType.USER_DEFINED))

    def split(self, text: str, parse_control: bool) -> list[str | int]:
        """Plain texts and ids. Where two spellings overlap, the longer wins."""
        present = [
            (token, index)
            for start, group in self._groups.items()
            if start in text
            for token, index, is_control in group
            if (parse_control or not is_control) and token in text
        ]
        parts: list[str | int] = [text]
        for token, index in sorted(present, key=lambda entry: -len(entry[0].encode())):
            whole = parts
            parts = []
            for part in whole:
                if isinstance(part, int) or token not in part:
                    parts.append(part)
                    continue
                first, *rest = self._texts_around(token, part)
                parts.append(first)
                for after in rest:
                    parts += index, after
        return [part for part in parts if part != ""]

    def _texts_around(self, token: str, text: str) -> list[str]:
        """The texts around each occurrence of a token, less the whitespace that the token swallows."""
        texts = text.split(token)
        if token == self._strips_before:
            texts[:-1] = [before.rstrip(_WHITESPACE) for before in texts[:-1]]
        if self._strips_after and token not in PHI3_KEEP_SPACE:
            texts[1:] = [after.lstrip(_WHITESPACE) for after in texts[1:]]
        return texts
