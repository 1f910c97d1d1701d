"""Small real tokenizers, trained on the spot."""

import base64
import functools
import io
import json
import re
import string
from collections import Counter

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, BertTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from ggufsmith.tokenizer.huggingface import read_tokenizer
from support.texts import HARD, PROSE

VOCABULARY = 1024
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# As the models' tokenizer.json files spell them.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN35 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
O200K = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
_CASED = r"\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-ώᾀ-ᾴᾶ-ᾼιῂ-ῄῆ-ῌῐ-ΐῖ-Ίῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤΩℨK-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻𐲀-𐲲𐳀-𐳲𑢠-𑣟𞤀-𞥃]+"  # noqa: E501
_DEEPSEEK_V3 = "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"  # noqa: E501

_DIGITS = pre_tokenizers.Digits(individual_digits=True)
_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_STEPS = {
    "gpt-2": [_GPT2],
    "smollm": [_DIGITS, _GPT2],
    "llama-bpe": [LLAMA3, _BYTES],
    "dbrx": [LLAMA3, _BYTES],
    "qwen2": [QWEN2, _BYTES],
    "seed-coder": [QWEN2.replace(r"]+[\r\n]*", r"\r\n]+"), _BYTES],
    "qwen35": [QWEN35, _BYTES],
    "tekken": [TEKKEN, _BYTES],
    "gpt-4o": [O200K, _BYTES],
    "falcon": [pre_tokenizers.Punctuation("contiguous"), _GPT2, pre_tokenizers.Digits(), "[0-9][0-9][0-9]"],
    "bloom": [" ?[^(\\s|[.,!?…。，、।۔،])]+", _BYTES],
    "deepseek-llm": [
        "[\r\n]",
        _CASED,
        "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+$",
        "[一-龥ࠀ-一가-퟿]+",
        _DIGITS,
        _BYTES,
    ],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGITS, _BYTES],
    "deepseek-v3": [r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", _DEEPSEEK_V3, _BYTES],
}
RULES = tuple(_STEPS)
_SAME_AS = {
    **dict.fromkeys(("phi-2", "mpt", "olmo"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "codeshell"), "smollm"),
    "lfm2": "llama-bpe",
    "stablelm2": "qwen2",
}
_LINES = PROSE[:60_000].splitlines()


def _pre_tokenizer(rule):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(step), "isolated") if isinstance(step, str) else step
            for step in _STEPS.get(rule, [rule, _BYTES])
        ]
    )


