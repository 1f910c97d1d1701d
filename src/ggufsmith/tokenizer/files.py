"""Which file holds a checkpoint's tokens, and the two forms that are plain lists."""

from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import read_json, read_text, refuse_stand_in
from ggufsmith.tokenizer.json_file import BERT_TOKENS, library_encoder, read_tokenizer_json
from ggufsmith.tokenizer.merging import Encode
from ggufsmith.tokenizer.sentencepiece_file import read_sentencepiece
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.stored import Context, StoredTokenizer
from ggufsmith.tokenizer.tekken_file import read_tekken
from ggufsmith.tokenizer.tiktoken_file import is_tiktoken, read_tiktoken
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, WORDPIECE

# Without a tokenizer.json, the split rule is in transformers' class.
_RULE_OF_CLASS = {"Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}


def _read_model(path: Path, context: Context) -> StoredTokenizer:
    return (read_tiktoken if is_tiktoken(path) else read_sentencepiece)(path, context)


def _read_byte_level(path: Path, context: Context) -> StoredTokenizer:
    ids = read_json(path)
    merges_file = path.with_name("merges.txt")
    refuse_stand_in(merges_file)
    merges = [line for line in read_text(merges_file).split("\n") if line and not line.startswith("#version")]
    rule = _RULE_OF_CLASS.get(str(context.options.get("tokenizer_class")).removesuffix("Fast"), "gpt-2")

    def original() -> Encode:
        from tokenizers import Regex, Tokenizer, models, pre_tokenizers

        tokenizer = Tokenizer(models.BPE(ids, [merge.partition(" ")[::2] for merge in merges]))
        patterns = split_rule(context.split_rule or rule).patterns
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        encode = library_encoder(tokenizer)
        space = " " if context.options.get("add_prefix_space") else ""
        return lambda text: encode(space + text)

    return StoredTokenizer(BYTE_LEVEL, {index: token for token, index in ids.items()}, original, rule, merges)


def _read_wordpiece(path: Path, context: Context) -> StoredTokenizer:
    tokens = read_text(path).removesuffix("\n").split("\n")

    def original() -> Encode:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        ids = {token: index for index, token in enumerate(tokens)}
        unknown = context.spelling("unk_token") or BERT_TOKENS["unk_token"]
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=context.options.get("tokenize_chinese_chars", True),
            strip_accents=context.options.get("strip_accents"),
            lowercase=context.options.get("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return library_encoder(tokenizer)

    stored = StoredTokenizer(WORDPIECE, dict(enumerate(tokens)), original, defaults=BERT_TOKENS)
    stored.fold(context.options.get("do_lower_case", True), context.options.get("strip_accents"))
    return stored


# tokenizer.json comes first, as in transformers.
READERS = {
    "tokenizer.json": read_tokenizer_json,
    "tokenizer.model": _read_model,
    "vocab.json": _read_byte_level,
    "vocab.txt": _read_wordpiece,
    "tiktoken.model": read_tiktoken,
    "*.tiktoken": read_tiktoken,
    "tekken.json": read_tekken,
}


def read_stored_tokenizer(folder: Path, context: Context) -> StoredTokenizer:
    for pattern, read in READERS.items():
        for path in sorted(folder.glob(pattern)):
            refuse_stand_in(path)
            return read(path, context)
    raise InputError(
        f"{folder} has no tokenizer.json, tokenizer.model, vocab.json, vocab.txt, tekken.json "
        "or tiktoken file",
        "Copy the tokenizer's files from the model that this one was trained from.",
    )