@functools.cache
def _trained_merges(rule=None):
    """Merges that are by default trained without any split, so that they cross every boundary and a wrong
    rule shows.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = _pre_tokenizer(rule) if rule else _BYTES
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 1,
        special_tokens=["<|begin|>", "<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(_LINES + HARD * 30, trainer)
    return tokenizer.to_str()


def save_byte_level(folder, rule):
    # llama.cpp's forms of these two count on a vocabulary that was trained under them.
    trained = _trained_merges(rule) if rule in ("falcon", "deepseek-llm") else _trained_merges()
    tokenizer = Tokenizer.from_str(trained)
    tokenizer.pre_tokenizer = _pre_tokenizer(rule)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<tool>"])
    if rule in ("llama-bpe", "tekken"):
        tokenizer.model.ignore_merges = True
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|begin|> $A", special_tokens=[("<|begin|>", 0)]
        )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|begin|>", eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)


@functools.cache
def _trained_pieces(**options):
    model = io.BytesIO()
    usual = {
        "model_type": "bpe",
        "vocab_size": VOCABULARY,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "split_digits": True,
    }
    options = {key: list(value) if type(value) is tuple else value for key, value in options.items()}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES), model_writer=model, minloglevel=2, **usual | options
    )
    return model.getvalue()


def save_sentencepiece(folder, form, **training):
    """Saves a SentencePiece tokenizer.

    `form` is the one file that holds the pieces: tokenizer.model or tokenizer.json.
    """
    (folder / "tokenizer.model").write_bytes(_trained_pieces(**training))
    options = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    if form == "tokenizer.json":
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink(missing_ok=True)


def _save_phi3(folder):
    save_sentencepiece(folder, "tokenizer.json", vocab_size=VOCABULARY - 3)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    markers = [AddedToken(token, rstrip=True, special=True) for token in ("<|turn|>", "<|end|>")]
    tokenizer.add_tokens([AddedToken("<|endoftext|>", special=True), *markers])
    tokenizer.save_pretrained(folder)


def _save_unigram(folder):
    options = {
        "byte_fallback": False,
        "normalization_rule_name": "nmt_nfkc",
        "remove_extra_whitespaces": True,
    }
    save_sentencepiece(folder, "tokenizer.model", model_type="unigram", vocab_size=800, **options)


def _save_roberta(folder):
    tokenizer = Tokenizer.from_str(_trained_merges())
    tokenizer.pre_tokenizer = _GPT2
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.RobertaProcessing(("<|end|>", 1), ("<|begin|>", 0))
    ends = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "sep_token": "<|end|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends).save_pretrained(folder)


def _save_xlm_roberta(folder):
    _save_unigram(folder)
    (folder / "tokenizer.model").rename(folder / "sentencepiece.bpe.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def _save_gemma(folder, markers, added):
    """Runs of spaces and of line breaks are pieces of their own, and with `added` are added tokens too."""
    runs = (*(character * count for character in "▁\n" for count in range(2, 7)), "\n")
    pieces = _trained_pieces(
        user_defined_symbols=(*markers, *runs),
        add_dummy_prefix=False,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"},
        control_symbols="<mask>",
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=pieces)
    ids = {model.id_to_piece(index): index for index in range(VOCABULARY)}
    merges = generate_merges(ids, [(token, model.get_score(index)) for token, index in ids.items()])
    tokenizer = GemmaTokenizer(ids, merges, add_bos_token=True, extra_special_tokens=list(markers))
    if added:
        tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
        (folder / "tokenizer.model").write_bytes(pieces)
    tokenizer.save_pretrained(folder)


@functools.cache
def _word_pieces():
    """Characters, then common words and endings. The library's trainer is not repeatable."""
    words = re.findall("[a-z]{2,}", PROSE[:60_000].lower())
    characters = string.ascii_lowercase + string.digits + "中文αεκλην"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *characters]
    tokens += [f"##{character}" for character in characters]
    common = Counter(words) + Counter(f"##{word[-3:]}" for word in words)
    return tokens + [token for token, _ in common.most_common(VOCABULARY - len(tokens))]


def _save_wordpiece(folder):
    BertTokenizer({token: index for index, token in enumerate(_word_pieces())}).save_pretrained(folder)
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in _word_pieces()), encoding="utf-8")


def tiktoken_ranks():
    """Leaves room for the 208 special tokens that Qwen's code adds."""
    ids = json.loads(_trained_merges())["model"]["vocab"]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    tokens = sorted(ids, key=ids.get)[3:][: VOCABULARY - 208]
    return {bytes(map(byte_of.get, token)): rank for rank, token in enumerate(tokens)}


def _save_tiktoken(folder):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in tiktoken_ranks().items())
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "QWenTokenizer"}')


_OTHERS = {
    "tokenizer.model": lambda folder: save_sentencepiece(folder, "tokenizer.model"),
    "tokenizer.json": lambda folder: save_sentencepiece(folder, "tokenizer.json"),
    "phi3": _save_phi3,
    "unigram": _save_unigram,
    "gemma": lambda folder: _save_gemma(folder, ("<start_of_turn>", "<end_of_turn>"), added=True),
    "gemma4": lambda folder: _save_gemma(
        folder, ("<|turn>", "<turn|>", "<|channel>", "<channel|>"), added=False
    ),
    "roberta": _save_roberta,
    "xlm-roberta": _save_xlm_roberta,
    "wordpiece": _save_wordpiece,
    "tiktoken": _save_tiktoken,
}
KINDS = (*RULES, *_OTHERS)


def save_tokenizer(folder, kind):
    """Saves a tiny tokenizer.

    `kind` is one of KINDS, another of llama.cpp's names for a split rule, or a pattern.
    """
    if kind in _OTHERS:
        _OTHERS[kind](folder)
    else:
        save_byte_level(folder, _SAME_AS.get(kind, kind))


def converted(folder, config=None, split_rule=None):
    """Our vocabulary for those files, and what it keeps of the original."""
    settings = folder / "generation_config.json"
    generation = json.loads(settings.read_text()) if settings.exists() else {}
    return read_tokenizer(folder, config or {}, generation, 0, split_rule)
